# Finds the GPU toolchains, and decides which back ends are built beside `host`.
#
#   HAVE_CUDA, HAVE_HIP        1 if that back end is built, else empty
#   NVCC, CUDA_INCLUDE         nvcc, and the folder of cuda.h
#   HIP_CLANG, HIP_INCLUDE     a clang that targets AMDGPU and has its lld, and the folder of hip/
#   NVTX_INCLUDE               the folder of nvtx3/; without it, the library emits no NVTX ranges
#
# The last five may be given, as may CUDA_HOME and ROCM_PATH. BACKENDS="hip host" builds exactly the back ends
# named, and fails if one cannot be built.

comma := ,
hash := \#
WANTED := $(subst $(comma), ,$(or $(BACKENDS),hip cuda host))
ifneq ($(filter-out hip cuda host,$(WANTED)),)
$(error BACKENDS has "$(filter-out hip cuda host,$(WANTED))"; the back ends are hip, cuda and host)
endif

# The first of the programs in $(1) that exists, and the first of the folders in $(1) that holds the file $(2).
first_program = $(firstword $(shell for program in $(1); do command -v $$program; done))
first_folder = $(patsubst %/$(2),%,$(firstword $(foreach folder,$(1),$(wildcard $(folder)/$(2)))))

ifneq ($(filter cuda,$(WANTED)),)
NVCC := $(or $(NVCC),$(call first_program,$(addsuffix /bin/nvcc,$(CUDA_HOME)) nvcc /usr/local/cuda/bin/nvcc))
CUDA_ROOT := $(dir $(realpath $(call first_program,$(NVCC))))..
CUDA_INCLUDE := $(abspath $(call first_folder,$(or $(CUDA_INCLUDE),$(CUDA_ROOT)/include \
	$(CUDA_ROOT)/targets/*/include),cuda.h))
ifeq ($(call first_program,$(NVCC)),)
WITHOUT_cuda := no nvcc; put it on PATH, or set CUDA_HOME or NVCC
else ifeq ($(CUDA_INCLUDE),)
WITHOUT_cuda := no cuda.h beside $(NVCC); set CUDA_INCLUDE
else
HAVE_CUDA := 1
endif
endif

NVTX_INCLUDE := $(call first_folder,$(or $(NVTX_INCLUDE),$(CUDA_INCLUDE)),nvtx3/nvToolsExt.h)
WITHOUT_nvtx := $(if $(HAVE_CUDA),$(if $(NVTX_INCLUDE),,no nvtx3/ beside cuda.h; set NVTX_INCLUDE))

ifneq ($(filter hip,$(WANTED)),)
ROCM_ROOTS := $(ROCM_PATH) /opt/rocm
HIP_INCLUDE := $(abspath $(call first_folder,$(or $(HIP_INCLUDE),$(ROCM_ROOTS:%=%/include) \
	/usr/include),hip/hip_version.h))
HIP_MAJOR := $(if $(HIP_INCLUDE),$(shell sed -n 's/^$(hash)define HIP_VERSION_MAJOR *//p' \
	$(HIP_INCLUDE)/hip/hip_version.h))
ifeq ($(HIP_INCLUDE),)
WITHOUT_hip := no HIP headers; install ROCm 6 or newer, or set ROCM_PATH or HIP_INCLUDE
else ifneq ($(filter 1 2 3 4 5,$(HIP_MAJOR)),)
WITHOUT_hip := $(HIP_INCLUDE) has HIP $(HIP_MAJOR), not 6 or newer; set ROCM_PATH or HIP_INCLUDE
else
HIP_CLANG := $(shell for clang in $(or $(HIP_CLANG),$(ROCM_ROOTS:%=%/llvm/bin/clang) clang-22 clang-19); do \
	$$clang --print-targets 2>/dev/null | grep -q amdgcn && test -x "$$($$clang -print-prog-name=lld)" && \
	command -v $$clang && break; done)
ifeq ($(HIP_CLANG),)
WITHOUT_hip := no clang with the AMDGPU target and its lld; install clang-22 and lld-22, or set HIP_CLANG
else
HAVE_HIP := 1
endif
endif
endif

ifneq ($(BACKENDS),)
$(foreach name,hip cuda,$(if $(WITHOUT_$(name)),$(error cannot build the $(name) back end: $(WITHOUT_$(name)))))
endif
BUILT_BACKENDS := $(strip $(if $(HAVE_HIP),hip) $(if $(HAVE_CUDA),cuda) host)

REPORT_BACKENDS = echo 'Back ends: $(BUILT_BACKENDS)'; \
	$(foreach name,hip cuda nvtx,$(if $(WITHOUT_$(name)),echo 'Left out $(name): $(WITHOUT_$(name))';))

.PHONY: backends
backends:
	@$(REPORT_BACKENDS)
