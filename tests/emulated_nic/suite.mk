# `make emulated_nic`: a tree whose daemon has emulated NICs. The library starts the daemon beside its own file, so
# the rest are copies. Nothing of it is installed.
EMULATED := $(BUILD)/emulated
EMULATED_COPIES := $(addprefix $(EMULATED)/,bin/ferryctl bin/ferry-bench lib/libferry.so.1)
EMULATED_TREE := $(EMULATED)/bin/ferryd $(EMULATED)/bin/put-rate $(EMULATED)/bin/cluster-model $(EMULATED_COPIES)

.PHONY: emulated_nic
emulated_nic: $(EMULATED_TREE)

$(EMULATED)/bin/ferryd: $(call objects,$(filter-out $(CTL_SOURCES),$(call sources,daemon)) \
	tests/emulated_nic/device.c tests/emulated_nic/transfers.c) $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -Wl,--wrap=transport_verbs,--wrap=sealed_map_at,--wrap=munmap $(DAEMON_LIBS)

$(EMULATED)/bin/put-rate: $(call objects,tests/emulated_nic/put_rate.c) $(BUILD)/client.a $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -ljansson -l:libprotobuf-c.a

$(EMULATED)/bin/cluster-model: $(call objects,tests/emulated_nic/cluster_model.c) $(BUILD)/client.a $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^

$(EMULATED_COPIES): $(EMULATED)/%: $(BUILD)/%
	install -D $< $@
