/* The kernel's network interfaces, as NICs of the TCP transport. */
#pragma once

#include "daemon/net/transport.h"

/* Lists those that have an IP address. */
size_t interfaces_list(struct nic *nics, size_t max);

/* Fills in at least the name and the provider. */
void interface_describe(const char *name, struct nic *nic);
