/*
 * The process's back end and its devices. Any thread may make any call. Failures are reported through
 * error.h, and leave nothing behind for the application's hipGetLastError().
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "nccl.h"

enum { DEVICE_UUID_BYTES = 16, GPU_MAX_DEVICES = 128 };

/* One per GPU, never freed. `host` has a single one, which no call treats specially. */
struct device {
    bool is_gpu;
    const char *backend; /* "hip", "cuda" or "host" */
    int ordinal;         /* 0 on `host` */
    char bus_id[32];     /* empty on `host` */
    char arch[32];       /* such as "gfx942" or "sm_90"; "cpu" on `host` */
    /* Equal exactly for the same GPU, whatever the process. Zeros on `host`. */
    unsigned char uuid[DEVICE_UUID_BYTES];
    int multiprocessors;
    int warp_size;
    int shared_bytes;        /* the most shared memory that one block may have */
    int wall_clock_khz;      /* of wall_clock64() on HIP, and of %globaltimer on CUDA */
    bool vmm;                /* virtual memory that can be exported works, and NCCL_CUMEM_ENABLE allows it */
    bool orders_rdma;        /* reads of host memory do not pass a NIC's earlier writes over PCIe */
    bool has_c2c;            /* it is joined to its CPU by NVLink-C2C */
    bool has_stream_ops;     /* its streams write and wait for words without a kernel, also in graphs */
    bool takes_turns;        /* it runs the kernels of one process at a time */
    bool streams_share;      /* its streams have been given fewer hardware queues than usual */
    _Atomic bool incoherent; /* set by an allocation that found no memory fit for flags */
};

/* Chooses the back end by FERRY_BACKEND, once; a failure is reported on every call. It makes no context. */
ncclResult_t runtime_open(void);
/* The same, but it chooses `host`, unless the choice has been made. */
ncclResult_t runtime_open_host(void);

/* These two call runtime_open(). */

/* The calling thread's device: the first one, if it has chosen none. */
ncclResult_t runtime_current_device(struct device **device);

/* A bad ordinal gives ncclInvalidArgument. `host` takes any that is not negative. */
ncclResult_t runtime_device(int ordinal, struct device **device);

/* These need a successful runtime_open(). */

bool runtime_is_gpu(void);
int runtime_device_count(void);

/* For init: on `host`, notes whether the process has loaded a GPU runtime. It takes the loader's lock, which
 * a forked child may find held, so calls that such a child makes must not do it. */
void runtime_note_libraries(void);

/* Whether the back end is `host` and the buffer is out of the CPU's reach, as device memory is. It looks,
 * with one system call, only if a GPU runtime has been noted. */
bool runtime_cannot_reach(const void *buffer);

/* False if this process sees the GPU with that UUID, and `device` cannot address its memory. */
bool device_may_reach(const struct device *device, const unsigned char uuid[DEVICE_UUID_BYTES]);

/* What device_leave() restores. Scopes nest. */
struct device_scope {
    void *previous;
    int capture_mode;
    bool switched, relaxed, guarded;
};

/* Makes the device current on this thread: one query if it already is. After a failure, do not leave. */
ncclResult_t device_enter(const struct device *device, struct device_scope *scope);

/* As device_enter(), and lets the thread make calls that would otherwise break a capture in the process. */
ncclResult_t device_enter_relaxed(const struct device *device, struct device_scope *scope);

/* Restores the thread's device, or its lack of one, and its capture mode. */
void device_leave(const struct device_scope *scope);
