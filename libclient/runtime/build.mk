# A binding is compiled against its runtime's own headers, and only if that back end is built.
RUNTIME_OBJECTS := $(BUILD)/obj/libclient/runtime
CLIENT_OBJECTS := $(filter-out $(if $(HAVE_CUDA),,$(RUNTIME_OBJECTS)/cuda.o) \
	$(if $(HAVE_HIP),,$(RUNTIME_OBJECTS)/hip%),$(CLIENT_OBJECTS))

$(RUNTIME_OBJECTS)/cuda.o: private INCLUDES += -isystem $(CUDA_INCLUDE)
$(RUNTIME_OBJECTS)/hip.o $(RUNTIME_OBJECTS)/hip_capture.o: private INCLUDES += -D__HIP_PLATFORM_AMD__ -isystem $(HIP_INCLUDE)
$(RUNTIME_OBJECTS)/runtime.o: $(BUILD)/stamp/backends
$(RUNTIME_OBJECTS)/runtime.o: private INCLUDES += -DCUDA_CALLS='$(if $(HAVE_CUDA),&cuda_calls,NULL)' \
	-DHIP_CALLS='$(if $(HAVE_HIP),&hip_calls,NULL)'

STAMP_nvtx := $(if $(NVTX_INCLUDE),-DHAVE_NVTX -isystem $(NVTX_INCLUDE))
$(RUNTIME_OBJECTS)/ranges.o: $(BUILD)/stamp/nvtx
$(RUNTIME_OBJECTS)/ranges.o: private INCLUDES += $(STAMP_nvtx)
