/* The CPU executor across nodes, on real memory, under schedules that real daemons would seldom give. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "tests/schedule/call.h"
#include "tests/schedule/cluster.h"
#include "tests/schedule/layouts.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

enum { GROUP_CALLS = 4, MOST_RANKS = 64, MEMORY_BYTES = 64 << 20 };

static struct rank_map rank_map;
static struct cluster *cluster;
static struct random chance;
static uint8_t *memory;
static size_t memory_used;

static void job_close(void)
{
    cluster_free(cluster);
    rank_map_clear(&rank_map);
    free(memory);
    cluster = NULL;
    memory = NULL;
}

TestSuite(cluster, .fini = job_close, .timeout = 240);

static void job_open(uint64_t stream, uint32_t nodes, uint32_t fewest, uint32_t most)
{
    job_close();
    chance = random_open(stream);
    rank_map_draw(&chance, nodes, fewest, most, true, &rank_map);
    uint32_t channels = (uint32_t)random_between(&chance, 1, 4);
    cluster =
        cluster_new(&rank_map, network_tuning_shrunken(&rank_map, channels, 2), PARTIAL_SUMS_AUTO, &chance);
    memory = malloc(MEMORY_BYTES);
    memory_used = 0;
    CHECK(memory);
}

static uint8_t *bytes_draw(size_t size)
{
    CHECK(memory_used + size <= MEMORY_BYTES);
    random_fill(&chance, memory + memory_used, size);
    memory_used += size;
    return memory + memory_used - size;
}

static void group_finish(void)
{
    cluster_run(cluster);
    for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
        CHECKF(cluster_progress(cluster, rank) == CPU_DONE, "rank %u of %u on %u nodes did not finish", rank,
               rank_map.ranks, rank_map.nodes);
}

/* A call's buffers on every rank, as they are and as they must end up. */
struct call_buffers {
    struct call call;
    uint8_t *buffers[MOST_RANKS], *expected[MOST_RANKS];
};

/* Bytes wrap, so any order gives the same sum. Each rank's scalar is its number. */
static uint8_t call_buffers_byte(const struct call_buffers *pending, struct origin origin, uint64_t at)
{
    const struct call *call = &pending->call;
    uint8_t sum = 0;

    for (uint32_t rank = origin.first; rank < origin.first + origin.count; rank++) {
        uint64_t in = call_footprint(call, rank_map.ranks, rank).offsets[SIDE_IN];
        sum += pending->buffers[rank][in + origin.position + at] *
               (call->signature.op == REDUCE_PREMUL_SUM ? rank : 1);
    }
    return call->signature.op == REDUCE_AVG ? sum / rank_map.ranks : sum;
}

static void call_buffers_expect(struct call_buffers *pending, uint32_t rank)
{
    struct footprint footprint = call_footprint(&pending->call, rank_map.ranks, rank);
    uint64_t block = pending->call.signature.count;
    uint8_t *expected = pending->expected[rank] = bytes_draw(footprint.total);

    memcpy(expected, pending->buffers[rank], footprint.total);
    for (uint64_t at = 0; at < footprint.bytes[SIDE_OUT]; at++)
        expected[footprint.offsets[SIDE_OUT] + at] =
            call_buffers_byte(pending,
                              call_origin(&pending->call, rank_map.ranks, rank, (uint32_t)(at / block)),
                              at % block) +
            (footprint.bytes[SIDE_BIAS] ? expected[footprint.offsets[SIDE_BIAS] + at] : 0);
}

static void call_buffers_add(struct call_buffers *pending, uint64_t absent)
{
    for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
        struct footprint footprint = call_footprint(&pending->call, rank_map.ranks, rank);
        char *buffer = (char *)(pending->buffers[rank] = bytes_draw(footprint.total));
        if (!(absent >> rank & 1))
            cluster_add(cluster, rank,
                        (struct work){.in = buffer + footprint.offsets[SIDE_IN],
                                      .out = buffer + footprint.offsets[SIDE_OUT],
                                      .bias = buffer + footprint.offsets[SIDE_BIAS],
                                      .scalar = rank,
                                      .signature = call_signature(&pending->call, rank)},
                        pending->call.registered[SIDE_IN] >> rank & 1);
    }
}

