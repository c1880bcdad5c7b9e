$(BUILD)/tests/diagnosis: $(call objects,$(call sources,daemon/diagnosis) daemon/ctl/query.c daemon/ctl/timings.c \
	daemon/ctl/slow_ranks.c daemon/ctl/slow_links.c daemon/rma/traffic.c tests/namespaces/wire.c) $(BUILD)/ipc.a | $(FERRY_TREE)
$(BUILD)/tests/diagnosis: private SUITE_LIBS = $(WITH_LIBFERRY) -l:libprotobuf-c.a
