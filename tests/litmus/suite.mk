# As tests/budget, the program has its own gpu_images.
LITMUS_FOLDER := $(BUILD)/gen/litmus
LITMUS_IMAGES := $(IMAGES:$(IMAGE_FOLDER)/%=$(LITMUS_FOLDER)/%)
LITMUS_SOURCES := tests/litmus/kernels.cu tests/litmus/kernels.h $(IMAGE_SOURCES)

$(LITMUS_FOLDER)/cuda.image: $(LITMUS_SOURCES) $(BUILD)/stamp/images
	@mkdir -p $(@D)
	$(COMPILE_CUDA_IMAGE) $< -o $@

$(LITMUS_FOLDER)/hip%.image: $(LITMUS_SOURCES)
	@mkdir -p $(@D)
	$(COMPILE_HIP_IMAGE) --offload-arch=$* $< -o $@

$(BUILD)/obj/tests/litmus/images.o: kernels/gpu/images.c $(LITMUS_IMAGES) $(BUILD)/stamp/images
	@mkdir -p $(@D)
	$(CC) $(INCLUDES) $(ALL_CFLAGS) -DGPU_IMAGE_FOLDER='"$(LITMUS_FOLDER)"' -DGPU_IMAGES='$(IMAGE_LIST)' -c $< -o $@

$(BUILD)/tests/litmus: $(BUILD)/obj/tests/litmus/images.o $(BUILD)/client.a $(BUILD)/ipc.a | hip_shim
$(BUILD)/tests/litmus: private SUITE_LIBS = -l:libprotobuf-c.a
