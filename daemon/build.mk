# The daemon, and ferryctl.
CTL_SOURCES := $(call sources,daemon/ctl)
PRODUCTS += $(BUILD)/bin/ferryd

$(BUILD)/bin/ferryd: $(call objects,$(filter-out $(CTL_SOURCES),$(call sources,daemon))) $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -levent_core -l:libprotobuf-c.a
