/*
 * What the files of the TCP transport share.
 *
 * A link has one stream of frames, which the other end acts on strictly in order, and some streams for
 * stripes. A frame's bytes follow it, or if they are many are split evenly over the stripes. They go straight
 * between the socket and the ranks' memory, and every frame names memory that is mapped already, so a
 * receiver never waits for anything but bytes.
 */
#pragma once

#include "daemon/net/haulers.h"
#include "daemon/net/transport.h"

enum {
    TCP_VERSION = 1,
    TCP_MOST_READS = LIMIT_LINK_READS,
    TCP_AHEAD_BYTES = 8192, /* read along with a frame, and so copied once more */
};

static_assert(3 + MOST_STRIPES <= LIMIT_LINK_STREAMS, "a link has room for all its streams");

enum frame_op { FRAME_RECEIPT = 1, FRAME_WRITE, FRAME_VALUE, FRAME_READ, FRAME_ANSWER };

struct frame {
    uint8_t op; /* enum frame_op */
    uint8_t signals, striped, reserved;
    uint32_t size;
    uint64_t landed; /* how many of the other end's writes and values have, by now */
    uint64_t loan, offset;
    uint64_t signal_loan, signal_offset, signal_add;
    uint64_t value;
};

static_assert(sizeof(struct frame) == 64, "the layout is shared between releases");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

/* A frame on its way out, and then until it is confirmed. */
struct parcel {
    STAILQ_ENTRY(parcel) link;
    struct frame frame;
    char *bytes;
    uint64_t hauls;            /* if striped, how many each lane will have finished with it */
    struct transfer *transfer; /* unless it is a receipt or an answer */
    struct memory *hold;       /* of an answer */
};

STAILQ_HEAD(parcels, parcel);

struct stripe {
    int socket; /* or -1 */
    struct lane out, in;
};

struct tcp_mesh {
    uint32_t stripes, stripe_bytes;
    LIST_HEAD(, tcp_link) active; /* that have more to do than wait for their socket */
};

struct tcp_link {
    struct net_link *net;
    struct tcp_mesh *mesh;
    LIST_ENTRY(tcp_link) link;
    bool is_active;
    bool failed; /* nothing more may be read */

    struct watch stream;
    bool agreed, ready; /* on the number of stripes; and all streams are there */
    uint32_t stripe_count;
    struct stripe *stripes[MOST_STRIPES];

    /* Sending. */
    struct transfer *backlog, **backlog_end;
    struct parcels unsent, writes, reads, answers, spare;
    size_t sent_bytes; /* of the first that is unsent */
    bool blocked;
    uint64_t writes_sent, writes_landed, writes_done;
    uint32_t reads_out, answers_out;

    /* Receiving. */
    bool landing; /* `frame` has bytes to come */
    struct frame frame;
    struct haul rest; /* of those, on the stream itself */
    struct memory *hold;
    uint64_t landed, landed_told;
    int64_t receipt_due;
    size_t start, end;
    char ahead[TCP_AHEAD_BYTES];
};

/* tcp.c */

void tcp_activate(struct tcp_link *link);
void tcp_fail(struct tcp_link *link, const char *what, const char *detail);

/* Splits bytes over the lanes of one direction. Returns how many hauls each has then been given. */
uint64_t stripes_post(struct tcp_link *link, bool sends, char *bytes, size_t size);

/* How many hauls all lanes of one direction have finished. */
uint64_t stripes_finished(const struct tcp_link *link, bool sends);

/* tcp_send.c. Those that return bool say whether they did anything. */

bool tcp_send(struct tcp_link *link);

/* Reports transfers that have been confirmed, and lets go of answers that have gone. */
bool tcp_settle(struct tcp_link *link);

/* Takes over `hold`. */
void tcp_answer(struct tcp_link *link, char *bytes, uint32_t size, struct memory *hold);
void tcp_read_done(struct tcp_link *link);
void parcels_free(struct parcels *parcels);

/* tcp_receive.c */

/* Acts on what is in `ahead`, which is untrusted. Returns NULL, or how it breaks the protocol. */
const char *tcp_hear(struct tcp_link *link);

/* Reads what the stream has, if `readable`, and acts on it. */
void tcp_receive(struct tcp_link *link, bool readable);

static inline bool tcp_awaits_stripes(const struct tcp_link *link)
{
    return link->landing && link->frame.striped;
}

static inline bool tcp_has_stripes_in(const struct tcp_link *link)
{
    return tcp_awaits_stripes(link) && stripes_finished(link, false) == link->stripes[0]->in.posted;
}
