TABLE_SCRIPTS := $(addprefix $(BUILD)/lib/ferry-bench/,collect report phases cells.py targets.py)

$(BUILD)/tests/benchmark: $(BUILD)/lib/ferry-bench/faulty.so | all $(TABLE_SCRIPTS)
$(BUILD)/tests/benchmark: private SUITE_LIBS = -ljansson

$(BUILD)/obj/tests/benchmark/tables_test.o: docs/reference/performance.md $(BUILD)/gen/performance.md
$(BUILD)/obj/tests/benchmark/tables_test.o: private INCLUDES += -DFRESH_PAGE='"$(BUILD)/gen/performance.md"'

$(TABLE_SCRIPTS): $(BUILD)/lib/ferry-bench/%: tests/bench/%
	install -D $< $@

# What it does not define is found in the copy of Ferry that it links. The null symbols make it look like a
# library from before those calls.
$(BUILD)/lib/ferry-bench/faulty.so: $(BUILD)/obj/tests/bench/faulty/library.o $(BUILD)/lib/ferry/libnccl.so.2
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ $^ -Wl,-rpath,'$$ORIGIN/../ferry' \
		-Wl,--defsym,ncclAlltoAll=0,--defsym,ncclGather=0,--defsym,ncclScatter=0
