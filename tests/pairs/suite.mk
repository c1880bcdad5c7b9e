$(BUILD)/tests/pairs: $(call objects,daemon/net/verbs/connection.c daemon/net/verbs/qp.c) $(BUILD)/ipc.a
$(BUILD)/tests/pairs: private SUITE_LIBS = -libverbs -l:libprotobuf-c.a
