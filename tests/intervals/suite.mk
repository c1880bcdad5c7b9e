$(BUILD)/tests/intervals: $(call objects,libclient/reg/interval_tree.c)
