MOCK_RUNTIMES := $(addprefix $(BUILD)/tests/mock/,libamdhip64.so.7 libcuda.so.1)

$(MOCK_RUNTIMES): $(call objects,tests/mock/runtime.c)
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-soname,$(@F) $^

$(BUILD)/tests/compat: | $(FERRY_TREE) $(MOCK_RUNTIMES)
$(BUILD)/tests/compat: private SUITE_LIBS = $(WITH_LIBFERRY)
