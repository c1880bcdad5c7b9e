# The daemon, and ferryctl.
include $(wildcard daemon/net/*/build.mk)
CTL_SOURCES := $(call sources,daemon/ctl)
DAEMON_LIBS = -levent_core -lcrypto -lsystemd $(TRANSPORT_LIBS) -l:libprotobuf-c.a
PRODUCTS += $(BUILD)/bin/ferryd $(BUILD)/bin/ferryctl

$(BUILD)/bin/ferryd: $(call objects,$(filter-out $(CTL_SOURCES),$(call sources,daemon))) $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(DAEMON_LIBS)

$(BUILD)/bin/ferryctl: $(call objects,$(CTL_SOURCES) $(call sources,daemon/diagnosis)) $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -ljansson -lm -l:libprotobuf-c.a

$(call objects,$(wildcard daemon/ctl/commands/doctor*.c)): $(BUILD)/stamp/backends
$(call objects,$(wildcard daemon/ctl/commands/doctor*.c)): private INCLUDES += -DBUILT_BACKENDS='"$(BUILT_BACKENDS)"'
