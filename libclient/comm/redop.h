/* The operators that ncclRedOpCreatePreMulSum() makes for one communicator. */
#pragma once

#include "kernels/work.h"
#include "nccl.h"

struct scaled_sum {
    ncclRedOp_t op;
    ncclDataType_t type;
    uint64_t scalar;
    bool is_address;
};

/* In no order. Programs keep one or two at a time. */
struct operator_table {
    struct scaled_sum *rows;
    size_t count;
};

/* Sets the operator of a work whose type is set to `op`, which is not a built-in one. */
ncclResult_t operator_apply(struct ncclComm *comm, ncclRedOp_t op, const char *call, struct work *work);
