$(BUILD)/tests/daemon: $(call objects,$(call sources,libclient/session) libclient/error.c \
	libclient/runtime/exit.c libclient/runtime/fault.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/daemon: private SUITE_LIBS = -ljansson -l:libprotobuf-c.a
