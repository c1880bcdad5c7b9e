$(BUILD)/tests/memory: $(BUILD)/client.a $(BUILD)/ipc.a | standin
$(BUILD)/tests/memory: private SUITE_LIBS = -l:libprotobuf-c.a
