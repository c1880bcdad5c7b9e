# Programs with kernels of their own, built against the installed headers into $(BUILD)/examples/PLATFORM:
# for CUDA, for HIP where its runtime is installed, and for the emulator. Elsewhere HIP's are only compiled.
DEVICE_SOURCES := $(wildcard docs/examples/device/*.cu tests/device/*.cu)
DEVICE_NAMES := $(basename $(notdir $(DEVICE_SOURCES)))
DEVICE_NEEDS := $(PUBLIC_HEADERS) docs/examples/device/example.h tests/device/expect.h
DEVICE_FLAGS := -std=c++17 -O2 -I$(BUILD)/include -I.
HIP_LIBRARIES := $(if $(HAVE_HIP),$(dir $(wildcard $(HIP_INCLUDE)/../lib/libamdhip64.so)))
# A wavefront of 64, and one of 32.
DEVICE_HIP_ARCHS := $(if $(HAVE_HIP),$(sort $(firstword $(HIP_ARCHS)) $(lastword $(HIP_ARCHS))))
DEVICE_PROGRAMS := $(foreach platform,$(if $(HAVE_CUDA),cuda) $(if $(HIP_LIBRARIES),hip) $(if $(HAVE_EMULATOR),emulated), \
	$(DEVICE_NAMES:%=$(BUILD)/examples/$(platform)/%))
DEVICE_ASSEMBLY := $(foreach arch,$(DEVICE_HIP_ARCHS),$(DEVICE_NAMES:%=$(BUILD)/examples/$(arch)/%.s))
vpath %.cu docs/examples/device tests/device

$(BUILD)/examples/cuda/%: %.cu $(DEVICE_NEEDS) $(BUILD)/stamp/images | $(LIBFERRY)
	@mkdir -p $(@D)
	$(NVCC) $(DEVICE_FLAGS) $(if $(WERROR),-Werror all-warnings) $(CUDA_CODES) $< -o $@ \
		-L$(BUILD)/lib -lferry -Xlinker -rpath,'$$ORIGIN/../../lib'

$(BUILD)/examples/hip/%: %.cu $(DEVICE_NEEDS) $(BUILD)/stamp/images | $(LIBFERRY)
	@mkdir -p $(@D)
	$(HIP_CLANG) --driver-mode=g++ -x hip --rocm-path=$(HIP_INCLUDE)/.. $(HIP_ARCHS:%=--offload-arch=%) $(DEVICE_FLAGS) \
		$< -o $@ -L$(BUILD)/lib -lferry -L$(HIP_LIBRARIES) -lamdhip64 -Wl,-rpath,'$$ORIGIN/../../lib:$(HIP_LIBRARIES)'

COMPILE_WITHOUT_ROCM = $(HIP_CLANG) -x hip -nogpuinc -nogpulib -isystem $(HIP_INCLUDE) $(DEVICE_FLAGS) $(WARNINGS)
define device_assembly_rule
$(BUILD)/examples/$(1)/%.s: %.cu $(DEVICE_NEEDS)
	@mkdir -p $$(@D)
	$(COMPILE_WITHOUT_ROCM) --offload-arch=$(1) --cuda-host-only -fsyntax-only $$<
	$(COMPILE_WITHOUT_ROCM) --offload-arch=$(1) --cuda-device-only -S $$< -o $$@
endef
$(foreach arch,$(DEVICE_HIP_ARCHS),$(eval $(call device_assembly_rule,$(arch))))

$(BUILD)/examples/emulated/%: %.cu $(DEVICE_NEEDS) tests/device/device_library.h | $(LIBFERRY) $(EMULATOR)
	@mkdir -p $(@D)
	$(COMPILE_WITHOUT_ROCM) --offload-arch=gfx942 -mcode-object-version=5 -include tests/device/device_library.h \
		-DPATIENCE_SECONDS=40 -fPIC -c $< -o $@.o
	$(CXX) $(LDFLAGS) -o $@ $@.o $(TEST_HIP_RUNTIME) -L$(BUILD)/lib -lferry -Wl,--allow-shlib-undefined \
		-Wl,-rpath,'$$ORIGIN/../../lib'

.PHONY: examples
examples: $(DEVICE_PROGRAMS) $(DEVICE_ASSEMBLY)

$(BUILD)/tests/device: | $(FERRY_TREE) hip_shim examples
$(BUILD)/tests/device: private SUITE_LIBS = $(WITH_LIBFERRY)
