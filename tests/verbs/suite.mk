$(BUILD)/tests/verbs: $(call objects,daemon/net/verbs_choice.c) $(FERRY_TREE)
$(BUILD)/tests/verbs: SUITE_LIBS = $(WITH_LIBFERRY)
