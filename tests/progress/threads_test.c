/* Which progress thread serves a NIC, where it runs, and when it polls. */
#include "tests/progress/nodes.h"

#include <sched.h>
#include <sys/stat.h>

TestSuite(threads, .timeout = TEST_SECONDS, .init = sandbox_open);

static int cpu_after(int before)
{
    cpu_set_t own;
    CHECK(!sched_getaffinity(0, sizeof own, &own));
    for (int cpu = before + 1; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &own))
            return cpu;
    return before;
}

/* The thread that runs on that CPU alone. */
static pid_t thread_on(int cpu)
{
    struct progress_threads threads = progress_threads();
    cpu_set_t cpus;
    for (int i = 0; i < threads.count; i++)
        if (!sched_getaffinity(threads.ids[i], sizeof cpus, &cpus) && CPU_COUNT(&cpus) == 1 &&
            CPU_ISSET(cpu, &cpus))
            return threads.ids[i];
    return 0;
}

/* Ranks 0 and 1 take turns to wake a sleeping thread, which must be that of their own NIC. */
static void placed_body(struct rank *rank)
{
    enum { ROUNDS = 100 };
    const int *cpus = rank->argument;
    struct rma_rank *self = rma_rank_open(rank);
    writer_post(&self->writer, signal_of(rank->index ^ 2, 0));
    CHECK_EQ(writer_settle(&self->writer), 0);
    for (int turn = 0; turn < 2; turn++) {
        rank_barrier(rank);
        if (rank->index != turn)
            continue;
        CHECK_EQ(progress_threads().count, 2);
        CHECK_EVENTUALLY(thread_on(cpus[turn]) && thread_on(cpus[!turn]), SOON);
        pid_t own = thread_on(cpus[turn]), other = thread_on(cpus[!turn]);
        long long own_sleeps = thread_sleeps(own), other_sleeps = thread_sleeps(other);
        for (int round = 0; round < ROUNDS; round++) {
            CHECK_EVENTUALLY(process_state(own) == 'S', SOON);
            writer_post(&self->writer, signal_of(rank->index ^ 2, 0));
            CHECK_EQ(writer_settle(&self->writer), 0);
        }
        CHECK(thread_sleeps(own) - own_sleeps >= ROUNDS / 2);
        CHECK(thread_sleeps(other) - other_sleeps < ROUNDS / 4);
    }
    rma_rank_finish(self);
}

Test(threads, serve_one_nic_each_on_its_numa_node)
{
    int cpus[2] = {cpu_after(-1), cpu_after(cpu_after(-1))};
    if (cpus[0] == cpus[1])
        cr_skip_test("it takes two CPUs to tell where a thread runs");
    for (int nic = 0; nic < 2; nic++) {
        CHECK(!mkdir(sandbox_path(nic ? "emu1" : "emu0").text, 0700));
        FILE *list = fopen(sandbox_path(nic ? "emu1/local_cpulist" : "emu0/local_cpulist").text, "w");
        CHECK(list && fprintf(list, nic ? "%d,8000-9000\n" : "0-%d\n", cpus[nic]) > 0 && !fclose(list));
    }
    CHECK(!setenv("EMULATED_NIC_SYSFS", sandbox_dir(), 1) && !setenv("FERRY_POLL_TIME", "0", 1));
    emulated_run("400,400", 4, placed_body, cpus);
}

/*
 * Every rank puts to every other and gets from it, under a new key each round, so that all threads look keys
 * up and drop them at once. Every third rank's memory is bounced.
 */
static void mesh_body(struct rank *rank)
{
    enum { SIZE = 5000, ROUNDS = 8 };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index % 3 == 2 ? MEMORY_BOUNCED : MEMORY_HOST, 131072, 1);
    for (unsigned round = 0; round < ROUNDS; round++) {
        bytes_fill(area.bytes, SIZE, round + 100 * (unsigned)rank->index);
        area_add(self, &area, KEY_DATA + round);
        rank_barrier(rank);
        for (int peer = 0; peer < rank->count; peer++) {
            struct wqe put = signalling(put_of(peer, 0, (1ul + (size_t)rank->index) * SIZE, SIZE), 0);
            struct wqe get = get_of(peer, 0, (1ul + (size_t)(rank->count + peer)) * SIZE, SIZE);
            put.local_key = put.remote_key = get.local_key = get.remote_key = KEY_DATA + round;
            writer_post(&self->writer, put);
            writer_post(&self->writer, get);
        }
        CHECK_EQ(writer_settle(&self->writer), 0);
        word_await(&self->signals[0], (round + 1ul) * (size_t)rank->count);
        for (int i = 0; i < 2 * rank->count; i++)
            bytes_check(area.bytes + (1ul + (size_t)i) * SIZE, SIZE,
                        round + 100 * (unsigned)(i % rank->count));
        rank_barrier(rank);
        net_key_remove(self->member, KEY_DATA + round);
    }
    CHECK_EQ(progress_threads().count, *(const int *)rank->argument);
    CHECK(nic_put_bytes(rank->index % 3) >= ROUNDS * 3LL * SIZE);
    rma_rank_finish(self);
    area_free(&area);
}

