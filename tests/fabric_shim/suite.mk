# A libfabric.so.1 that acts as EFA or Slingshot over the real one's tcp provider (docs/internals/testing.md).
FABRIC_SHIM := $(BUILD)/tests/fabric_shim/libfabric.so.1
$(call objects,tests/fabric_shim/objects.c): private INCLUDES += \
	-DSYSTEM_LIBFABRIC='"$(shell $(CC) -print-file-name=libfabric.so)"'

$(FABRIC_SHIM): $(call objects,$(call sources,tests/fabric_shim))
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-Bsymbolic $^

$(BUILD)/tests/campaign $(BUILD)/tests/compat $(BUILD)/tests/libfabric $(BUILD)/tests/rma: | $(FABRIC_SHIM)
