MOCK_IBVERBS := $(BUILD)/tests/mock/ibverbs/libibverbs.so.1

$(MOCK_IBVERBS): $(call objects,tests/mock/ibverbs.c)
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,libibverbs.so.1 -o $@ $^

$(BUILD)/tests/pairs: $(call objects,$(call sources,daemon/net/verbs) daemon/net/nic_request.c \
	daemon/net/nic_distance.c) $(BUILD)/ipc.a | $(MOCK_IBVERBS)
$(BUILD)/tests/pairs: private SUITE_LIBS = $(MOCK_IBVERBS) -Wl,-rpath,'$$ORIGIN/mock/ibverbs' -levent_core -l:libprotobuf-c.a
