# Emulated AMD GPUs, for the HIP runtime that TEST_HIP_RUNTIME names (docs/internals/amd.md).
HIP_PREFIX := $(if $(TEST_HIP_RUNTIME),$(abspath $(dir $(TEST_HIP_RUNTIME))..))
HAVE_EMULATOR := $(and $(HAVE_HIP),$(HIP_PREFIX))
EMULATOR_FOLDER := $(BUILD)/tests/emulator
EMULATOR_OBJECTS := $(call objects,$(call sources,tests/emulator))
EMULATOR := $(if $(HAVE_EMULATOR),$(addprefix $(EMULATOR_FOLDER)/,libemulator.so lib run))

# The runtime's folders also hold copies of common libraries, so only what is needed is linked to.
$(EMULATOR_FOLDER)/include:
	mkdir -p $@ && ln -sf $(addprefix $(HIP_PREFIX)/include/,hsa xf86drm.h) $@ && ln -sfn $(HIP_PREFIX)/include/libdrm $@/drm
$(EMULATOR_FOLDER)/lib: $(TEST_HIP_RUNTIME)
	rm -rf $@ && mkdir -p $@ && ln -s $< $$(ldd $< | grep -o '$(HIP_PREFIX)/[^ ]*') $@

$(EMULATOR_OBJECTS): | $(EMULATOR_FOLDER)/include
$(EMULATOR_OBJECTS): private INCLUDES += -isystem $(EMULATOR_FOLDER)/include -isystem $(EMULATOR_FOLDER)/include/drm \
	-DLLVM_LIBRARY='"libLLVM-22.so"'
$(EMULATOR_OBJECTS): private ALL_CFLAGS += -O3 -march=x86-64-v3 -fno-strict-aliasing -fno-sanitize=all

$(EMULATOR_FOLDER)/libemulator.so: $(EMULATOR_OBJECTS)
	$(CC) -pthread -shared -o $@ -Wl,-z,defs $^ -lm

$(EMULATOR_FOLDER)/run: tests/emulator/run.sh
	install -D $< $@

.PHONY: emulator
emulator: $(EMULATOR)
tests: emulator
