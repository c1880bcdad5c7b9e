/* The daemon's clients, and their ranks. A step takes the rank that it is about from the script. */
#pragma once

#include "ipc/protocol.h"
#include "tests/fuzz/world.h"

enum { PROCESSES = 4, MOST_PLAYERS = 6, RANK_QUEUES = 2 };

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

/* Scripts play the first `player_count`. The bystander is another user's, and must come to no harm. */
extern struct rank players[MOST_PLAYERS], bystander;
extern size_t player_count;
extern const uint8_t player_secret[PROTOCOL_SECRET_BYTES];

/* processes.c */

extern struct process processes[PROCESSES + 1];

/* Sends a request, connecting first if need be. The script may change it, and its descriptor or -1. */
void request_send(struct process *process, Ferry__Request *request, int fd);

/* Sealed as the daemon wants it. */
int memfd_make(size_t size);

void process_drop(struct process *process);
void process_greet(void), process_hang_up(void), process_exit(void), process_turn(void), process_repeat(void);

/* ranks.c */

void ranks_start(void);
void player_add(unsigned process, uint64_t comm, uint64_t root, uint32_t rank, uint32_t ranks);
struct rank *player_pick(void);

/* An error word whose cause may come from the network. */
uint64_t failure_pick(uint32_t ranks);

/* Does the same for each player, with nothing from the script. */
void players_each(void (*act)(struct rank *rank));
void rank_join(struct rank *rank);
void rank_open(struct rank *rank);
void ranks_end(void);

void player_invite(void), player_join(void), player_rejoin(void), player_leave(void), player_crowd(void);
void player_share(void), player_receive(void), players_share(void), player_open(void), player_query(void);
void player_segment(void), player_release(void), player_add_region(void), player_remove_region(void);
void player_answer(void), player_scribble(void);

/* queues.c */

extern uint32_t tcp_stripes;
extern bool pinning; /* the ranks ask for the transport that pins memory */

/* Opens the rank's network, with keys and queues. */
void rank_equip(struct rank *rank);

/* Checks the bytes around its keys, or with `untouched` those within them too. */
void rank_check_memory(const struct rank *rank, bool untouched);
void rank_unequip(struct rank *rank);

void player_equip(void), player_probe(void), player_network_open(void), player_network_change(void);
void player_queue_open(void), player_key_add(void), player_key_restore(void), player_queue_restore(void);
void player_post(void), player_post_many(void), player_index(void), player_order(void), player_fence(void);
