$(BUILD)/tests/cluster: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c tests/daemon/fixture.c \
	daemon/peer/message.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/cluster: private SUITE_LIBS = -ljansson -lcrypto -l:libprotobuf-c.a
