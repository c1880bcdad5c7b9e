/* What the driver and the GPU ask of each other. Only the command processor runs the GPU, unless it is
 * paused. */
#pragma once

#include <hsa/hsa.h>

#include "tests/emulator/emulator.h"

/* Flat addresses in these ranges of 4 GiB mean LDS and scratch. */
#define APERTURE_LDS ((uint64_t)1 << 48)
#define APERTURE_SCRATCH ((uint64_t)2 << 48)

/* A buffer as one GPU sees it. */
struct span {
    uint64_t address, size;
    char *host;
    bool cached; /* in L2: coarse-grained memory of a GPU */
    bool local;  /* this GPU's own */
};

/* From the driver. False if nothing is mapped there for that GPU. */
bool memory_translate(int gpu, uint64_t address, struct span *span);

/* As that, but remembered until translations_forget(), which any thread may call. NULL for false. */
const struct span *span_find(int gpu, uint64_t address);
void translations_forget(void);

/* The address in this process. If there is none, the process ends with a message that names `what`. */
void *memory_reach(int gpu, uint64_t address, const char *what);

struct dispatch_source {
    int gpu;
    const hsa_kernel_dispatch_packet_t *packet;
    uint64_t packet_address, queue_address, id;
};

enum progress { PROGRESS_WAITING, PROGRESS_WORKING, PROGRESS_DONE, PROGRESS_TRAPPED };

struct dispatch *dispatch_new(const struct dispatch_source *source);
/* Gives each resident wavefront one turn. */
enum progress dispatch_step(struct dispatch *dispatch);
void dispatch_free(struct dispatch *dispatch);

/* A release at system scope, of what ended kernels have written. */
void gpu_write_back(int gpu);

/* Drops the lines of memory that is being freed. */
void caches_forget(const char *host, size_t size);

void instructions_forget(void);
