$(BUILD)/tests/mock/libnvidia-ml.so.1: $(call objects,tests/mock/nvml.c)
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-soname,$(@F) $^

$(BUILD)/tests/topology: $(BUILD)/client.a $(BUILD)/ipc.a | $(BUILD)/tests/mock/libnvidia-ml.so.1
$(BUILD)/tests/topology: private SUITE_LIBS = -l:libprotobuf-c.a
