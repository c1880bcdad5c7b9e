$(BUILD)/tests/conformance: | $(FERRY_TREE)
$(BUILD)/tests/conformance: private SUITE_LIBS = $(WITH_LIBFERRY)
