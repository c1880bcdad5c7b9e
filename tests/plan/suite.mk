$(BUILD)/tests/plan: $(call objects,$(wildcard libclient/algo/*.c libclient/topo/*.c kernels/cpu/*.c))
