/* Sends and receives between nodes, under schedules that real daemons would seldom give. */
#include <criterion/criterion.h>

#include "tests/p2p/model.h"
#include "tests/support/check.h"

enum { KIB = 1024, MIB = 1024 * KIB };

TestSuite(p2p, .fini = model_close, .timeout = 240);

static void send_alone(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered)
{
    model_send(rank, peer, bytes, registered);
    model_end_group(rank);
}

static void receive_alone(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered)
{
    model_receive(rank, peer, bytes, registered);
    model_end_group(rank);
}

static void all_finish(uint32_t ranks, uint64_t lateness)
{
    model_run(lateness);
    for (uint32_t rank = 0; rank < ranks; rank++) {
        CHECKF(model_is_done(rank), "rank %u of %u did not finish", rank, ranks);
        CHECK_EQ(model_pages_used(rank), 0);
    }
}

/* All ranks call their transfers in one order, so any grouping would end even if no send ran ahead. */
Test(p2p, any_transfers_with_ranks_late_at_any_moment)
{
    struct model_counts all = {0};

    for (uint32_t round = 0; round < 60; round++) {
        struct model_options options = {2 + round % 5, 4, round, .sizes_may_differ = round % 4 == 0};
        struct random *random = model_open(options);
        for (int index = 0; index < 400; index++) {
            uint32_t from = (uint32_t)random_below(random, options.ranks);
            uint32_t to = (uint32_t)(from + random_between(random, 1, options.ranks - 1)) % options.ranks;
            uint64_t bytes = random_size(random, 1, 40 * KIB) - 1;
            model_send(from, to, bytes, random_below(random, 3) == 0);
            model_receive(to, from, options.sizes_may_differ ? random_size(random, 1, 40 * KIB) - 1 : bytes,
                          random_below(random, 3) == 0);
            if (random_below(random, 1 + round % 7) == 0)
                model_end_group(random_below(random, 2) ? from : to);
        }
        all_finish(options.ranks, 100 << round % 6);
        all.zero_copy_bytes += model_counts().zero_copy_bytes;
        all.fetched_bytes += model_counts().fetched_bytes;
        all.grants_taken_back += model_counts().grants_taken_back;
    }
    CHECK(all.zero_copy_bytes && all.fetched_bytes && all.grants_taken_back);
}

Test(p2p, a_punctual_receiver_gets_zero_copy)
{
    model_open((struct model_options){2, 2, 0, .full_size = true});
    for (int round = 0; round < 8; round++) {
        for (uint32_t rank = 0; rank < 2; rank++) {
            model_send(rank, !rank, MIB, true);
            receive_alone(rank, !rank, MIB, true);
        }
    }
    all_finish(2, 0);
    CHECK_EQ(model_counts().zero_copy_bytes, 16 * MIB);
    CHECK_EQ(model_counts().fetched_bytes, 0);
}

/* Peers receive at random, which fragments the pages. Peer 1 never does. */
Test(p2p, a_sender_may_have_16_mib_outstanding_in_any_sizes)
{
    enum { RANKS = 6, SENDS = 300, MAX_OUTSTANDING = 256 };
    struct random *random = model_open((struct model_options){RANKS, 4, 0, .full_size = true});
    static uint64_t sizes[RANKS][SENDS];
    uint32_t sent[RANKS] = {0}, received[RANKS] = {0}, count = 1;
    uint64_t outstanding = MIB;

    send_alone(0, 1, MIB, false);
    for (int index = 0; index < SENDS; index++) {
        uint64_t bytes = index % 32 == 31 ? 8 * MIB : random_size(random, 1, 2 * MIB);
        while (outstanding + bytes > 16 * MIB || count == MAX_OUTSTANDING) {
            uint32_t peer = (uint32_t)random_between(random, 2, RANKS - 1);
            if (received[peer] == sent[peer])
                continue;
            outstanding -= sizes[peer][received[peer]];
            count--;
            receive_alone(peer, 0, sizes[peer][received[peer]++], random_below(random, 2));
        }
        uint32_t peer = (uint32_t)random_between(random, 2, RANKS - 1);
        send_alone(0, peer, sizes[peer][sent[peer]++] = bytes, random_below(random, 2));
        outstanding += bytes;
        count++;
        model_run(0);
        CHECKF(model_is_done(0), "send %d waits, with %lu bytes outstanding", index, outstanding);
    }
    CHECK(model_counts().extents > SENDS - count);
}

Test(p2p, a_send_that_is_too_large_or_finds_no_room_waits_for_its_receiver)
{
    model_open((struct model_options){3, 1, 0, .full_size = true});
    send_alone(0, 1, 8 * MIB + 1, false);
    model_run(0);
    CHECK(!model_is_done(0));
    receive_alone(1, 0, 8 * MIB + 1, false);
    all_finish(3, 0);

    for (uint32_t index = 0; index < 3; index++)
        send_alone(0, 1 + index / 2, 8 * MIB, false);
    model_run(0);
    CHECK(!model_is_done(0));
    receive_alone(1, 0, 8 * MIB, false);
    model_run(0);
    CHECK(model_is_done(0));
    receive_alone(1, 0, 8 * MIB, true);
    receive_alone(2, 0, 8 * MIB, false);
    all_finish(3, 0);
}

