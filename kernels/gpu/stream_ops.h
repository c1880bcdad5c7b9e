/* Writes and waits that a stream performs in order. Where the runtime cannot, a kernel takes the list. */
#pragma once

#include <stdint.h>

#define GPU_STREAM_OPS_KERNEL "ncclKernel_ferry_stream_ops"
#define STREAM_MAX_OPS 128

enum stream_op_kind {
    STREAM_WRITE, /* after the stream's earlier work, and its writes */
    STREAM_WAIT,  /* until the word has that value */
    STREAM_FAULT, /* only for the kernel */
};

struct stream_op {
    uint64_t *word;
    uint64_t value;
    uint32_t kind, reserved;
};

struct stream_ops {
    uint64_t count;
    struct stream_op ops[STREAM_MAX_OPS];
};
