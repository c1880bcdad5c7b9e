$(BUILD)/tests/memory: $(BUILD)/client.a $(BUILD)/ipc.a | hip_shim
$(BUILD)/tests/memory: private SUITE_LIBS = -l:libprotobuf-c.a
