/* A rank that writes WQEs by hand, through the rpc layer. */
#pragma once

#include "libclient/reg/net_key.h"
#include "tests/daemon/fixture.h"

enum { KEY_DATA = KEY_FIRST_FREE, KEY_OTHER, KEY_SPARE };
enum { POISON = 0xA5, MIB = 1 << 20 };

/* Memory of one rank: adjacent segments of one memfd, or with MEMORY_BOUNCED plain malloc. */
struct area {
    enum memory_kind kind;
    unsigned char *bytes;
    size_t size;
    int fd;
    size_t segment_count;
    struct segment_info segments[8];
    int exports;
};

struct writer {
    struct net_queue *queue;
    struct queue_page *page;
    uint64_t tickets;
};

struct rma_rank {
    struct rank *rank;
    struct member *member;
    struct network_info info;
    struct writer writer;
    struct area arena, bounce;
    uint64_t *signals; /* the arena's words */
};

/* Each runs a job, on one node, on two, and on two with every transfer of 4 KiB and more in three stripes. */
void run_local(int ranks, void (*body)(struct rank *rank), const void *argument);
void run_tcp(int ranks, void (*body)(struct rank *rank), const void *argument);
void run_striped(int ranks, void (*body)(struct rank *rank), const void *argument);

#define TEST_ACROSS(suite, name, ranks, body)                                                                \
    Test(suite, name##_tcp)                                                                                  \
    {                                                                                                        \
        run_tcp(ranks, body, NULL);                                                                          \
    }                                                                                                        \
    Test(suite, name##_striped)                                                                              \
    {                                                                                                        \
        run_striped(ranks, body, NULL);                                                                      \
    }

#define TEST_EVERYWHERE(suite, name, ranks, body)                                                            \
    TEST_ACROSS(suite, name, ranks, body)                                                                    \
    Test(suite, name##_local)                                                                                \
    {                                                                                                        \
        run_local(ranks, body, NULL);                                                                        \
    }

/* Between nodes. The tests that are named for TCP also run over verbs, or what NCCL_NET names. */
enum transport_kind rma_rank_transport(void);

/* Collective: joins, and opens the network with one queue, an arena of zeros and bounce buffers. */
struct rma_rank *rma_rank_open(struct rank *rank);
/* The same, and also offers those transports. */
struct rma_rank *rma_rank_open_with(struct rank *rank, uint32_t transports);
void rma_rank_close(struct rma_rank *self, bool aborted);

/* Collective: closes once all have come here, and checks that no error was raised. */
void rma_rank_finish(struct rma_rank *self);

uint64_t rma_rank_error(const struct rma_rank *self);

/* It starts as POISON. Each segment is whole pages. */
void area_make(struct area *area, enum memory_kind kind, size_t segment_size, size_t segment_count);
void area_free(struct area *area);
struct net_key_params area_params(struct area *area, uint32_t key, size_t offset, size_t size);
void area_add(struct rma_rank *self, struct area *area, uint32_t key);

/* Bytes that differ by `seed` and position. */
void bytes_fill(unsigned char *bytes, size_t size, unsigned seed);
void bytes_check(const unsigned char *bytes, size_t size, unsigned seed);
void poison_check(const unsigned char *bytes, size_t size);

void writer_open(struct writer *writer, struct member *member, bool polled);

/* Writes a WQE, waiting for room, and does not ring. */
void writer_write(struct writer *writer, struct wqe wqe);
void writer_post(struct writer *writer, struct wqe wqe);

/* Waits until all have completed, or the queue fails. Returns its `failure`. */
uint32_t writer_settle(struct writer *writer);

/* A put from and to KEY_DATA; a get; and a put of nothing. */
struct wqe put_of(int peer, uint64_t from, uint64_t to, uint64_t size);
struct wqe get_of(int peer, uint64_t from, uint64_t to, uint64_t size);
struct wqe signal_of(int peer, int word);

/* Makes it add 1 to a word of the peer's arena. */
struct wqe signalling(struct wqe wqe, int word);

void word_await(const uint64_t *word, uint64_t least);
