$(BUILD)/tests/diagnosis: $(call objects,$(call sources,daemon/diagnosis) daemon/ctl/query.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/diagnosis: private SUITE_LIBS = $(WITH_LIBFERRY) -l:libprotobuf-c.a
