# The client library, under its own name and under NCCL's and RCCL's.
CLIENT_OBJECTS := $(call objects,$(call sources,libclient kernels))

$(BUILD)/client.a: $(CLIENT_OBJECTS)
	rm -f $@ && $(AR) rcs $@ $^
