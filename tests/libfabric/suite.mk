# Transfers are written by hand, as in tests/rma.
$(BUILD)/tests/libfabric: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c libclient/reg/net_key.c libclient/reg/export.c \
	tests/daemon/fixture.c tests/rma/rma_rank.c daemon/net/libfabric/responder.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/libfabric: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
