/*
 * Enqueues writes, waits and copies on a stream, and gathers those between two copies into one call. After a
 * failure it enqueues nothing more, and stream_flush() returns that failure.
 */
#pragma once

#include "libclient/runtime/gpu.h"

struct stream_writer {
    const struct gpu_kernel *kernel; /* as for gpu_stream_ops() */
    void *stream;
    ncclResult_t result;
    struct stream_ops pending;
};

void stream_open(struct stream_writer *writer, const struct gpu_kernel *kernel, void *stream);

/* Addresses are the device's. */
void stream_write(struct stream_writer *writer, uint64_t *word, uint64_t value);
void stream_await(struct stream_writer *writer, uint64_t *word, uint64_t value);
void stream_copy(struct stream_writer *writer, void *to, const void *from, size_t bytes);

/* `event` is as for gpu_launch(), and needs a pending write or wait. */
ncclResult_t stream_flush(struct stream_writer *writer, void *event);
