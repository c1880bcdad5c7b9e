/* The constants and helpers of the protocol between a client and its daemon. */
#pragma once

#include "ipc/version.h"
#include "proto/client.pb-c.h"

enum {
    PROTOCOL_SECRET_BYTES = 32,
    PROTOCOL_SPARE_IDS = 2, /* in one join */
    /*
     * Flow control for descriptors: the daemon leaves at most this many unacknowledged, and a client
     * acknowledges each half window. The kernel counts a user's descriptors in flight against each sender's
     * RLIMIT_NOFILE, so a stopped rank could otherwise keep its peers from sending any.
     */
    PROTOCOL_DESCRIPTOR_WINDOW = 8,
};

/* A message with one body, which lasts to the end of the block. */
#define REQUEST(which, field, value)                                                                         \
    (&(Ferry__Request){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__request__descriptor),                         \
                       .body_case = FERRY__REQUEST__BODY_##which,                                            \
                       .field = (value)})

#define NOTIFICATION(which, field, value)                                                                    \
    (&(Ferry__Notification){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__notification__descriptor),               \
                            .body_case = FERRY__NOTIFICATION__BODY_##which,                                  \
                            .field = (value)})

static inline Ferry__Hello hello_of(uint64_t process)
{
    Ferry__Hello hello = FERRY__HELLO__INIT;
    hello.version = PROTOCOL_VERSION;
    hello.release = FERRY_VERSION;
    hello.process = process;
    return hello;
}
