$(BUILD)/tests/reduce: $(call objects,$(wildcard kernels/cpu/reduce*.c))
