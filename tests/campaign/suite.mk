$(BUILD)/tests/campaign: $(call objects,tests/conformance/conformance.c) | $(FERRY_TREE)
$(BUILD)/tests/campaign: private SUITE_LIBS = $(WITH_LIBFERRY)
