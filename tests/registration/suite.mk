$(BUILD)/tests/registration: | $(FERRY_TREE)
$(BUILD)/tests/registration: private SUITE_LIBS = $(WITH_LIBFERRY)
