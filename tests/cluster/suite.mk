$(BUILD)/tests/cluster: $(call objects,$(call sources,libclient/session) libclient/error.c \
	libclient/runtime/exit.c libclient/runtime/fault.c tests/daemon/fixture.c \
	daemon/peer/message.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/cluster: private SUITE_LIBS = -ljansson -lcrypto -l:libprotobuf-c.a