static struct call call_of_bytes(uint64_t most)
{
    static const uint8_t operators[] = {REDUCE_SUM, REDUCE_AVG, REDUCE_PREMUL_SUM};
    struct call call =
        call_draw(&chance, rank_map.ranks, call_kinds[random_below(&chance, CALL_KINDS_ACROSS_NODES)], 1);
    if (call.signature.kind == OPERATION_ALL_TO_ALL && !rank_map_forwards(&rank_map))
        call.signature.kind = OPERATION_ALL_GATHER;
    bool by_rank = call.signature.kind == OPERATION_ALL_TO_ALL ||
                   call.signature.kind == OPERATION_REDUCE_SCATTER ||
                   call.signature.kind == OPERATION_ALL_GATHER;

    call.signature.type = TYPE_U8;
    call.signature.count = random_size(&chance, 1, by_rank ? most / rank_map.ranks + 40 : most) - 1;
    if (kind_reduces(call.signature.kind))
        call.signature.op = operators[random_below(&chance, 3)];
    return call;
}

static void collectives_check(void)
{
    struct call_buffers pending_list[GROUP_CALLS];

    for (struct call_buffers *pending = pending_list; pending < pending_list + GROUP_CALLS; pending++) {
        pending->call = call_of_bytes(3000);
        call_buffers_add(pending, 0);
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            call_buffers_expect(pending, rank);
    }
    group_finish();
    for (const struct call_buffers *pending = pending_list; pending < pending_list + GROUP_CALLS; pending++)
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            CHECKF(memcmp(pending->buffers[rank], pending->expected[rank],
                          call_footprint(&pending->call, rank_map.ranks, rank).total) == 0,
                   "rank %u of %u on %u nodes is wrong after %s", rank, rank_map.ranks, rank_map.nodes,
                   call_describe(&pending->call));
}

Test(cluster, collectives_of_any_length_on_any_layout)
{
    for (uint32_t round = 0; round < (uint32_t)rounds_of(60); round++) {
        job_open(round, 2 + round % 11, 1 + round % 3, 1 + round % 3 + round % 2 * 2);
        for (int group = 0; group < 3; group++)
            collectives_check();
    }
}

struct p2p_buffers {
    uint8_t *in, *out;
    uint64_t bytes;
};

static void transfer_add(uint32_t rank, uint8_t kind, uint32_t peer, uint8_t *buffer, uint64_t bytes)
{
    struct work work = {.in = kind == OPERATION_SEND ? (char *)buffer : NULL,
                        .out = kind == OPERATION_RECV ? (char *)buffer : NULL,
                        .signature = {bytes, peer, kind, TYPE_U8, 0, 0}};
    cluster_add(cluster, rank, work, random_below(&chance, 3) == 0);
}

static struct p2p_buffers p2p_add(uint32_t from, uint32_t to, uint64_t most)
{
    uint64_t bytes = random_size(&chance, 1, most) - 1;
    struct p2p_buffers p2p = {bytes_draw(bytes + 1), bytes_draw(bytes + 1), bytes};

    p2p.out[bytes] = (uint8_t)~p2p.in[bytes];
    transfer_add(from, OPERATION_SEND, to, p2p.in, bytes);
    transfer_add(to, OPERATION_RECV, from, p2p.out, bytes);
    return p2p;
}

static void p2p_check(const struct p2p_buffers *p2p_list, size_t count)
{
    for (const struct p2p_buffers *p2p = p2p_list; p2p < p2p_list + count; p2p++) {
        CHECK(memcmp(p2p->in, p2p->out, p2p->bytes) == 0);
        CHECK(p2p->in[p2p->bytes] != p2p->out[p2p->bytes]);
    }
}

Test(cluster, transfers_beside_collectives)
{
    struct p2p_buffers p2p_list[300];

    for (uint32_t round = 0; round < (uint32_t)rounds_of(30); round++) {
        job_open(round, 2 + round % 5, 1, 3);
        for (int group = 0; group < 3; group++) {
            for (size_t index = 0; index < 300; index++) {
                uint32_t from = (uint32_t)random_below(&chance, rank_map.ranks);
                uint32_t to =
                    (uint32_t)(from + random_between(&chance, 1, rank_map.ranks - 1)) % rank_map.ranks;
                p2p_list[index] = p2p_add(from, to, 1500);
            }
            collectives_check();
            p2p_check(p2p_list, 300);
        }
        CHECK(cluster_direct_bytes(cluster) > 0);
    }
}

