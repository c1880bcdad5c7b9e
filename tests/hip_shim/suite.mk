# A layer over AMD's runtime on the emulator, which fails chosen calls and acts as other versions (docs/internals/amd.md).
HIP_SHIM_FOLDER := $(BUILD)/tests/hip_shim
HIP_SHIM := $(if $(HAVE_EMULATOR),$(HIP_SHIM_FOLDER)/libamdhip64.so.7)
HIP_SHIM_OBJECTS := $(call objects,$(call sources,tests/hip_shim))
$(HIP_SHIM_OBJECTS): private INCLUDES += -D__HIP_PLATFORM_AMD__ -isystem $(HIP_INCLUDE) -I$(BUILD)/gen/hip_shim
$(BUILD)/obj/tests/hip_shim/forward.o: $(BUILD)/gen/hip_shim/hip_functions.h

$(BUILD)/gen/hip_shim/hip_functions.h: $(TEST_HIP_RUNTIME)
	@mkdir -p $(@D)
	nm -D --defined-only --without-symbol-versions $< | awk '$$3 ~ /^hip[A-Z]/ { print "FUNCTION(" $$3 ")" }' | sort -u > $@

$(HIP_SHIM_FOLDER)/libruntime.so: $(EMULATOR_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -pthread -shared -o $@ $^ -Wl,--no-as-needed $(TEST_HIP_RUNTIME) -Wl,-rpath,$(HIP_PREFIX)/lib -lm

$(HIP_SHIM_FOLDER)/libamdhip64.so.7: $(HIP_SHIM_OBJECTS) | $(HIP_SHIM_FOLDER)/libruntime.so
	$(LINK) -shared -o $@ -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete $^

.PHONY: hip_shim
hip_shim: $(HIP_SHIM)
tests: hip_shim
