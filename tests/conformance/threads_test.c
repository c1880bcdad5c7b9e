/* Ranks as threads, one thread as several ranks, and calls from threads with any current device. */
#include "tests/conformance/conformance.h"

#include <pthread.h>

TestSuite(threads, .timeout = TEST_SECONDS);

enum { DRIVEN = 3 };

static void draws_check(struct context *context, uint64_t seed, int count)
{
    struct random random = random_open(seed);
    for (int i = 0; i < count; i++) {
        struct test_case test = case_draw_any(&random, context->count, i % 8 ? 64 * KIB : 2 * MIB);
        case_check(context, &test);
    }
}

static void thread_rank_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct context half = context_split(&context, rank->index / 2, 0);
    draws_check(&context, 0, 200);
    draws_check(&half, 1, 50);
    rank_barrier(rank);
    context_close(&half);
    context_close(&context);
}

Test(threads, can_be_ranks)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 4, .body = thread_rank_check, .seconds = JOB_SECONDS, .threads = true}));
}

/* Drives `count` ranks of one communicator through groups, and ends them. */
static void driven_check(struct rank *rank, ncclComm_t *comms, int count, int rounds)
{
    struct context contexts[DRIVEN];
    struct trial *trials[DRIVEN];
    struct random random = random_open(0);
    for (int i = 0; i < count; i++)
        contexts[i] = context_adopt(rank, comms[i]);
    for (int round = 0; round < rounds; round++) {
        struct test_case test = case_draw_any(&random, contexts[0].count, round % 8 ? 64 * KIB : 2 * MIB);
        for (int i = 0; i < count; i++)
            trials[i] = trial_open(&contexts[i], &test);
        int current = device_get();
        CHECK_NCCL(ncclGroupStart());
        for (int i = 0; i < count; i++)
            trial_enqueue(trials[(i + round) % count]);
        CHECK_NCCL(ncclGroupEnd());
        CHECK_EQ(device_get(), current);
        for (int i = 0; i < count; i++)
            trial_finish(trials[i]);
    }
    for (int i = 0; i < count; i++)
        context_close(&contexts[i]);
}

static void init_all_check(struct rank *rank, const int *devices, int count, int rounds)
{
    ncclComm_t comms[DRIVEN];
    int current = device_get();
    rank_note(rank, "in ncclCommInitAll");
    CHECK_NCCL(ncclCommInitAll(comms, count, devices));
    CHECK_EQ(device_get(), current);
    for (int i = 0; i < count; i++) {
        int index = -1, size = -1, device = -1;
        CHECK_NCCL(ncclCommUserRank(comms[i], &index));
        CHECK_NCCL(ncclCommCount(comms[i], &size));
        CHECK_NCCL(ncclCommCuDevice(comms[i], &device));
        CHECK_EQ(index, i);
        CHECK_EQ(size, count);
        if (on_gpu())
            CHECK_EQ(device, devices ? devices[i] : i);
    }
    driven_check(rank, comms, count, rounds);
}

/* Each process is two ranks, not next to each other. */
static void grouped_init_check(struct rank *rank)
{
    ncclComm_t comms[2], children[2];
    ncclUniqueId id = context_share_id(rank);
    rank_note(rank, "making two ranks in a group");
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        context_choose_device(rank->index + i * rank->count);
        CHECK_NCCL(ncclCommInitRank(&comms[i], 2 * rank->count, id, rank->index + i * rank->count));
    }
    CHECK_NCCL(ncclGroupEnd());
    rank_note(rank, "splitting two ranks in a group");
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommSplit(comms[i], 0, -i, &children[i], NULL));
    CHECK_NCCL(ncclGroupEnd());
    driven_check(rank, comms, 2, 60);
    driven_check(rank, children, 2, 10);
}

struct enqueue_request {
    struct trial *trial;
    int device; /* -1 for none */
};

static void *request_enqueue(void *argument)
{
    const struct enqueue_request *request = argument;
    if (request->device >= 0)
        CHECK_DEVICE(device_set(request->device));
    int current = device_get();
    trial_enqueue(request->trial);
    CHECK_EQ(device_get(), current);
    CHECK_EQ(device_take_last_error(), 0);
    return NULL;
}

/* Meanwhile this thread has a group open, which is its own affair. */
static void other_threads_check(struct context *context)
{
    for (int device = -1; device < device_count(); device++) {
        for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
            struct test_case test = {collective, ncclFloat32, PREMUL_DEVICE, .count = 5000, .peer = 1};
            struct enqueue_request request = {trial_open(context, &test), device};
            pthread_t thread;
            CHECK_NCCL(ncclGroupStart());
            CHECK(!pthread_create(&thread, NULL, request_enqueue, &request) && !pthread_join(thread, NULL));
            trial_finish(request.trial);
            CHECK_NCCL(ncclGroupEnd());
        }
    }
}

static void *companion_run(void *context)
{
    draws_check(context, 2, 100);
    return NULL;
}

static void several_threads_check(struct rank *rank)
{
    struct context context = context_open(rank), second = context_open(rank);
    pthread_t thread;
    other_threads_check(&context);
    CHECK(!pthread_create(&thread, NULL, companion_run, &second));
    draws_check(&context, 3, 100);
    CHECK(!pthread_join(thread, NULL));
    CHECK_DEVICE(device_clear());
    int current = device_get();
    CHECK_NCCL(ncclCommDestroy(second.comm));
    CHECK_EQ(device_get(), current);
    second.comm = NULL;
    context_close(&second);
    context_close(&context);
}

static void drivers_check(struct rank *rank)
{
    CHECK_DEVICE(device_open());
    if (rank->index == 0) {
        int devices[DRIVEN];
        for (int i = 0; i < DRIVEN; i++)
            devices[i] = (i + 1) % device_count();
        init_all_check(rank, devices, DRIVEN, 120);
        init_all_check(rank, NULL, on_gpu() && device_count() < 2 ? 1 : 2, 10);
    }
    grouped_init_check(rank);
    several_threads_check(rank);
}

Test(threads, can_drive_several_ranks_or_share_one)
{
    processes_run(2, drivers_check);
}
