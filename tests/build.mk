# Each folder of tests/ that holds *_test.c files is one Criterion program, $(BUILD)/tests/FOLDER.
# A suite adds its own libraries and prerequisites in a suite.mk beside its sources.
SUITES := $(sort $(notdir $(patsubst %/,%,$(dir $(wildcard tests/*/*_test.c)))))
TESTS := $(SUITES:%=$(BUILD)/tests/%)

$(BUILD)/support.a: $(call objects,$(call sources,tests/support))
	rm -f $@ && $(AR) rcs $@ $^

# The reference would take most of a sanitized suite's time, and touches only the test's own copies.
$(call objects,$(addprefix tests/support/,case.c pattern.c reference.c)): private ALL_CFLAGS += -fno-sanitize=all -O2

# For a suite that calls the library as an application does: what it needs built, and its SUITE_LIBS.
FERRY_TREE := $(LIBFERRY) $(filter %/ferryd %/ferryctl,$(PRODUCTS))
WITH_LIBFERRY = -L$(BUILD)/lib -lferry -Wl,-rpath,'$$ORIGIN/../lib' -ljansson

RUNNER := $(if $(filter thread,$(SANITIZE)),tests/races/driver.c,tests/runner.c)
# Compiled in every build, so that warnings and the linter reach it.
tests: $(call objects,tests/races/driver.c)

define suite_rule
$(BUILD)/tests/$(1): $(call objects,$(call sources,tests/$(1)) $(RUNNER)) $(BUILD)/support.a
	@mkdir -p $$(@D)
	$$(LINK) -o $$@ $$(filter %.o,$$^) -Wl,--start-group $$(filter %.a,$$^) -Wl,--end-group $$(SUITE_LIBS) \
		-lcriterion -lm
endef
$(foreach suite,$(SUITES),$(eval $(call suite_rule,$(suite))))

# For a suite with its own gpu_images. They are built as the library's are, so the linker leaves the library's out.
define image_suite_rule
$$(BUILD)/gen/$(1)/cuda.image: tests/$(1)/kernels.cu tests/$(1)/kernels.h $$(IMAGE_SOURCES) $$(BUILD)/stamp/images
	@mkdir -p $$(@D)
	$$(COMPILE_CUDA_IMAGE) $$< -o $$@

$$(BUILD)/gen/$(1)/hip%.image: tests/$(1)/kernels.cu tests/$(1)/kernels.h $$(IMAGE_SOURCES)
	@mkdir -p $$(@D)
	$$(COMPILE_HIP_IMAGE) --offload-arch=$$* $$< -o $$@

$$(BUILD)/obj/tests/$(1)/images.o: kernels/gpu/images.c $$(IMAGES:$$(IMAGE_FOLDER)/%=$$(BUILD)/gen/$(1)/%) $$(BUILD)/stamp/images
	@mkdir -p $$(@D)
	$$(CC) $$(INCLUDES) $$(ALL_CFLAGS) -DGPU_IMAGE_FOLDER='"$$(BUILD)/gen/$(1)"' \
		-DGPU_IMAGES='$$(IMAGE_LIST)' -c $$< -o $$@

$$(BUILD)/tests/$(1): $$(BUILD)/obj/tests/$(1)/images.o $$(BUILD)/client.a $$(BUILD)/ipc.a | hip_shim
$$(BUILD)/tests/$(1): private SUITE_LIBS = -l:libprotobuf-c.a
endef

# The emulator's comes first, since others use what it defines.
include tests/emulator/suite.mk $(filter-out tests/emulator/%,$(wildcard tests/*/suite.mk))

.PHONY: check-hoists
check-hoists:
	tests/compiler/hoists $(COMPILE_HIP_IMAGE) --offload-arch=gfx942 kernels/gpu/executor.cu
