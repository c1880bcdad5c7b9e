# Builds the library, the daemon, the tools and the tests into $(BUILD).
BUILD ?= build
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SUFFIXES:

WARNINGS := -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
INCLUDES = -D_GNU_SOURCE -DFERRY_BUILD -I. -Ilibclient/include -isystem $(BUILD)/gen
# Contracting a product and a sum would make results differ between back ends.
ALL_CFLAGS = -std=c11 -fPIC -fvisibility=hidden -ffp-contract=off -pthread $(WARNINGS) $(SANITIZERS) $(CFLAGS)
ALL_CXXFLAGS = -std=c++17 -fPIC -fvisibility=hidden -pthread $(WARNINGS) $(SANITIZERS) $(CXXFLAGS)
LINK = $(CC) -pthread $(SANITIZERS) $(LDFLAGS)

include scripts/backends.mk

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))

PROTO_SOURCES := $(patsubst %.proto,$(BUILD)/gen/%.pb-c.c,$(wildcard proto/*.proto))
PROTO_OBJECTS := $(patsubst $(BUILD)/gen/%.c,$(BUILD)/obj/%.o,$(PROTO_SOURCES))
IPC_OBJECTS := $(call objects,$(call sources,ipc)) $(PROTO_OBJECTS)

# $(BUILD)/stamp/NAME changes when the variable STAMP_NAME does, so that what depends on it is built again.
STAMP_flags := $(CC) $(CXX) $(CPPFLAGS) $(CFLAGS) $(CXXFLAGS) $(LDFLAGS) $(SANITIZERS)
STAMP_backends := $(BUILT_BACKENDS)
$(BUILD)/stamp/%: FORCE
	@mkdir -p $(@D)
	@echo '$(subst ',,$(STAMP_$*))' > $@.new; if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(BUILD)/gen/%.pb-c.c: %.proto $(wildcard proto/*.proto)
	@mkdir -p $(BUILD)/gen
	protoc-c --c_out=$(BUILD)/gen $<

$(BUILD)/obj/%.pb-c.o: $(BUILD)/gen/%.pb-c.c $(BUILD)/stamp/flags | $(PROTO_SOURCES)
	@mkdir -p $(@D)
	$(CC) $(INCLUDES) $(CPPFLAGS) $(ALL_CFLAGS) -c $< -o $@

$(BUILD)/obj/%.o: %.c $(BUILD)/stamp/flags | $(PROTO_SOURCES)
	@mkdir -p $(@D)
	$(CC) $(INCLUDES) $(CPPFLAGS) $(ALL_CFLAGS) -MD -MP -c $< -o $@

$(BUILD)/obj/%.o: %.cpp $(BUILD)/stamp/flags
	@mkdir -p $(@D)
	$(CXX) $(INCLUDES) $(CPPFLAGS) $(ALL_CXXFLAGS) -MD -MP -c $< -o $@

$(BUILD)/ipc.a: $(IPC_OBJECTS)
	rm -f $@ && $(AR) rcs $@ $^

# Two pages as they should be: their own text up to the marker, and then what is generated.
$(BUILD)/gen/settings_table: $(call objects,scripts/settings_table.c ipc/settings_table.c ipc/settings_parse.c)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^
$(BUILD)/gen/settings.md: docs/reference/settings.md $(BUILD)/gen/settings_table
	{ sed '/^<!-- `make docs`/q' $< && $(BUILD)/gen/settings_table; } > $@
$(BUILD)/gen/performance.md: docs/reference/performance.md docs/performance.json tests/bench/report $(wildcard tests/bench/*.py)
	@mkdir -p $(@D)
	{ sed '/^<!-- `make docs`/q' $< && PYTHONUTF8=1 tests/bench/report docs/performance.json; } > $@

# Each part adds what it builds to PRODUCTS, and its Criterion programs to TESTS.
include $(wildcard kernels/build.mk libclient/build.mk daemon/build.mk tests/build.mk tests/bench/build.mk)
include scripts/packaging/install.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

.PHONY: all tests generated docs clean FORCE
all: $(PRODUCTS) $(BUILD)/stamp/backends
	@$(REPORT_BACKENDS)
tests: all $(TESTS)
generated: $(PROTO_SOURCES)
docs: $(BUILD)/gen/settings.md $(BUILD)/gen/performance.md
	cp $^ docs/reference/
clean:
	rm -rf $(BUILD)
