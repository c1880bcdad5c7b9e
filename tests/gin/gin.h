/*
 * What the GIN tests share. Each runs on one node, which is the local transport, and on two: over TCP where
 * they are emulated, and over verbs where they are guests.
 */
#pragma once

#include "tests/support/context.h"

#include <criterion/criterion.h>
#include <nccl_gin.h>
#include <stdlib.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { RUN_SECONDS = 240, TEST_SECONDS = RUN_SECONDS + 10 };

extern const size_t test_sizes[3];

/* Rank r is on node r % nodes, so that of three on two nodes, rank 0 has a peer of each kind. */
struct job *placed_start(int nodes, int ranks, void (*body)(struct rank *rank), const void *argument);

/* Declares the tests SUITE/local_NAME and SUITE/network_NAME, which call `run` with 1 and 2 nodes. */
#define TEST_PLACED(suite, name, run, ...)                                                                   \
    Test(suite, local_##name)                                                                                \
    {                                                                                                        \
        run(1, __VA_ARGS__);                                                                                 \
    }                                                                                                        \
    Test(suite, network_##name)                                                                              \
    {                                                                                                        \
        run(2, __VA_ARGS__);                                                                                 \
    }

/* Memory, with a model of what it should hold. */

enum memory_kind {
    MEMORY_LIBRARY,  /* ncclMemAlloc() */
    MEMORY_PLAIN,    /* cudaMalloc(), hipMalloc() or malloc() */
    MEMORY_SEGMENTS, /* two of VMM, or two memfds; the area straddles their border */
    MEMORY_MALLOC,   /* these two are host memory on every back end */
    MEMORY_MEMFD,
    MEMORY_KINDS,
};

/* An area has this many bytes on either side, which are not registered and must never change. */
enum { GUARD_BYTES = 256 };

struct area {
    char *base;
    size_t size;
    unsigned char *model; /* of `base`; the guards' lie around it */
    enum memory_kind kind;
    void *allocation;
    int fd;
    struct device_range range;
    void *handle; /* an mhandle or a window */
};

/* The byte at `offset` of data that differs by key and position. */
unsigned char data_byte(uint64_t key, size_t offset);

/* Filled with the data of `key`. */
struct area area_new(enum memory_kind kind, size_t size, uint64_t key);
void area_free(struct area *area);
bool area_is_on_host(const struct area *area);

/* Expects the data of `key` from `from` on, at `to`. */
void area_expect(struct area *area, size_t to, uint64_t key, size_t from, size_t size);
void area_expect_add(struct area *area, size_t offset, uint64_t value);
/* Sets a word, and its model. */
void area_set_word(struct area *area, size_t offset, uint64_t value);
uint64_t area_word(const struct area *area, size_t offset);

/* Fails unless it equals its model: all of it and its guards, or a part. */
void area_check(const struct area *area);
void area_check_part(const struct area *area, size_t offset, size_t size);

/* The table. */

#define GIN (&ncclGinPlugin_v13)

struct gin_rank {
    struct rank *rank;
    int index, count, contexts;
    void *instance, *group, *gin;
};

struct gin_rank gin_rank_open(struct rank *rank, int contexts);
void gin_rank_close(struct gin_rank *self);

/* Runs `body` in three processes, each with that many contexts. */
void gin_rank_run(int nodes, int contexts, void (*body)(struct gin_rank *self));

/* Collective. */
struct area gin_rank_area(struct gin_rank *self, enum memory_kind kind, size_t size, uint64_t key);
/* Waits for all ranks, checks the area, and ends it. */
void gin_rank_retire(struct gin_rank *self, struct area *area);

/* Tests a request until it is done or has failed. */
ncclResult_t gin_rank_outcome(struct gin_rank *self, void *request);
#define gin_rank_wait(self, request) CHECK_NCCL(gin_rank_outcome(self, request))

/* Windows. */

/* Runs `body` in three processes, each with its rank of one communicator. */
void comm_run(int nodes, void (*body)(struct context *context));

/* Collective. */
struct area window_area(struct context *context, enum memory_kind kind, size_t size, uint64_t key);
/* Waits for all ranks and their streams, checks the area, and ends it. */
void window_retire(struct context *context, struct area *area);

ncclResult_t window_put(struct context *context, const struct area *source, size_t from, size_t size,
                        int peer, const struct area *target, size_t to);
ncclResult_t signal_send(struct context *context, int peer);
ncclResult_t signals_await(struct context *context, int peer, int count);
