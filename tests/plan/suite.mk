$(BUILD)/tests/plan: $(call objects,$(wildcard libclient/plan/*.c kernels/cpu/*.c))
