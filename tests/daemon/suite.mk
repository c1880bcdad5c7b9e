# sharer.c stands in for the client's memory, and watches its registry's notifications.
SHARER_WRAPS := memory_describe memory_export mapping_open mapping_add_slot mapping_remove_slot mapping_close \
	member_set_handlers
$(BUILD)/tests/daemon: $(BUILD)/client.a $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/daemon: private SUITE_LIBS = $(SHARER_WRAPS:%=-Wl,--wrap=%) -ljansson -l:libprotobuf-c.a
