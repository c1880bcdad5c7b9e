/* Joining and leaving communicators, and coming back to them after the daemon was restarted. */
#pragma once

#include "daemon/client.h"

const char *rendezvous_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds);
const char *rendezvous_serve_leave(struct client *client, const Ferry__Leave *leave);

/* Reports the client's remaining ranks as dead. */
void rendezvous_forget(struct client *client);
