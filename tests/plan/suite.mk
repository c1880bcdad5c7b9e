$(BUILD)/tests/plan: $(call objects,$(wildcard libclient/algo/*.c kernels/cpu/*.c))
