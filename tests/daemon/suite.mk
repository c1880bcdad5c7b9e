$(BUILD)/tests/daemon: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/daemon: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