/* More than there are slots in the pool, or in the queue. One peer comes late, and holds nobody else up. */
Test(cluster, one_rank_with_a_thousand_peers)
{
    enum { PEERS = 1100 };
    static struct p2p_buffers p2p_list[2 * PEERS];

    job_open(1, PEERS + 2, 1, 1);
    uint8_t *late = bytes_draw(2000);
    transfer_add(0, OPERATION_RECV, 1, late, 1000);
    for (size_t index = 0; index < PEERS; index++) {
        p2p_list[2 * index] = p2p_add(0, (uint32_t)index + 2, 1000);
        p2p_list[2 * index + 1] = p2p_add((uint32_t)index + 2, 0, 1000);
    }
    cluster_run(cluster);
    p2p_check(p2p_list, 2 * PEERS);
    CHECK_EQ(cluster_progress(cluster, 0), CPU_STUCK);
    transfer_add(1, OPERATION_SEND, 0, late + 1000, 1000);
    group_finish();
    CHECK(memcmp(late, late + 1000, 1000) == 0);
}

static void mismatch_check(const struct call *call, uint32_t rank)
{
    const struct status_page *status = cluster_status(cluster, rank);
    uint32_t finder = FAILURE_RANK(status->error) ^ RANK_OF_JOB,
             peer = status->mismatch_peer_rank ^ RANK_OF_JOB;

    CHECKF(cluster_progress(cluster, rank) == CPU_FAILED && FAILURE_CAUSE(status->error) == FAILURE_MISMATCH,
           "rank %u of %u on %u nodes misses the mismatch from %s", rank, rank_map.ranks, rank_map.nodes,
           call_describe(call));
    CHECK(finder < rank_map.ranks && peer < rank_map.ranks);
    struct signature own = call_signature(call, finder), theirs = call_signature(call, peer);
    CHECK(!signatures_match(&own, &theirs));
    CHECK(signatures_match(&own, &status->mismatch_own));
    CHECK(signatures_match(&theirs, &status->mismatch_peer));
}

/* The mismatched ranks are one rank, or whole nodes, so that no node can tell by itself. */
Test(cluster, every_rank_learns_which_two_calls_differ)
{
    for (uint32_t round = 0; round < (uint32_t)rounds_of(400); round++) {
        job_open(round, 2 + round % 12, 1, 1 + round % 3);
        struct call_buffers pending = {.call = call_of_bytes(3000)};
        do
            pending.call.other_signature = call_of_bytes(3000).signature;
        while (signatures_match(&pending.call.other_signature, &pending.call.signature));

        uint64_t nodes = random_between(&chance, 1, (1u << rank_map.nodes) - 2);
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            pending.call.mismatched_ranks |= (nodes >> rank_map.locations[rank].node & 1) << rank;
        if (round % 4 == 0)
            pending.call.mismatched_ranks = 1ull << random_below(&chance, rank_map.ranks);
        pending.call.in_place = 0;
        call_buffers_add(&pending, 0);
        cluster_run(cluster);
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            mismatch_check(&pending.call, rank);
    }
}

Test(cluster, a_death_reaches_every_rank_that_needs_the_dead)
{
    for (uint32_t round = 0; round < (uint32_t)rounds_of(200); round++) {
        job_open(round, 2 + round % 12, 1, 1 + round % 4);
        uint32_t victim = (uint32_t)random_below(&chance, rank_map.ranks);
        struct call_buffers pending = {.call = call_of_bytes(3000)};
        call_buffers_add(&pending, 1ull << victim);
        cluster_run(cluster);
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            CHECK(rank == victim || cluster_progress(cluster, rank) == CPU_STUCK);

        cluster_kill(cluster, victim);
        cluster_run(cluster);
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
            uint64_t error = cluster_status(cluster, rank)->error;
            CHECK(rank == victim || error == FAILURE_WORD(FAILURE_PEER_DIED, victim) ||
                  error == FAILURE_WORD(FAILURE_DIED, RANK_OF_JOB | victim));
        }
    }
}

Test(cluster, a_death_spares_those_that_do_not)
{
    job_open(0, 3, 1, 1);
    cluster_kill(cluster, 2);
    struct p2p_buffers p2p = p2p_add(0, 1, 1000);
    group_finish();
    p2p_check(&p2p, 1);

    transfer_add(0, OPERATION_RECV, 2, bytes_draw(8), 8);
    cluster_run(cluster);
    CHECK_EQ(cluster_status(cluster, 0)->error, FAILURE_WORD(FAILURE_PEER_DIED, 2));
}
