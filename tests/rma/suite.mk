$(BUILD)/tests/rma: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c tests/daemon/fixture.c) \
	$(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/rma: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
$(BUILD)/tests/rma: $(call objects,libclient/reg/net_key.c libclient/reg/export.c)
