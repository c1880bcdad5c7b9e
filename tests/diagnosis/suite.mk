$(BUILD)/tests/diagnosis: $(call objects,daemon/ctl/diagnosis.c daemon/ctl/diagnosis_format.c ipc/names.c) | $(FERRY_TREE)
$(BUILD)/tests/diagnosis: private SUITE_LIBS = $(WITH_LIBFERRY)
