/* Hands each request to the part of the daemon that serves it. */
#pragma once

#include "daemon/client.h"

/*
 * Returns NULL, or how the client broke the protocol, which ends its connection. So does every function that
 * serves one kind of request. Each may take descriptors out of `fds`.
 */
const char *request_serve(struct client *client, const Ferry__Request *request, struct frame_fds *fds);

/* Releases all that a departing client's requests made, and so cancels the notices that are part of that. */
void requests_forget(struct client *client);
