$(BUILD)/tests/schedule: $(call objects,$(call sources,kernels/cpu)) $(BUILD)/client.a $(BUILD)/ipc.a
$(BUILD)/tests/schedule: private SUITE_LIBS = -Wl,--wrap=select_choice -l:libprotobuf-c.a
