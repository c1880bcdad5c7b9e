$(BUILD)/tests/settings: $(call objects,libclient/runtime/error.c libclient/api/debug.c) $(BUILD)/ipc.a
$(BUILD)/obj/tests/settings/manual_test.o: docs/reference/settings.md $(BUILD)/gen/settings.md
$(BUILD)/obj/tests/settings/manual_test.o: private INCLUDES += -DFRESH_MANUAL='"$(BUILD)/gen/settings.md"'
