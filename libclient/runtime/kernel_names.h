/*
 * Profilers tell collectives apart by their kernels' names, but one kernel runs them all, and CUDA has no
 * aliases for kernels. So its name has ANY_COLLECTIVE in it, and its machine code is loaded once for each
 * collective, with that word overwritten. All are loaded at init, since loading may wait for running kernels.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "ipc/status_page.h"
#include "kernels/gpu/images.h"

#define ANY_COLLECTIVE "AnyCollective"

enum kernel_label {
    LABEL_SEND_RECV, /* as in NCCL, for Gather and Scatter too */
    LABEL_ALL_REDUCE,
    LABEL_ALL_GATHER,
    LABEL_REDUCE_SCATTER,
    LABEL_BROADCAST,
    LABEL_REDUCE,
    LABEL_ALL_TO_ALL,
    KERNEL_LABELS,
};

static inline enum kernel_label kernel_label_of(enum operation_kind kind)
{
    static const unsigned char labels[OPERATION_KIND_COUNT] = {
        [OPERATION_ALL_REDUCE] = LABEL_ALL_REDUCE,      [OPERATION_ALL_REDUCE_BIAS] = LABEL_ALL_REDUCE,
        [OPERATION_ALL_GATHER] = LABEL_ALL_GATHER,      [OPERATION_REDUCE_SCATTER] = LABEL_REDUCE_SCATTER,
        [OPERATION_BROADCAST] = LABEL_BROADCAST,        [OPERATION_REDUCE] = LABEL_REDUCE,
        [OPERATION_ALL_TO_ALL] = LABEL_ALL_TO_ALL,      [OPERATION_ALL_TO_ALL_V] = LABEL_ALL_TO_ALL,
        [OPERATION_ALL_REDUCE_NORM] = LABEL_ALL_REDUCE,
    };
    return labels[kind];
}

/* One device's. All zeros at first. */
struct labelled_modules {
    bool are_missing;   /* the image has no machine code for the device, only PTX */
    const char *object; /* else that code */
    size_t size;
    void *modules[KERNEL_LABELS];
};

/* Overwrites each ANY_COLLECTIVE in those bytes. */
void kernel_label_write(char *bytes, size_t size, enum kernel_label label);

/* Loads those that are not yet loaded, on the current device. Sets a cause if it fails. */
bool labelled_modules_load(const struct gpu_image *image, struct labelled_modules *loaded);
