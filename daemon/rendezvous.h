/* Joining and leaving communicators, and coming back to them after the daemon was restarted. */
#pragma once

#include "daemon/comm.h"

extern const char id_is_spent[], secret_must_match[];

const char *rendezvous_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds);
const char *rendezvous_serve_leave(struct client *client, const Ferry__Leave *leave);

/* Reports the client's remaining ranks as dead. */
void rendezvous_forget(struct client *client);

/* For the meeting of daemons. */

/* All ranks have joined. The sites are whole; this node's, if it has a rank, lists the first that joined. */
void rendezvous_form(struct comm *comm, Ferry__Site *const *sites, size_t count, const uint8_t *salt);

/* Fails the ranks that wait, on every node, and those that are yet to come. Takes over the text. */
void rendezvous_fail(struct comm *comm, Ferry__Refusal__Kind kind, char *text);

/* Tells a waiting rank that other daemons take part. */
void rendezvous_note_spanning(const struct member *member);
