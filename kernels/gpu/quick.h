/*
 * A *quick* launch: one small collective, or a send and a receive, whose packets plan the host has resolved
 * into addresses. Its messages are the interpreter's, so each rank may run either.
 */
#pragma once

#include "kernels/gpu/launch.h"

#define GPU_QUICK_KERNEL "ferry_quick"
#define QUICK_MAX_WORKS 2
#define QUICK_MAX_MEMBERS 8
#define QUICK_MAX_SPAN (8 * GPU_THREADS)

/* What a task exchanges with one member. Addresses are those of lane 0 and turn 0, or NULL. */
struct quick_member {
    const char *offered; /* goes to `offered_to` as packets */
    char *offered_to;
    const char *taken; /* packets, unless the member is this rank */
    char *taken_to;
    uint64_t *mailbox_to;
    const uint64_t *mailbox_from;
};

struct quick_task {
    struct channel_state *channel;
    uint64_t call;  /* the header's WORD_CALL */
    uint32_t ranks; /* channels, and pairs of mailboxes and of inboxes, from one lane to the next */
    uint32_t inbox_bytes;
    uint8_t size, me;
    uint8_t wait_step;
    uint8_t sums; /* what is taken adds up into the first member's `taken_to` */
    uint32_t reserved;
    struct work work;
    struct quick_member members[QUICK_MAX_MEMBERS];
};

/* The first blocks are the lanes of the first task. The other fields are as in `struct launch`. */
struct quick_launch {
    uint64_t completed;
    uint32_t work_count;
    uint16_t queue_count, blocks;
    struct launch_context context;
    struct quick_task tasks[QUICK_MAX_WORKS];
};
