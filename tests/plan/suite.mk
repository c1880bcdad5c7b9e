$(BUILD)/tests/plan: $(call objects,$(filter-out %/gpu_probe.c,$(wildcard libclient/algo/*.c libclient/topo/*.c kernels/cpu/*.c)))
