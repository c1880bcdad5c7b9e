$(BUILD)/tests/culprits: $(call objects,tests/progress/nodes.c) | $(FERRY_TREE) emulated_nic
$(BUILD)/tests/culprits: private SUITE_LIBS = $(WITH_LIBFERRY)
