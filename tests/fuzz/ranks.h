/* The daemon's clients, and their ranks. A step takes the rank that it is about from the script. */
#pragma once

#include "ipc/protocol.h"
#include "tests/fuzz/world.h"

enum { PROCESSES = 4, MOST_FAKE_RANKS = 6, RANK_QUEUES = 2 };

struct process {
    struct end end;
    int pidfd;
    enum mood mood;
    Ferry__Query__Subject subject; /* of its latest query */
};

/* The descriptors are 0 until they are made. */
struct rank {
    struct process *process;
    uint64_t comm, root; /* the id, and the identity of its root */
    uint32_t rank, ranks;

    uint64_t member, round;
    int status, memory, queues[RANK_QUEUES];
    uint64_t tickets[RANK_QUEUES], first_tickets[RANK_QUEUES];
    struct end line;
};

/* Scripts play the first `fake_rank_count`. The bystander is another user's, and must come to no harm. */
extern struct rank fake_ranks[MOST_FAKE_RANKS], bystander;
extern size_t fake_rank_count;
extern const uint8_t fake_rank_secret[PROTOCOL_SECRET_BYTES];

/* processes.c */

extern struct process processes[PROCESSES + 1];

/* Sends a request, connecting first if need be. The script may change it, and its descriptor or -1. */
void request_send(struct process *process, Ferry__Request *request, int fd);

/* Sealed as the daemon wants it. */
int memfd_make(size_t size);

void process_drop(struct process *process);
void process_hello(void), process_hang_up(void), process_exit(void), process_turn(void), process_repeat(void);

/* ranks.c */

void ranks_start(void);
void fake_rank_add(unsigned process, uint64_t comm, uint64_t root, uint32_t rank, uint32_t ranks);
struct rank *fake_rank_pick(void);

/* An error word whose cause may come from the network. */
uint64_t failure_pick(uint32_t ranks);

/* Does the same for each fake rank, with nothing from the script. */
void fake_ranks_each(void (*act)(struct rank *rank));
void rank_join(struct rank *rank);
void rank_open(struct rank *rank);
void ranks_end(void);

void fake_rank_invite(void), fake_rank_join(void), fake_rank_rejoin(void), fake_rank_leave(void),
    fake_rank_crowd(void);
void fake_rank_share(void), fake_rank_receive(void), fake_ranks_share(void), fake_rank_open(void),
    fake_rank_query(void);
void fake_rank_segment(void), fake_rank_release(void), fake_rank_add_region(void),
    fake_rank_remove_region(void);
void fake_rank_answer(void), fake_rank_scribble(void);

/* queues.c */

extern uint32_t tcp_stripes;
extern bool pinning; /* the ranks ask for the transport that pins memory */

/* Opens the rank's network, with keys and queues. */
void rank_equip(struct rank *rank);

/* Checks the bytes around its keys, or with `untouched` those within them too. */
void rank_check_memory(const struct rank *rank, bool untouched);
void rank_unequip(struct rank *rank);

void fake_rank_equip(void), fake_rank_probe(void), fake_rank_network_open(void),
    fake_rank_network_change(void);
void fake_rank_queue_open(void), fake_rank_key_add(void), fake_rank_key_restore(void),
    fake_rank_queue_restore(void);
void fake_rank_post(void), fake_rank_post_many(void), fake_rank_index(void), fake_rank_order(void),
    fake_rank_fence(void);
