# A stand-in for the HIP runtime that runs the GPU kernels on the CPU. Its fibers are written for x86-64.
HAVE_STANDIN := $(and $(HAVE_HIP),$(filter x86_64-%,$(shell $(CC) -dumpmachine)))
STANDIN := $(if $(HAVE_STANDIN),$(BUILD)/tests/standin/libamdhip64.so.7)
# Each KERNEL() in these files can be launched by its name.
STANDIN_KERNELS := kernels/gpu/executor.cu tests/budget/kernels.cu

STANDIN_OBJECTS := $(call objects,$(call sources,tests/standin))
$(STANDIN_OBJECTS): private INCLUDES += -D__HIP_PLATFORM_AMD__ -isystem $(HIP_INCLUDE)
# Neither ASan nor a shadow stack can follow a switch of stacks.
STANDIN_FIBER_FLAGS := -fno-sanitize=address -fcf-protection=none
$(BUILD)/obj/tests/standin/block.o: private ALL_CFLAGS += $(STANDIN_FIBER_FLAGS)

$(BUILD)/obj/emulated/%.o: %.cu $(BUILD)/stamp/flags
	@mkdir -p $(@D)
	$(CXX) -x c++ -I. -DGPU_PLATFORM='"tests/standin/platform.cuh"' $(ALL_CXXFLAGS) $(STANDIN_FIBER_FLAGS) \
		-ffp-contract=off -fno-strict-aliasing -fno-exceptions -Wno-unknown-pragmas -MD -MP -c $< -o $@

$(BUILD)/tests/standin/libamdhip64.so.7: $(STANDIN_OBJECTS) $(STANDIN_KERNELS:%.cu=$(BUILD)/obj/emulated/%.o)
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete,-z,now $^ -lm

.PHONY: standin
standin: $(STANDIN)
tests: standin
