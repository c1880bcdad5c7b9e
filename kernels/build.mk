# Compiles the GPU executor for each back end, into images that kernels/gpu/images.c embeds.
HIP_ARCHS ?= gfx90a gfx942 gfx950 gfx1100 gfx1201
# Other NVIDIA GPUs, from Turing on, compile the PTX when they first load it.
CUDA_ARCHS ?= $(if $(HAVE_CUDA),$(filter 80 90 100 120,$(subst sm_,,$(shell $(NVCC) --list-gpu-code))))

# Its square root is then an instruction, so the library needs no libm.
$(BUILD)/obj/kernels/cpu/norm.o: private ALL_CFLAGS += -O3 -fno-math-errno

IMAGE_FOLDER := $(BUILD)/gen/images
IMAGE_SOURCES := $(wildcard kernels/*.h kernels/net/*.h kernels/include/*/*.h kernels/gpu/*.h kernels/gpu/*.cuh) ipc/buffered_sends.h ipc/queue.h ipc/records.h ipc/status_page.h ipc/region_table.h
HIP_IMAGES := $(if $(HAVE_HIP),$(HIP_ARCHS))
IMAGES := $(if $(HAVE_CUDA),$(IMAGE_FOLDER)/cuda.image) $(HIP_IMAGES:%=$(IMAGE_FOLDER)/hip%.image)
STAMP_images := $(IMAGES) $(CUDA_ARCHS) $(GPU_PROFILE)
IMAGE_LIST = $(if $(HAVE_CUDA),IMAGE(cuda,)) $(foreach arch,$(HIP_IMAGES),IMAGE(hip,$(arch)))

CUDA_CODES = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(if $(filter 8%,$(arch)),80,90),code=sm_$(arch)) \
	-gencode arch=compute_75,code=compute_75
COMPILE_CUDA_IMAGE = $(NVCC) -fatbin -std=c++17 -I. -fmad=false --threads 0 $(if $(WERROR),-Werror all-warnings) $(CUDA_CODES) \
	$(if $(GPU_PROFILE),-DGPU_PROFILE)
# HIP 6.2 reads no code object after version 5. Machine LICM would keep over 100 more registers live. The last three
# options turn off passes that make the kind of code which LLVM 22 can miscompile: see tests/compiler/hoists.
COMPILE_HIP_IMAGE = $(HIP_CLANG) -x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib \
	-mcode-object-version=5 -std=c++17 -O3 -I. -DNDEBUG -ffp-contract=off $(WARNINGS) -mllvm -disable-machine-licm \
	-fno-slp-vectorize -mllvm -enable-pre=false -mllvm -amdgpu-atomic-optimizer-strategy=None

$(IMAGE_FOLDER)/cuda.image: kernels/gpu/executor.cu $(IMAGE_SOURCES) $(BUILD)/stamp/images
	@mkdir -p $(@D)
	$(COMPILE_CUDA_IMAGE) $< -o $@

$(IMAGE_FOLDER)/hip%.image: kernels/gpu/executor.cu $(IMAGE_SOURCES) kernels/build.mk
	@mkdir -p $(@D)
	$(COMPILE_HIP_IMAGE) --offload-arch=$* $< -o $@

$(BUILD)/obj/kernels/gpu/images.o: $(IMAGES) $(BUILD)/stamp/images
$(BUILD)/obj/kernels/gpu/images.o: private INCLUDES += -DGPU_IMAGE_FOLDER='"$(IMAGE_FOLDER)"' \
	-DGPU_IMAGES='$(IMAGE_LIST)'
