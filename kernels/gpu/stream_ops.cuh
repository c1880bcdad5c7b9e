/* Performs a list of stream operations in one thread. */
#pragma once

#include "kernels/gpu/platform.cuh"
#include "kernels/gpu/stream_ops.h"

PORTABLE void stream_ops_run(const struct stream_ops &list)
{
    for (uint32_t index = 0; index < list.count; index++) {
        const struct stream_op &op = list.ops[index];
        if (op.kind == STREAM_FAULT)
            stream_fault();
        while (op.kind == STREAM_WAIT && word_load(op.word) != op.value)
            continue;
        system_fence();
        if (op.kind == STREAM_WRITE)
            word_store(op.word, op.value);
    }
}
