/*
 * The TCP transport's wire format and state.
 *
 * A link has one main stream of frames, which the receiver executes in order, and optional stripe streams. A
 * small payload follows its frame, and a large one is split evenly over some of the stripes. Only the striped
 * payload of a relaxed write may start to land before the frames ahead of it have ended. Payloads go directly
 * between the socket and the ranks' memory. Every frame names memory that is already mapped, so a receiver
 * only ever waits for bytes.
 */
#pragma once

#include "daemon/net/tcp/stripe.h"
#include "daemon/net/transport.h"

enum {
    TCP_VERSION = 2,
    TCP_MAX_READS = LIMIT_LINK_READS,
    TCP_INPUT_BYTES = 8192, /* read-ahead; payload that falls in it costs an extra copy */
    TCP_MAX_LANDING = 32,
};

static_assert(3 + MAX_STRIPES <= LIMIT_LINK_STREAMS, "a link has room for all its streams");
static_assert(TCP_MAX_LANDING <= (int)STRIPE_RING_SIZE, "a stripe has room for an I/O of each");

enum frame_op { FRAME_ACK = 1, FRAME_WRITE, FRAME_VALUE, FRAME_READ, FRAME_READ_RESPONSE };

struct tcp_frame {
    uint8_t op;        /* enum frame_op */
    uint8_t signal_op; /* enum signal_op */
    uint8_t stripes;   /* that carry the payload, or 0 if it follows */
    uint8_t first_stripe : 6, relaxed : 1, delays_ack : 1;
    uint32_t size;
    uint64_t landed; /* cumulative ack: how many of the other end's writes and values have landed */
    uint64_t export_id, offset;
    uint64_t signal_export_id, signal_offset, signal_value;
    uint64_t value;
    uint64_t mark_offset, mark_value;
};

static_assert(sizeof(struct tcp_frame) == 80, "the layout is shared between releases");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

/* An outgoing frame, kept until it is acknowledged. */
struct tx_frame {
    STAILQ_ENTRY(tx_frame) entry;
    struct tcp_frame frame;
    char *bytes;
    uint32_t ios;                  /* that its stripes have yet to finish; atomic */
    struct net_transfer *transfer; /* NULL for an ack or a read response */
    void *hold;                    /* of a read response */
};

STAILQ_HEAD(tx_list, tx_frame);

/* An incoming frame, until its payload has landed. */
struct rx_frame {
    struct tcp_frame frame;
    void *hold;
    uint32_t ios; /* as in a tx_frame */
};

struct stripe {
    struct watch socket; /* for errors, which nobody else sees while it has no I/O */
    struct tcp_link *link;
    struct stripe_stream out, in;
};

struct tcp_comm {
    uint32_t stripes, stripe_bytes;
    uint32_t next_stripe;         /* of all links, which share the stripes' threads */
    LIST_HEAD(, tcp_link) active; /* links with work other than waiting for their socket */
};

struct tcp_link {
    struct net_link *net;
    struct tcp_comm *comm;
    LIST_ENTRY(tcp_link) entry;
    bool is_active;
    bool failed; /* nothing more may be read */

    /* For reconnect.c. */
    int lost;       /* an errno value, once a stream has failed */
    uint32_t epoch; /* how often the streams have been replaced */
    bool resuming;  /* the other end has yet to enter this epoch */
    uint32_t recent_losses;
    int64_t lost_at;

    struct watch stream;
    bool stripes_known, ready; /* ready: all streams are connected too */
    uint32_t stripe_count;
    struct stripe *stripes[MAX_STRIPES];

    /* Sending. */
    struct net_transfer *backlog, **backlog_end;
    struct tx_list unsent, writes, reads, responses, spare;
    size_t sent_bytes; /* of the first frame in `unsent` */
    bool blocked;
    uint64_t writes_sent, writes_landed, writes_done;
    uint32_t reads_out, responses_out;

    /* Receiving. */
    struct rx_frame landing[TCP_MAX_LANDING]; /* a ring; a frame that is not striped is alone in it */
    uint32_t landing_first, landing_end;
    bool awaits_stripes;      /* the next frame in `input` cannot begin until some of those have ended */
    struct stripe_io payload; /* what remains of one on the main stream */
    uint64_t landed, landed_acked;
    int64_t ack_due;
    size_t start, end;
    char input[TCP_INPUT_BYTES];
};

/* interfaces.c */

/* Lists the interfaces that have an IP address, each with its first: all, or the one called `only`. */
size_t interfaces_find(const char *only, struct nic *nics, size_t max);

/* tcp.c */

void tcp_activate(struct tcp_link *link);
void tcp_fail(struct tcp_link *link, const char *what, const char *detail);

/* For the end with the lower number. */
void streams_dial(struct tcp_link *link);

/* Afterwards the link is not ready, and nothing accesses the memory of its frames. */
void streams_close(struct tcp_link *link);
void streams_try_start(struct tcp_link *link);

/* Gives each of a frame's stripes its part of the payload, and counts the unfinished ones in *ios. */
void stripes_post(struct tcp_link *link, bool sends, const struct tcp_frame *frame, char *bytes,
                  uint32_t *ios, bool in_place);

/* reconnect.c */

/* Sent by each end when it enters an epoch. */
struct tcp_resume {
    uint64_t epoch, landed;
};

/* For a link that has lost a stream. Closes all, and enters the next epoch. */
void tcp_reconnect(struct tcp_link *link);

/* Returns NULL, or the protocol error. */
const char *tcp_on_resume(struct tcp_link *link, const struct tcp_resume *resume);

/* send.c. Functions that return bool say whether they did work. */

bool tcp_send(struct tcp_link *link);

/* Completes acknowledged transfers, and releases the memory of read responses that have been sent. */
bool tcp_complete(struct tcp_link *link);

/* Takes over `hold`. */
void tcp_respond(struct tcp_link *link, char *bytes, uint32_t size, void *hold);

/* Once the streams are closed: drops read responses, and returns unfinished transfers to the backlog. */
void tcp_drop_responses(struct tcp_link *link);
void tcp_rewind(struct tcp_link *link);

void tcp_read_done(struct tcp_link *link);
void tx_list_free(struct tcp_link *link, struct tx_list *list);

/* receive.c */

/* Executes the untrusted frames in `input`, and ends those whose payloads have landed. */
void tcp_execute(struct tcp_link *link);

/* Reads from the main stream, and executes the frames. */
void tcp_receive(struct tcp_link *link);

/* Whether the oldest frame's stripes have finished, so that tcp_execute() has work. */
bool tcp_has_stripes_in(const struct tcp_link *link);
