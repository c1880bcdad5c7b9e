/* Runs one litmus test between two of this process's GPUs, or between one and the CPU. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CPU = -1 };

enum memory {
    WRITERS_ORDINARY, /* as a registered buffer */
    WRITERS_COHERENT, /* as a staging buffer */
    READERS_ORDINARY,
    READERS_COHERENT,
    HOST_PINNED,
};

enum handover {
    BY_FENCE,        /* a running kernel writes, joins its block, fences and sets a flag */
    BY_KERNEL_END,   /* the next kernel in the stream sets the flag, with no fence */
    BY_EARLY_LAUNCH, /* the same, if that kernel starts early and waits for its predecessor */
    BY_LATER_FENCE,  /* the next kernel fences in one thread, and sets the flag */
    BY_TAG_IN_THE_DATA,
};

enum outcome { HELD, STALE, TIMED_OUT, NOT_APPLICABLE };

/* Returns the number of GPUs. */
int litmus_open(void);

/* The library's KERNEL_END_RELEASES. */
bool kernel_end_is_relied_on(void);

/* The writer and the reader may be the same GPU. With the CPU, the memory is HOST_PINNED and it is BY_FENCE.
 */
enum outcome litmus_run(int writer, int reader, enum memory memory, enum handover handover);
