$(BUILD)/tests/intervals: $(call objects,libclient/registry/intervals.c)
