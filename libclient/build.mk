# The client library, under its own name and under NCCL's and RCCL's.
CLIENT_OBJECTS := $(sort $(CLIENT_OBJECTS) $(KERNEL_OBJECTS) $(call objects,$(call sources,libclient kernels)))
include $(wildcard libclient/runtime/build.mk)
STAMP_client := $(CLIENT_OBJECTS)

LIBFERRY := $(BUILD)/lib/libferry.so
CLIENT_LIBRARIES := $(LIBFERRY).1 $(BUILD)/lib/ferry/libnccl.so.2 $(BUILD)/lib/ferry/librccl.so.1
CLIENT_LINKS := $(basename $(CLIENT_LIBRARIES))
PUBLIC_HEADERS := $(patsubst libclient/%,$(BUILD)/%,$(shell find libclient/include -name '*.h'))
PUBLIC_HEADERS += $(patsubst kernels/%,$(BUILD)/%,$(shell find kernels/include -name '*.h'))
PRODUCTS += $(CLIENT_LIBRARIES) $(CLIENT_LINKS) $(PUBLIC_HEADERS)

$(BUILD)/include/%: libclient/include/%
	install -D -m 644 $< $@

$(BUILD)/include/%: kernels/include/%
	install -D -m 644 $< $@

$(BUILD)/client.a: $(CLIENT_OBJECTS) $(BUILD)/stamp/client
	rm -f $@ && $(AR) rcs $@ $(CLIENT_OBJECTS)

# Gives each function its pnccl name, through which a profiler that wraps it calls on.
$(BUILD)/gen/aliases.ld: $(CLIENT_OBJECTS) $(BUILD)/stamp/client
	@mkdir -p $(@D)
	nm -P $(CLIENT_OBJECTS) | awk '/^nccl[A-Za-z0-9]* T/ && !/Internal/ { print "p" $$1 " = " $$1 ";" }' > $@

$(BUILD)/gen/libferry.map: libclient/libferry.map
	@mkdir -p $(@D)
	sed -E '/Internal|Plugin/!s/nccl\w+;/& p&/' $< > $@

EXPORTS := libclient/exports.map
$(LIBFERRY).1: $(BUILD)/gen/libferry.map
$(LIBFERRY).1: private EXPORTS := $(BUILD)/gen/libferry.map

# Clang leaves a sanitizer's symbols for the program to define.
NO_UNDEFINED := $(if $(SANITIZE),,-z defs)

# -Bsymbolic keeps our own calls from reaching another NCCL in the process. nodelete keeps the code mapped for
# the service thread and for the GPU runtime's callbacks.
$(CLIENT_LIBRARIES): $(CLIENT_OBJECTS) $(BUILD)/gen/aliases.ld $(BUILD)/ipc.a libclient/exports.map
	@mkdir -p $(@D)
	$(LINK) -shared -o $@ -Wl,-soname,$(@F),--version-script,$(EXPORTS),-Bsymbolic \
		-Wl,-z,nodelete,-z,relro,-z,now,-z,noexecstack,--as-needed $(NO_UNDEFINED) \
		$(filter %.o,$^) $(BUILD)/gen/aliases.ld $(BUILD)/ipc.a -l:libprotobuf-c.a $(CXX_RUNTIME)

$(BUILD)/lib/ferry/librccl.so.1: $(BUILD)/obj/libclient/api/comm_dump.o
$(BUILD)/lib/ferry/librccl.so.1: private CXX_RUNTIME := -lstdc++

$(LIBFERRY): $(LIBFERRY).1
$(BUILD)/lib/ferry/libnccl.so: $(BUILD)/lib/ferry/libnccl.so.2
$(BUILD)/lib/ferry/librccl.so: $(BUILD)/lib/ferry/librccl.so.1
$(CLIENT_LINKS):
	ln -sf $(<F) $@
