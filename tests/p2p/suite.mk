$(BUILD)/tests/p2p: $(call objects,libclient/algo/p2p_layout.c)
