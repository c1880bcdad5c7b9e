/* AlltoAll and AlltoAllv in turn on registered buffers, on one communicator and on two. */
#include "tests/registration/registration.h"

#include "tests/support/brief.h"

TestSuite(soak, .timeout = TEST_SECONDS);

enum { ROUNDS = 100, CALLS = 2 };

/* One communicator's buffers, and its two calls on them. */
struct lane {
    struct context *context;
    struct buffer buffers[CALLS], halves[CALLS][2];
    void *handles[CALLS];
    struct trial *trials[CALLS];
};

static void lane_open(struct lane *lane, struct context *context, size_t bytes)
{
    lane->context = context;
    for (int call = 0; call < CALLS; call++) {
        struct buffer *halves = lane->halves[call];
        lane->buffers[call] = buffer_new(MEMORY_LIBRARY, 2 * (size_t)context->count * (bytes + KIB));
        lane->handles[call] = buffer_register(context, &lane->buffers[call]);
        halves[0] = buffer_half(&lane->buffers[call], 0);
        halves[1] = buffer_half(&lane->buffers[call], 1);
        struct test_case test = case_between(call ? ALL_TO_ALL_V : ALL_TO_ALL, bytes, &halves[0], &halves[1]);
        lane->trials[call] = trial_open(context, &test);
    }
}

static void lane_close(struct lane *lane)
{
    for (int call = 0; call < CALLS; call++) {
        trial_close(lane->trials[call]);
        CHECK_NCCL(ncclCommDeregister(lane->context->comm, lane->handles[call]));
        buffer_free(&lane->buffers[call]);
    }
}

static void lanes_enqueue(struct lane *lanes, int count, int call, bool grouped)
{
    if (grouped)
        CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < count; i++)
        trial_enqueue(lanes[i].trials[call]);
    if (grouped)
        CHECK_NCCL(ncclGroupEnd());
}

/* Making and checking data costs many times what moving it does, so large rounds run in unchecked bursts. */
static void size_soak(struct context *contexts[2], bool grouped, size_t bytes)
{
    int count = contexts[1] ? 2 : 1, rounds = rounds_of(ROUNDS), burst = bytes > MIB ? rounds / 2 : 2;
    long long before = counter_total("zero_copy");
    struct lane lanes[2];

    for (int i = 0; i < count; i++)
        lane_open(&lanes[i], contexts[i], bytes);
    for (int round = 0; round < rounds; round += burst) {
        for (int i = 0; round > 0 && i < count * CALLS; i++)
            trial_reload(lanes[i / CALLS].trials[i % CALLS]);
        for (int turn = 0; turn < burst; turn++)
            lanes_enqueue(lanes, count, turn % CALLS, grouped);
        for (int i = 0; i < count * CALLS; i++)
            trial_verify(lanes[i / CALLS].trials[i % CALLS]);
    }
    CHECK(bytes < MIB || counter_total("zero_copy") > before);
    for (int i = 0; i < count; i++)
        lane_close(&lanes[i]);
}

static void sizes_soak(struct context *first, struct context *second, bool grouped)
{
    static const size_t sizes[] = {512, 128 * KIB, 8 * MIB};

    for (int i = 0; i < 3; i++)
        size_soak((struct context *[]){first, second}, grouped, sizes[i]);
}

static void alone(struct context *context)
{
    sizes_soak(context, NULL, false);
}

Test(soak, one_communicator)
{
    ranks_run(4, alone);
}

static void with_split(struct context *context)
{
    struct context half = context_split(context, context->index % 2, context->index);

    sizes_soak(context, &half, false);
    context_close(&half);
}

Test(soak, a_communicator_and_its_even_odd_split)
{
    ranks_run(4, with_split);
}

static void two_in_one_group(struct context *context)
{
    struct context other = context_open(context->rank);

    sizes_soak(context, &other, true);
    context_close(&other);
}

Test(soak, two_communicators_and_streams_in_one_group)
{
    ranks_run(4, two_in_one_group);
}
