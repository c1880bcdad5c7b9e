$(BUILD)/tests/registration: | $(FERRY_TREE) emulated_nic
$(BUILD)/tests/registration: private SUITE_LIBS = $(WITH_LIBFERRY)
