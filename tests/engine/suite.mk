$(BUILD)/tests/engine: $(call objects,$(call sources,libclient/session) libclient/error.c \
	libclient/runtime/exit.c libclient/runtime/fault.c tests/daemon/fixture.c) \
	$(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/engine: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
