/* Keeps a checker from run to run, so that each call finds the channels as others have left them. */
#include "tests/schedule/runs.h"

#include "kernels/reduction.h"
#include "tests/support/check.h"

/* A checker frees nothing while it lives. */
enum { MOST_CALLS = 48 };

struct setup setup;
struct random chance;

static struct checker *checker;
static uint32_t calls_made;

void runs_open(void)
{
    chance = random_open(0);
}

void runs_close(void)
{
    checker_free(checker);
    checker = NULL;
    calls_made = 0;
}

void node_use(struct tuning tuning, uint32_t ranks)
{
    runs_close();
    setup = (struct setup){.tuning = tuning, .ranks = ranks};
}

void nodes_use(const struct rank_map *rank_map, struct tuning tuning, struct network_tuning network)
{
    node_use(tuning, rank_map->ranks);
    setup.rank_map = rank_map;
    setup.network = network;
}

struct outcome run(const struct call *calls, uint32_t count)
{
    if (calls_made >= MOST_CALLS)
        runs_close();
    if (!checker)
        checker = checker_new(&setup, random_next(&chance));
    struct outcome outcome = checker_run(checker, calls, count);

    calls_made += outcome.fault ? MOST_CALLS : count;
    for (const struct call *call = calls; call < calls + count; call++)
        calls_made += call->mismatched_ranks && !setup.tuning.sizes_may_differ ? MOST_CALLS : 0;
    return outcome;
}

struct outcome pass(const struct call *calls, uint32_t count)
{
    struct outcome outcome = run(calls, count);

    CHECKF(outcome.fault == FAULT_NONE, "with %u channels, staging of %u bytes and LL up to %u: %s",
           setup.tuning.channels, setup.tuning.staging_bytes, setup.tuning.ll_message_bytes, outcome.reason);
    return outcome;
}

struct call draw(uint8_t kind, uint64_t bytes)
{
    return call_draw(&chance, setup.ranks, kind, bytes);
}

struct call call_plain(uint8_t kind, uint64_t bytes, uint32_t root)
{
    return (struct call){.signature = {bytes, kind_has_root(kind) ? root : 0, kind, TYPE_U8, REDUCE_SUM, 0}};
}

static uint32_t other_below(uint32_t value, uint32_t bound)
{
    return (uint32_t)((value + random_between(&chance, 1, bound - 1)) % bound);
}

/* The kind takes with it the fields that it does not have. */
void mismatch_draw(struct call *call, uint64_t ranks, uint64_t most_bytes)
{
    struct signature other = call->signature;
    uint64_t field = other.kind == OPERATION_SEND ? 0 : random_below(&chance, 5);

    if (field == 1 && kind_reduces(other.kind)) {
        other.type = (uint8_t)other_below(other.type, TYPE_COUNT);
    } else if (field == 2 && kind_reduces(other.kind)) {
        other.op = (uint8_t)other_below(other.op, REDUCE_OP_COUNT);
    } else if (field == 3 && kind_has_root(other.kind)) {
        other.root = other_below(other.root, setup.ranks);
    } else if (field == 4) {
        while (other.kind == call->signature.kind)
            other.kind = call_kinds[random_below(&chance, CALL_KINDS - 1)];
        other.op = kind_reduces(other.kind) ? other.op : 0;
        other.root = kind_has_root(other.kind) ? other.root : 0;
    } else if (other.type == TYPE_U8 && !setup.tuning.sizes_may_differ && random_below(&chance, 4) == 0) {
        other.count += 1ull << 32;
    } else {
        while (other.count == call->signature.count)
            other.count = random_size(&chance, 0, most_bytes);
    }
    call->other_signature = other;
    call->mismatched_ranks = ranks;
}
