MOCK_RUNTIMES := $(addprefix $(BUILD)/tests/mock/,libamdhip64.so.7 libcuda.so.1)

$(MOCK_RUNTIMES): $(call objects,tests/mock/runtime.c)
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-soname,$(@F) $^

MOCK_PROFILER := $(BUILD)/tests/mock/libprofiler.so
$(MOCK_PROFILER): $(call objects,tests/mock/profiler.c)
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ $^

$(call objects,tests/mock/profiler.c tests/compat/ranges_test.c): $(BUILD)/stamp/nvtx
$(call objects,tests/mock/profiler.c tests/compat/ranges_test.c): private INCLUDES += $(STAMP_nvtx)

$(BUILD)/tests/compat: | $(FERRY_TREE) $(MOCK_RUNTIMES) $(MOCK_PROFILER)
$(BUILD)/tests/compat: private SUITE_LIBS = $(WITH_LIBFERRY)
