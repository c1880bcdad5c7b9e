# ferry-bench, and where Open MPI is installed the adapter that lets it time MPI.
PRODUCTS += $(BUILD)/bin/ferry-bench

$(BUILD)/bin/ferry-bench: $(call objects,$(wildcard tests/bench/*.c tests/support/device*.c)) $(BUILD)/client.a $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -ljansson -lm

$(BUILD)/obj/tests/bench/main.o: $(BUILD)/stamp/backends
$(BUILD)/obj/tests/bench/main.o: private INCLUDES += -DBUILT_BACKENDS='"$(subst $() ,$(comma),$(BUILT_BACKENDS))"'

# How one daemon copes with many clients and registrations.
PRODUCTS += $(BUILD)/bench/daemon-scale

$(BUILD)/bench/daemon-scale: $(call objects,tests/bench/scale/daemon_scale.c) $(BUILD)/client.a $(BUILD)/ipc.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -l:libprotobuf-c.a

MPICC ?= mpicc
MPI_INCLUDE := $(firstword $(shell $(MPICC) --showme:incdirs 2>/dev/null))
ifneq ($(wildcard $(MPI_INCLUDE)/mpi.h),)
PRODUCTS += $(BUILD)/lib/ferry-bench/mpi.so

$(BUILD)/obj/tests/bench/mpi/adapter.o: private INCLUDES += -isystem $(MPI_INCLUDE)
$(BUILD)/lib/ferry-bench/mpi.so: $(BUILD)/obj/tests/bench/mpi/adapter.o
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-Bsymbolic -o $@ $^ $(shell $(MPICC) --showme:link)
endif
