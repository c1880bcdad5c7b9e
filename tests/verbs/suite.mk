$(BUILD)/tests/verbs: $(call objects,daemon/net/verbs/select.c daemon/net/nic_distance.c libclient/reg/gpu_direct.c) \
	$(BUILD)/ipc.a $(FERRY_TREE)
$(BUILD)/tests/verbs: SUITE_LIBS = $(WITH_LIBFERRY)
