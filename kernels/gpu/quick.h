/*
 * A *quick* launch: one collective, or a send and a receive, whose plan the host has resolved into addresses.
 * A GPU takes microseconds to interpret a plan, which is most of what a small operation costs. The messages
 * are the interpreter's, so each rank may run either, and the interpreter takes over whenever a wait goes
 * badly.
 */
#pragma once

#include "kernels/gpu/launch.h"

#define GPU_QUICK_KERNEL "ferry_quick"
#define QUICK_MAX_WORKS 2
#define QUICK_MAX_MEMBERS 8
#define QUICK_MAX_MOVES 3
#define QUICK_MAX_PACKET_SPAN (8 * GPU_THREADS)

/* All addresses here are those of lane 0, iteration 0 and turn 0. */

/* What a packets plan exchanges with one member. */
struct quick_packets {
    const char *offered; /* goes to `offered_to` as packets; for this rank itself, what it takes */
    char *offered_to;
    const char *taken;
    char *taken_to;
};

/* One leg of a plan with barriers. Its addresses are those for when no buffer is lent. */
struct quick_leg {
    const char *source;
    char *target, *published;
    uint64_t block_offset, block_bytes; /* within the source's buffer */
    uint8_t from_slot;
    uint8_t source_word; /* of the team's mailboxes, that has the source's address if it is lent; or 0 */
    uint8_t push_word;   /* the same for the output of the leg's member, if the plan pushes */
    uint8_t publish;     /* enum plan_buffer */
    uint8_t lag;
    uint8_t if_lent; /* the offer does this leg's work too, unless the input is lent */
    uint8_t reserved[2];
};

struct quick_move {
    uint8_t legs, reduces, publishes, reserved;
};

struct quick_task {
    struct channel_state *channel;
    uint64_t count, call; /* the header's WORD_COUNT and WORD_CALL */
    uint32_t ranks;       /* channels, and pairs of mailboxes and of inboxes, from one lane to the next */
    uint32_t box_bytes;   /* of an inbox, or of a slot */
    uint8_t size, me;
    uint8_t packets;
    uint8_t wait_step;

    /* With packets. Masks have a bit for each member. */
    uint8_t reads, offers, awaits, takes;
    uint8_t sums; /* what is taken adds up into the first member's `taken_to` */

    /* With barriers. */
    uint8_t depth, pushes;
    uint8_t published, lendable; /* BUFFER_BITs */
    uint8_t move_count;
    uint8_t first_rank; /* a peer's rank is this plus its place in the team */
    uint8_t reserved;
    struct quick_move moves[QUICK_MAX_MOVES + 1];

    struct work work;
    struct {
        uint64_t *to;
        const uint64_t *from;
    } mailboxes[QUICK_MAX_MEMBERS];
    union {
        struct quick_packets members[QUICK_MAX_MEMBERS];
        struct quick_leg legs[QUICK_MAX_MOVES * QUICK_MAX_MEMBERS];
    };
};

/* The first blocks are the lanes of the first task. The other fields are as in `struct launch`. */
struct quick_launch {
    uint64_t completed;
    uint32_t work_count;
    uint16_t queue_count, blocks;
    struct launch_context context;
    struct quick_task tasks[QUICK_MAX_WORKS];
};
