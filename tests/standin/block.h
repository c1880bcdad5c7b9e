/* A block of an emulated kernel: its threads are fibers of one CPU thread. Shared by C and the kernels' C++.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    BLOCK_MAX_THREADS = 1024,
    BLOCK_KNOWN_RANGES = 16,
    BLOCK_LOADS_PER_TURN = 16,
    BLOCK_LATE_POLLS = 20000, /* more than a quick kernel makes before it gives up on one peer */
    BLOCK_SHARED_BYTES = 65536
};

struct emulated_kernel {
    const char *name;
    void (*run)(const void *argument);
    size_t argument_bytes;
};

struct address_range {
    uintptr_t base, size;
};

/* What the primitives in platform.cuh use without a call. */
struct emulated_block {
    uint32_t thread, index, threads, blocks;
    uint32_t dynamic_bytes; /* of shared memory */
    char *dynamic;
    uint32_t loads; /* of flags, by the running thread, since it last stored or was switched to */
    uint32_t late_signals, late_polls; /* STANDIN_LATE_SIGNALS, and how often one has been held back */
    bool stored;                       /* in this round of turns */
    struct address_range known[BLOCK_KNOWN_RANGES]; /* that the device may access, latest first */
};

/* A program with kernels of its own uses these too. */
#pragma GCC visibility push(default)

/* The running block is the one of this CPU thread. */
extern __thread struct emulated_block *emulated_block;

/* For kernels. `site` tells one barrier from another. */
void block_barrier(int site);
void block_pass(void);
__attribute__((noreturn)) void block_trap(void);
/* Aborts unless the device may make this access. Otherwise its range is now the first that is known. */
void block_check(uintptr_t address, size_t size, size_t alignment);
void kernel_register(const struct emulated_kernel *kernel);
/* As hipLaunchKernel(), for a kernel that is in no module. Returns a hipError_t. */
int kernel_launch(const struct emulated_kernel *kernel, uint32_t blocks, uint32_t threads, void *stream,
                  void *argument);

#pragma GCC visibility pop

__attribute__((noreturn, format(printf, 1, 2))) void standin_abort(const char *format, ...);

/* For the runtime. */

struct block_order {
    const struct emulated_kernel *kernel;
    const void *argument;
    int device;
    uint32_t index, threads;
    uint64_t seed;
    uint32_t blocks, dynamic_bytes, late_signals;
};

/* A CPU thread's fibers, kept between blocks. Freeing takes NULL. */
struct fibers;
void block_run(struct fibers **fibers, const struct block_order *order);
void fibers_free(struct fibers *fibers);

/* Set for good by a trap. Blocks then end where they are, and no more work runs. */
bool kernel_has_trapped(void);

/* From memory.c, without the lock: the mapping at an address, if the device may access it. */
bool memory_reachable(int device, uintptr_t address, struct address_range *range);

#ifdef __cplusplus
}
#endif
