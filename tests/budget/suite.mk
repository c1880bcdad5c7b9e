# The program has its own gpu_images, built as the library's are, so the linker leaves the library's out.
BUDGET_FOLDER := $(BUILD)/gen/budget
BUDGET_IMAGES := $(IMAGES:$(IMAGE_FOLDER)/%=$(BUDGET_FOLDER)/%)
BUDGET_SOURCES := tests/budget/kernels.cu tests/budget/kernels.h $(IMAGE_SOURCES)

$(BUDGET_FOLDER)/cuda.image: $(BUDGET_SOURCES) $(BUILD)/stamp/images
	@mkdir -p $(@D)
	$(COMPILE_CUDA_IMAGE) $< -o $@

$(BUDGET_FOLDER)/hip%.image: $(BUDGET_SOURCES)
	@mkdir -p $(@D)
	$(COMPILE_HIP_IMAGE) --offload-arch=$* $< -o $@

$(BUILD)/obj/tests/budget/images.o: kernels/gpu/images.c $(BUDGET_IMAGES) $(BUILD)/stamp/images
	@mkdir -p $(@D)
	$(CC) $(INCLUDES) $(ALL_CFLAGS) -DGPU_IMAGE_FOLDER='"$(BUDGET_FOLDER)"' -DGPU_IMAGES='$(IMAGE_LIST)' -c $< -o $@

$(BUILD)/tests/budget: $(BUILD)/obj/tests/budget/images.o $(BUILD)/client.a $(BUILD)/ipc.a | hip_shim
$(BUILD)/tests/budget: private SUITE_LIBS = -l:libprotobuf-c.a