Test(threads, carry_traffic_between_all_nics)
{
    CHECK(!setenv("FERRY_PROGRESS_THREADS", "8", 1));
    emulated_run("400,100@20,200@1", 6, mesh_body, &(int){3});
}

Test(threads, are_shared_past_their_limit)
{
    CHECK(!setenv("FERRY_PROGRESS_THREADS", "2", 1));
    emulated_run("400,400,400", 6, mesh_body, &(int){2});
}

/* The puts would take hours, and every thread has some in flight when the other node's daemon dies. */
static void broken_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    for (int i = 0; rank->index < 3 && i < 1000; i++)
        writer_post(&self->writer, signalling(put_of(3 + i % 3, 0, 0, i < 3 ? 8 : MIB), 0));
    if (rank->index >= 3)
        word_await(&self->signals[0], 3);
    rank_barrier(rank);
    if (rank->index == 3)
        daemon_lock_out(ferryctl_daemon_pid(), 1);
    if (rank->index < 3)
        CHECK(writer_settle(&self->writer) && rma_rank_error(self));
    rank_barrier(rank);
    rma_rank_close(self, true);
    area_free(&area);
}

Test(threads, all_close_their_paths_when_a_link_breaks)
{
    CHECK(!setenv("FERRY_PROGRESS_THREADS", "3", 1));
    emulated_run("0.001,0.001,0.001", 6, broken_body, NULL);
}

/* Polling. Rank 0 has a queue like a kernel's, which never rings. */

static void polled_signal(struct writer *writer)
{
    writer_write(writer, signal_of(1, 0));
    CHECK_EVENTUALLY(__atomic_load_n(&writer->page->completed, __ATOMIC_ACQUIRE) == writer->tickets, SOON);
}

static void polled_body(struct rank *rank)
{
    void (*const *check)(struct writer *writer, pid_t thread) = rank->argument;
    struct rma_rank *self = rma_rank_open(rank);
    struct writer writer;
    if (rank->index == 0) {
        writer_open(&writer, self->member, true);
        polled_signal(&writer);
        (*check)(&writer, progress_threads().ids[0]);
        polled_signal(&writer);
    }
    rma_rank_finish(self);
}

static void polled_run(void (*check)(struct writer *writer, pid_t thread))
{
    emulated_run("400", 2, polled_body, &check);
}

/* On a busy machine it may sleep, but only after it has had to wait for a CPU. */
static void awake_check(struct writer *writer, pid_t thread)
{
    for (double deadline = clock_now() + SOON;;) {
        double runnable = thread_seconds(thread).runnable;
        polled_signal(writer);
        long long sleeps = thread_sleeps(thread);
        clock_sleep(0.2);
        if (thread_sleeps(thread) == sleeps || thread_seconds(thread).runnable - runnable > 0.015)
            break;
        CHECKF(clock_now() < deadline, "it slept within 200 ms of its last work");
    }

    /* Queries do not count as work. */
    clock_sleep(1);
    json_decref(ferryctl_json("queues"));
    long long sleeps = thread_sleeps(thread);
    clock_sleep(0.5);
    CHECKF(thread_sleeps(thread) > sleeps + 2, "it still polls without a pause");
}

Test(threads, poll_through_compute_and_then_back_off)
{
    polled_run(awake_check);
}

static void crowded_check(struct writer *writer, pid_t thread)
{
    cpu_set_t one = {0};
    CPU_SET(cpu_after(-1), &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one) && !sched_setaffinity(thread, sizeof one, &one));
    polled_signal(writer);
    double running = thread_seconds(thread).running, own = thread_seconds(getpid()).running;
    while (thread_seconds(getpid()).running - own < 0.4)
        ;
    CHECK(thread_seconds(thread).running - running < 0.4 / 3);
}

Test(threads, give_way_to_a_rank_that_wants_their_cpu)
{
    CHECK(!setenv("FERRY_POLL_TIME", "100", 1));
    polled_run(crowded_check);
}