Test(p2p, fast_nics_cut_a_large_transfer_among_channels)
{
    struct random *random =
        model_open((struct model_options){2, 4, 0, .full_size = true, .megabits = 400000});

    for (uint32_t index = 0; index < 8; index++) {
        uint64_t bytes = index % 4 == 3 ? 100 * KIB : 8 * MIB + random_size(random, 1, MIB);
        model_send(index / 5, !(index / 5), bytes, index & 1);
        model_receive(!(index / 5), index / 5, bytes, index & 2);
        model_end_group(index % 3 == 0);
    }
    all_finish(2, 100);
    send_alone(0, 1, 9 * MIB, false);
    receive_alone(1, 0, 9 * MIB + 1, false);
    model_run(0);
    CHECK_EQ(model_notice(1)->own.count, 9 * MIB + 1);
    CHECK_EQ(model_notice(1)->peer.count, 9 * MIB);
}

/* The receiver stays behind, so that one list holds them all. */
Test(p2p, more_sends_than_the_counters_hold)
{
    enum { BACKLOG = 4000, STEP = 500 };

    model_open((struct model_options){2, 1, .seed = 0});
    for (uint32_t index = 0; index < 70000 + BACKLOG; index++) {
        if (index < 70000)
            model_send(0, 1, index % 100, false);
        if (index >= BACKLOG)
            model_receive(1, 0, (index - BACKLOG) % 100, false);
        if ((index + 1) % STEP)
            continue;
        model_end_group(0);
        model_end_group(1);
        model_run(0);
        CHECK(model_is_done(0));
    }
    all_finish(2, 0);
}

static void mismatch_expect(uint32_t rank, uint64_t own, uint64_t theirs)
{
    CHECK_EQ(model_notice(rank)->failure, FAILURE_WORD(FAILURE_MISMATCH, RANK_OF_JOB | rank));
    CHECK_EQ(model_notice(rank)->own.count, own);
    CHECK_EQ(model_notice(rank)->peer.count, theirs);
}

Test(p2p, unequal_sizes_fail_the_receiver_and_a_sender_that_has_not_run_ahead)
{
    static const uint64_t sizes[][2] = {{0, 1}, {1, 0}, {8, 16}, {16, 900}, {900, 16}, {900, 901}, {9000, 0}};

    for (uint32_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        uint64_t sent = sizes[index][0], received = sizes[index][1];
        model_open((struct model_options){2, 1, .seed = index});
        receive_alone(1, 0, received, index % 2);
        model_run(0);
        send_alone(0, 1, sent, false);
        model_run(0);
        mismatch_expect(0, sent, received);
        mismatch_expect(1, received, sent);

        for (uint32_t earlier = 0; earlier < 2;
             earlier++) { /* with its header, and without a credit for one */
            model_open((struct model_options){2, 1, .seed = index});
            if (earlier)
                send_alone(0, 1, 8, false);
            send_alone(0, 1, sent, false);
            model_run(0);
            CHECK(model_is_done(0));
            if (earlier)
                receive_alone(1, 0, 8, false);
            receive_alone(1, 0, received, index % 2);
            model_run(0);
            mismatch_expect(1, received, sent);
        }
    }
}

Test(p2p, a_dead_senders_sends_are_received_and_the_next_receive_fails)
{
    model_open((struct model_options){2, 1, .seed = 0});
    for (uint64_t bytes = 1; bytes < MIB; bytes *= 8)
        send_alone(0, 1, bytes, false);
    model_run(0);
    model_kill(0);
    for (uint64_t bytes = 1; bytes < MIB; bytes *= 8)
        receive_alone(1, 0, bytes, false);
    model_run(0);
    CHECK(model_is_done(1));
    receive_alone(1, 0, 8, false);
    model_run(0);
    CHECK_EQ(model_notice(1)->failure, FAILURE_WORD(FAILURE_PEER_DIED, 0));
}

Test(p2p, a_dead_receivers_pages_are_freed_and_the_next_send_to_it_fails)
{
    for (uint64_t bytes = 8; bytes < MIB; bytes *= 1000) {
        model_open((struct model_options){3, 1, .seed = 0});
        send_alone(0, 1, 100 * KIB, false);
        send_alone(0, 1, 100 * KIB, false);
        model_run(0);
        CHECK(model_pages_used(0) > 0);
        model_kill(1);
        CHECK_EQ(model_pages_used(0), 0);
        send_alone(0, 1, bytes, false);
        send_alone(2, 1, bytes, false);
        model_run(0);
        CHECK_EQ(model_notice(0)->failure, FAILURE_WORD(FAILURE_PEER_DIED, 1));
        CHECK_EQ(model_notice(2)->failure, FAILURE_WORD(FAILURE_PEER_DIED, 1));
    }
}
