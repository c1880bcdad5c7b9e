$(BUILD)/tests/pairs: $(call objects,daemon/net/verbs_links.c daemon/net/verbs_pairs.c) $(BUILD)/ipc.a
$(BUILD)/tests/pairs: private SUITE_LIBS = -libverbs -l:libprotobuf-c.a
