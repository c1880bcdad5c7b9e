$(BUILD)/tests/joining: | $(FERRY_TREE)
$(BUILD)/tests/joining: private SUITE_LIBS = $(WITH_LIBFERRY) -ljansson
