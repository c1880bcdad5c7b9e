$(BUILD)/tests/namespaces: | $(FERRY_TREE)
$(BUILD)/tests/namespaces: private SUITE_LIBS = $(WITH_LIBFERRY)
