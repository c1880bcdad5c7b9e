/* What a rank needs to call the library: a device, a communicator, a stream and memory.
 * A suite that uses this links with $(WITH_LIBFERRY). */
#pragma once

#include "tests/support/device.h"
#include "tests/support/job.h"

#include <nccl.h>

#define CHECK_NCCL(call) check_result(__FILE__, __LINE__, #call, call, ncclSuccess, NULL)
/* The call gives `result`, and ncclGetLastError() then contains `text`, in any case. */
#define CHECK_REFUSED(call, result, text) check_result(__FILE__, __LINE__, #call, call, result, text)
#define CHECK_DEVICE(call) CHECKF(call, "%s: %s", #call, device_error())

void check_result(const char *file, int line, const char *what, ncclResult_t actual, ncclResult_t expected,
                  const char *text);

struct context {
    struct rank *rank;
    ncclComm_t comm;
    void *stream;
    int index, count; /* in `comm` */
    int device;
    uint64_t trials; /* opened so far, which seeds their data */
    struct block *blocks;
};

/* Loads the back end, and makes current the device that rank `index` gets when they are dealt in turn. */
int context_choose_device(int index);
/* Collective over the job. Rank 0 makes the id. */
ncclUniqueId context_share_id(struct rank *rank);

/* Collective over the job: one communicator of all its ranks. Calling it again makes another. */
struct context context_open(struct rank *rank);
/* Takes over a communicator that was made in some other way. */
struct context context_adopt(struct rank *rank, ncclComm_t comm);
/* Collective over `parent`. The colour must be a real one. */
struct context context_split(struct context *parent, int color, int key);
/* Waits, destroys `comm` unless the test has set it to NULL, and frees the rest. */
void context_close(struct context *context);

/* Waits until the stream is idle, and fails as soon as the communicator does. */
void context_wait(struct context *context);
void context_wait_stream(struct context *context, void *stream);

/* The same, but it returns the communicator's error. */
ncclResult_t context_settle(struct context *context, void *stream);

/* Device memory, aligned to 256 bytes, that is kept for reuse until the context closes: on a GPU, freeing
 * waits for every kernel of the process. Giving back takes NULL. */
void *context_take(struct context *context, size_t bytes);
void context_give(struct context *context, void *memory);

/* These follow the work on the context's stream, and have finished when they return. */
void context_upload(struct context *context, void *to, const void *from_host, size_t bytes);
void context_download(struct context *context, void *to_host, const void *from, size_t bytes);
