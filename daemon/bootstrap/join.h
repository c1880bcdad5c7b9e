/* The join request (join.c) and the leave request (leave.c). */
#pragma once

#include "daemon/core/comm.h"

extern const char id_already_used[], secret_must_match[];

const char *bootstrap_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds);
const char *bootstrap_serve_leave(struct client *client, const Ferry__Leave *leave);

/* Reports the client's remaining ranks as dead. */
void bootstrap_forget(struct client *client);

/* For root.c and root_client.c. */

/* Forms the communicator once all ranks have joined. `nodes` must satisfy nodes_are_complete(). */
void bootstrap_form(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count, const uint8_t *salt);

/* Fails the waiting ranks on every node, and any that join later. Takes ownership of `text`. */
void bootstrap_fail(struct comm *comm, Ferry__Refusal__Kind kind, char *text);

/* Tells a waiting rank that other daemons take part. */
void join_note_multi_node(const struct local_rank *local_rank);
