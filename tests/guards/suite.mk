# Faulty clients use the session layer or the bare protocol, and the jobs beside them the library.
$(BUILD)/tests/guards: $(call objects,$(call sources,libclient/rpc) libclient/runtime/error.c \
	libclient/runtime/exit_guard.c libclient/runtime/cause.c daemon/peer/message.c \
	tests/daemon/fixture.c tests/daemon/wire.c tests/rma/rma_rank.c tests/cluster/nodes.c tests/cluster/fake_peer.c) \
	$(BUILD)/ipc.a | $(FERRY_TREE) $(BUILD)/helpers/gated-ferryd
$(BUILD)/tests/guards: private SUITE_LIBS = $(WITH_LIBFERRY) -lcrypto -l:libprotobuf-c.a

$(BUILD)/helpers/gated-ferryd: $(call objects,$(filter-out daemon/ctl/%,$(call sources,daemon)) \
	tests/gated/transport.c) $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -Wl,--wrap=transport_tcp -levent_core -lcrypto -lsystemd $(TRANSPORT_LIBS) -l:libprotobuf-c.a
$(BUILD)/tests/guards: $(call objects,libclient/reg/net_key.c libclient/reg/export.c)
