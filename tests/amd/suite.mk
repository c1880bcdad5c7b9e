$(BUILD)/tests/amd: $(call objects,kernels/gpu/images.c tests/registration/registration.c tests/registration/observe.c) \
	| $(FERRY_TREE) hip_shim $(if $(HAVE_HIP),$(BUILD)/tests/amd-scratch.image)
$(BUILD)/tests/amd: private SUITE_LIBS = $(WITH_LIBFERRY)
$(BUILD)/obj/tests/amd/amd.o: $(BUILD)/stamp/backends
$(BUILD)/obj/tests/amd/amd.o: private INCLUDES += -DHAVE_HIP=$(or $(HAVE_HIP),0)

$(BUILD)/tests/amd-scratch.image: tests/amd/scratch.hip
	@mkdir -p $(@D)
	$(HIP_CLANG) -x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib --offload-arch=gfx90a -O3 $< -o $@
	chmod -x $@
