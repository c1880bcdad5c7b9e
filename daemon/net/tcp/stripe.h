/*
 * Threads that send and receive the stripes of large TCP transfers, since one thread cannot fill a fast link.
 * Stripe streams have no framing: the sender's n-th I/O matches the receiver's n-th.
 */
#pragma once

#include <stddef.h>

#include "daemon/base/worker.h"

enum { MAX_STRIPES = 16, STRIPE_RING_SIZE = 128 };

struct stripe_io {
    char *at;
    size_t left;
    uint32_t *unfinished; /* decremented when it ends; atomic */
    bool in_place;        /* the kernel may read what is sent until the peer has received it */
};

/* One direction of a stripe's socket. A worker posts I/Os to the ring, and a stripe thread runs them. */
struct stripe_stream {
    LIST_ENTRY(stripe_stream) entry;
    struct stripe_thread *thread; /* NULL unless attached */
    struct worker *worker;        /* woken when an I/O ends */
    int socket;
    bool sends;
    bool was_full;             /* the socket, at the last send in place */
    int error;                 /* an errno value; once it is set, no more I/O runs; atomic */
    uint64_t posted, finished; /* atomic */
    struct stripe_io ios[STRIPE_RING_SIZE];
};

/* Gives a zeroed stream to the thread for its stripe and direction. Returns false with errno. */
bool stripe_stream_attach(struct stripe_stream *stream, uint32_t stripe, bool sends, int socket,
                          struct worker *worker);

/* After this, the thread touches neither the socket nor the memory of any I/O. */
void stripe_stream_detach(struct stripe_stream *stream);

/* Whether its thread would have to be woken. */
bool stripe_stream_sleeps(const struct stripe_stream *stream);

/* The caller must have fewer than STRIPE_RING_SIZE I/Os unfinished. */
void stripe_stream_post(struct stripe_stream *stream, struct stripe_io io);

static inline uint64_t stripe_stream_unfinished(const struct stripe_stream *stream)
{
    return stream->posted - __atomic_load_n(&stream->finished, __ATOMIC_SEQ_CST);
}
