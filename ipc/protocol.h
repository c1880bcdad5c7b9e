/* The versions of the protocol between a client and its daemon, and the constants that both must share. */
#pragma once

#include "proto/client.pb-c.h"

enum {
    PROTOCOL_VERSION = 1,
    PROTOCOL_OLDEST = 1,
    PROTOCOL_SECRET_BYTES = 32,
    /*
     * The daemon sends no more descriptors while this many await a receipt, and a client sends one for half
     * as many. The kernel counts a user's descriptors in flight against each sender's RLIMIT_NOFILE, so a
     * stopped rank could otherwise keep its peers from sending any.
     */
    PROTOCOL_DESCRIPTOR_WINDOW = 8,
};
