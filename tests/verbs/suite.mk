$(BUILD)/tests/verbs: $(call objects,daemon/net/verbs/select.c ipc/pci.c) $(FERRY_TREE)
$(BUILD)/tests/verbs: SUITE_LIBS = $(WITH_LIBFERRY)
