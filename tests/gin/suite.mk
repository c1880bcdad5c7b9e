$(BUILD)/tests/gin: | $(FERRY_TREE)
$(BUILD)/tests/gin: private SUITE_LIBS = $(WITH_LIBFERRY)
