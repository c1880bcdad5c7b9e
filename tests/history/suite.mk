$(BUILD)/tests/history: $(BUILD)/ipc.a | $(FERRY_TREE) $(BUILD)/tests/version1.history
$(BUILD)/tests/history: private SUITE_LIBS = $(WITH_LIBFERRY) -l:libprotobuf-c.a

$(BUILD)/tests/version1.history: tests/history/version1.history
	install -D -m 644 $< $@
