$(BUILD)/tests/progress: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c libclient/reg/net_key.c libclient/reg/export.c \
	tests/daemon/fixture.c tests/rma/rma_rank.c) $(BUILD)/ipc.a | $(FERRY_TREE) emulated_nic
$(BUILD)/tests/progress: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
$(BUILD)/obj/tests/progress/device_test.o: private INCLUDES += -DSOURCE_TREE='"$(CURDIR)"'
