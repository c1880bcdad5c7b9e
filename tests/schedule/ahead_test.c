/* Senders and roots that run ahead of their readers, and channels whose numbers wrap, under the checker. */
#include <criterion/criterion.h>
#include <sys/param.h>

#include "tests/schedule/runs.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

TestSuite(ahead, .init = runs_open, .fini = runs_close, .timeout = 240);

static const uint8_t kinds[] = {OPERATION_SEND, OPERATION_BROADCAST, OPERATION_SCATTER, OPERATION_REDUCE,
                                OPERATION_GATHER};

/* Mostly of one kind and root, so that the same ranks keep running ahead. */
static void burst_draw(struct call *calls, uint32_t count, uint64_t least_bytes, uint64_t most_bytes,
                       uint32_t odd_ones)
{
    struct call usual = draw(kinds[random_below(&chance, LENGTH(kinds))], 0);

    for (struct call *call = calls; call < calls + count; call++) {
        bool is_odd = random_below(&chance, count) < odd_ones;
        *call = draw(is_odd ? call_kinds[random_below(&chance, CALL_KINDS)] : usual.signature.kind,
                     random_size(&chance, least_bytes, most_bytes));
        call->first_channel = (uint8_t)(random_below(&chance, 4) ? 0 : random_next(&chance));
        if (is_odd) {
            choice_draw(&chance, setup.ranks, call);
        } else {
            call->signature.root = usual.signature.root;
            call->sender = (usual.signature.root + 1) % setup.ranks;
        }
    }
}

/* Returns the most of each thing that any burst reached. */
static struct outcome pass_bursts(int bursts, uint32_t count, uint64_t least_bytes, uint64_t most_bytes,
                                  uint32_t odd_ones)
{
    static struct call calls[MAX_MAILBOX_RING + 16];
    struct outcome most = {0};

    for (int burst = 0; burst < bursts; burst++) {
        burst_draw(calls, count, least_bytes, most_bytes, odd_ones);
        struct outcome outcome = pass(calls, count);
        most.detached = MAX(most.detached, outcome.detached);
        most.buffered = MAX(most.buffered, outcome.buffered);
        most.longest_backlog = MAX(most.longest_backlog, outcome.longest_backlog);
        most.most_pages = MAX(most.most_pages, outcome.most_pages);
    }
    return most;
}

Test(ahead, backlogs_reach_half_the_ring_and_no_more)
{
    for (uint32_t ranks = 2; ranks <= (is_brief() ? 3 : 5); ranks++) {
        for (uint32_t ring = 2; ring <= 16; ring *= 2) {
            node_use(tuning_shrunken(ranks, 1 + ring % 3), ranks);
            setup.tuning.ring = ring;
            struct outcome most = pass_bursts(30, 24, 0, 200, 2);
            CHECK(most.detached && most.buffered);
            CHECK_EQ(most.longest_backlog, ring / 2);
        }
    }
}

Test(ahead, a_full_send_buffer_passes_its_pages_between_channels_and_peers)
{
    for (uint32_t ranks = 2; ranks <= (is_brief() ? 3 : 5); ranks++) {
        for (uint32_t channels = 1; channels <= 4; channels += 3) {
            node_use(tuning_shrunken(ranks, channels), ranks);
            setup.tuning.ring = 64;
            setup.tuning.send_ahead_bytes = setup.tuning.root_ahead_bytes = 2 * KIB;
            CHECK(pass_bursts(20, 48, 16, 400, 0).most_pages > SEND_BUFFER_PAGES - 8);
            pass_bursts(rounds_of(20), 48, 16, 2 * KIB, 24);
        }
    }
}

Test(ahead, the_real_tunings)
{
    for (int gpu = 0; gpu < 2; gpu++) {
        node_use(gpu ? tuning_with_channels(6) : tuning_cpu, 3);
        CHECK_EQ(pass_bursts(24, MAX_MAILBOX_RING + 16, 1, 256, 0).longest_backlog, MAX_MAILBOX_RING / 2);
        CHECK(pass_bursts(is_brief() ? 12 : 40, 24, 64 * KIB, 9 * MIB, 1).buffered);
    }
    node_use(tuning_gpu, 64);
    pass_bursts(is_brief() ? 1 : 4, 12, 1, 4 * KIB, 1);
}

/* Takes the channels of the collectives and of two ranks' transfers through `count` operations. */
static struct outcome channels_advance(struct checker *checker, size_t count, uint64_t bytes)
{
    static struct call calls[256][3];

    for (size_t index = 0; index < count; index++) {
        calls[index][0] =
            draw(count > 2 && index % 8 < 6 ? OPERATION_BROADCAST : OPERATION_ALL_GATHER, bytes);
        calls[index][0].signature.root = 0;
        calls[index][0].choice = (struct choice){
            calls[index][0].signature.kind == OPERATION_BROADCAST ? &broadcast_oneshot : &all_gather_oneshot,
            .ll = true};
        calls[index][1] = call_plain(OPERATION_SEND, bytes, 1);
        calls[index][2] = call_plain(OPERATION_SEND, bytes, 0);
        calls[index][2].sender = 1;
    }
    return checker_run(checker, (struct call *)calls, 3 * (uint32_t)count);
}

static void channels_pass(struct checker *checker, size_t count, uint64_t bytes)
{
    struct outcome outcome = channels_advance(checker, count, bytes);
    CHECKF(outcome.fault == FAULT_NONE, "%s", outcome.reason);
}

/* Long LL messages, then 2^31 operations that leave their tails alone, then long ones with the same flags. */
static enum fault flags_come_round(bool through_wipes)
{
    struct checker *checker = checker_new(&setup, random_next(&chance));
    enum fault fault = channels_advance(checker, 2, 64).fault;

    for (int lap = 0; lap < 2 && !fault; lap++) {
        channels_pass(checker, 254, 33);
        checker_skip(checker, (1u << 30) - 512);
        for (int wipe = 0; wipe < 2; wipe++) {
            if (through_wipes)
                channels_pass(checker, 256, 33);
            else
                checker_skip(checker, 256);
            checker_skip(checker, wipe ? 0 : (1u << 30) - 256);
        }
        fault = channels_advance(checker, 2, 64).fault;
    }
    checker_free(checker);
    return fault;
}

/* Two laps also take the operation's number in a signal past 2^32. */
Test(ahead, wipes_come_before_ll_flags_repeat)
{
    for (uint32_t channels = 1; channels <= 2; channels++) {
        node_use(tuning_shrunken(3, channels), 3);
        CHECK_EQ(flags_come_round(true), FAULT_NONE);
        CHECK_EQ(flags_come_round(false), FAULT_STALE_FLAG);
    }
}
