/* Creates and frees communicators and local ranks, and tells every layer when a rank is gone. */
#pragma once

#include "daemon/core/comm.h"

/* Filled in by daemon/server. A leaving rank still has its slot and its status page. */
extern struct rank_events {
    void (*joined)(struct local_rank *local_rank, uint32_t ranks);
    void (*leaving)(struct local_rank *local_rank);
} rank_events;

struct comm *comm_new(uint64_t id, const uint8_t *secret, uid_t uid);

/* Finds or creates a communicator. Returns NULL if the alias belongs to another, which takes a damaged id. */
struct comm *comm_get(uint64_t id, const uint8_t *secret, uid_t uid);

/* The communicator must have no connected rank. */
void comm_free(struct comm *comm);

/* Puts a new rank in an empty slot or the next one. The caller has charged RESOURCE_RANKS. */
struct local_rank *local_rank_new(struct client *client, struct comm *comm, uint32_t slot,
                                  const Ferry__Join *join, struct status_page *status);

/* Empties the rank's slot without notifying other ranks. */
void local_rank_free(struct local_rank *local_rank);

/* Marks a slot as gone, frees its rank if connected, and notifies the other ranks and nodes. */
void slot_mark_gone(struct comm *comm, uint32_t index, enum failure_cause cause);
