# The suite and the programs that scripts/fuzz runs are the daemon without its main(), and with fakes. libevent
# is linked statically so that it gets the fake clock too.
FUZZ_SOURCES := $(filter-out %_test.c,$(call sources,tests/fuzz))
FUZZ_DAEMON := $(call objects,$(filter-out daemon/server/main.c $(CTL_SOURCES),$(call sources,daemon))) $(BUILD)/ipc.a
FUZZ_LIBS = $(shell sed -nE 's/^FAKE.[^,]*, (\w+).*/-Wl,--wrap=\1/p' $(FUZZ_SOURCES)) -Wl,--wrap=transport_verbs \
	-l:libevent_core.a -lcrypto -lsystemd $(TRANSPORT_LIBS) -l:libprotobuf-c.a

$(BUILD)/tests/fuzz: $(FUZZ_DAEMON) | $(patsubst tests/fuzz/%,$(BUILD)/tests/fuzz_%,$(wildcard tests/fuzz/corpus/*))
$(BUILD)/tests/fuzz: private SUITE_LIBS = $(FUZZ_LIBS)
$(BUILD)/tests/fuzz_corpus/%: tests/fuzz/corpus/%
	install -D -m 644 $< $@

$(BUILD)/fuzzers/%: $(call objects,$(FUZZ_SOURCES)) $(FUZZ_DAEMON)
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer -Wl,--defsym=LLVMFuzzerTestOneInput=fuzz_$* -o $@ $^ $(FUZZ_LIBS)

# Only the daemon's coverage guides the search.
ifneq ($(findstring fuzzer,$(SANITIZE)),)
$(call objects,$(FUZZ_SOURCES)): private ALL_CFLAGS += -fno-sanitize=fuzzer-no-link
endif
