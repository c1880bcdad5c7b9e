# A layer over AMD's runtime on the emulator, which fails chosen calls and acts as other versions (docs/internals/amd.md).
STANDIN_FOLDER := $(BUILD)/tests/standin
STANDIN := $(if $(HAVE_EMULATOR),$(STANDIN_FOLDER)/libamdhip64.so.7)
STANDIN_OBJECTS := $(call objects,$(call sources,tests/standin))
$(STANDIN_OBJECTS): private INCLUDES += -D__HIP_PLATFORM_AMD__ -isystem $(HIP_INCLUDE) -I$(BUILD)/gen/standin
$(BUILD)/obj/tests/standin/forward.o: $(BUILD)/gen/standin/hip_functions.h

$(BUILD)/gen/standin/hip_functions.h: $(TEST_HIP_RUNTIME)
	@mkdir -p $(@D)
	nm -D --defined-only --without-symbol-versions $< | awk '$$3 ~ /^hip[A-Z]/ { print "FUNCTION(" $$3 ")" }' | sort -u > $@

$(STANDIN_FOLDER)/libruntime.so: $(EMULATOR_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -pthread -shared -o $@ $^ -Wl,--no-as-needed $(TEST_HIP_RUNTIME) -Wl,-rpath,$(HIP_PREFIX)/lib -lm

$(STANDIN_FOLDER)/libamdhip64.so.7: $(STANDIN_OBJECTS) | $(STANDIN_FOLDER)/libruntime.so
	$(LINK) -shared -o $@ -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete $^

.PHONY: standin
standin: $(STANDIN)
tests: standin
