/* Ids, joining, exchanges, departures and forks. */
#include "tests/daemon/fixture.h"

#include "libclient/rpc/service.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

TestSuite(members, .timeout = TEST_SECONDS, .init = sandbox_open);

/* Rank r shares r * 2000 bytes, but the last the most that it may, and r descriptors up to the limit. */
static void full_exchange(struct rank *rank, struct member *member)
{
    static _Thread_local unsigned char data[LIMIT_ALLGATHER_ITEM_BYTES];
    int fds[LIMIT_FRAME_FDS];
    struct allgather_item own = {data,
                                 rank->index == rank->count - 1 ? sizeof(data) : (size_t)rank->index * 2000,
                                 fds, (size_t)rank->index};
    memset(data, rank->index, sizeof(data));
    for (size_t i = 0; i < own.fd_count; i++)
        fds[i] = memfd_marked(8, 100 * (uint64_t)rank->index + i);
    struct allgather *all = NULL;
    CHECK_OK(member_allgather(member, &own, &all));
    for (size_t i = 0; i < own.fd_count; i++)
        CHECK(!close(fds[i]));
    for (int peer = 0; peer < rank->count; peer++) {
        const struct allgather_item *share = allgather_item(all, peer);
        memset(data, peer, sizeof(data));
        CHECK_EQ(share->size, peer == rank->count - 1 ? sizeof(data) : (size_t)peer * 2000);
        CHECK(!memcmp(share->data, data, share->size));
        CHECK_EQ(share->fd_count, peer);
        for (size_t i = 0; i < share->fd_count; i++)
            CHECK_EQ(memfd_mark(share->fds[i]), 100 * (uint64_t)peer + i);
    }
    allgather_free(all);
}

static void meet(struct rank *rank)
{
    struct member *member = join_all(rank);
    char id[17];
    memcpy(id, member_comm_id(member), sizeof(id));
    rank_broadcast(rank, 0, id, sizeof(id));
    CHECK(strlen(id) == 16 && !strcmp(id, member_comm_id(member)));
    for (int peer = 0; peer < rank->count; peer++) {
        const struct member_peer *other = member_peer(member, peer);
        CHECK_EQ(other->pid, job_pid(rank->job, peer));
        CHECK_EQ(other->process == member_peer(member, rank->index)->process, other->pid == getpid());
        CHECK(*other->host);
    }
    for (int round = 0; round < 20; round++) {
        exchange_check(member, rank->index, rank->count, round);
        full_exchange(rank, member);
    }
    member_free(member, false);
}

Test(members, processes_meet_and_exchange)
{
    job_run(1, meet, NULL);
    job_run(LIMIT_FRAME_FDS + 1, meet, NULL);
}

Test(members, threads_meet_and_exchange)
{
    job_finish(job_start(&(struct job_options){.ranks = 5, .body = meet, .threads = true}));
}

static void meet_at_limit(struct rank *rank)
{
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 1);
    if (rank->index == 0) {
        CHECK_EQ(status_number("clients"), 1);
        CHECK_EQ(departure_await(member, rank->count - 1), FAILURE_NONE);
    }
    member_free(member, false);
}

Test(members, the_most_ranks_share_one_connection)
{
    job_finish(
        job_start(&(struct job_options){.ranks = LIMIT_LOCAL_RANKS, .body = meet_at_limit, .threads = true}));
}

static void cycle(struct rank *rank)
{
    struct member *kept = join_all(rank);
    pid_t daemon = ferryctl_daemon_pid();
    rank_barrier(rank);
    struct process_usage own = process_usage(getpid()), theirs = process_usage(daemon);
    for (int round = 0; round < 200; round++) {
        struct member *member = join_all(rank);
        full_exchange(rank, member);
        member_free(member, round % 2);
    }
    CHECK_EVENTUALLY(process_usage(getpid()).descriptors <= own.descriptors, SOON);
    CHECK_EVENTUALLY(process_usage(daemon).descriptors <= theirs.descriptors, SOON);
    CHECK_EQ(process_usage(getpid()).threads, own.threads);
    CHECK_EVENTUALLY(status_number("comms") == 1, SOON);
    rank_barrier(rank);
    member_free(kept, false);
}

Test(members, communicators_leave_nothing_behind)
{
    job_run(3, cycle, NULL);
}

static void split(struct rank *rank)
{
    struct member *parent = join_all(rank), *child = NULL;
    ncclUniqueId id, other;
    member_child_id(parent, 1, rank->index % 2, rank->index % 2, &id);
    member_child_id(parent, 2, rank->index % 2, rank->index % 2, &other);
    CHECK(memcmp(&id, &other, sizeof(id)) != 0);
    CHECK_OK(join_try(&id, rank->index / 2, 2, &child));
    CHECK_EQ(member_peer(child, 1)->pid, job_pid(rank->job, 2 + rank->index % 2));
    CHECK(strcmp(member_comm_id(child), member_comm_id(parent)) != 0);
    member_free(parent, false);
    exchange_check(child, rank->index / 2, 2, 1);
    member_free(child, false);
}

Test(members, child_ids_separate_colours_and_serials)
{
    job_run(4, split, NULL);
}

static void bad_ids(struct rank *rank)
{
    ncclUniqueId id = {0};
    struct member *member = NULL;
    CHECK_FAILS(join_try(&id, 0, 2, NULL), ncclInvalidArgument, "another library's");
    CHECK_EQ(status_number("pid"), -1);

    id = id_share(rank);
    CHECK_FAILS(join_try(&id, 2, 2, NULL), ncclInvalidArgument, "rank is 2");
    CHECK_FAILS(join_try(&id, 0, 1 << 30, NULL), ncclInvalidUsage, "at most 131072 ranks");
    id.internal[7]++;
    CHECK_FAILS(join_try(&id, 0, 1, NULL), ncclInvalidArgument, "has version 2");
    id.internal[7]--;

    CHECK_OK(join_try(&id, 0, 1, &member));
    CHECK_FAILS(join_try(&id, 0, 1, NULL), ncclInvalidUsage, "already formed");
    CHECK_FAILS(join_try(&id, 1, 2, NULL), ncclInvalidUsage, "already formed");
    exchange_check(member, 0, 1, 1);
    member_free(member, false);
    CHECK_FAILS(join_try(&id, 0, 1, NULL), ncclInvalidUsage, "already formed");
}

Test(members, bad_and_spent_ids_are_refused)
{
    job_run(1, bad_ids, NULL);
}

static void disagree(struct rank *rank)
{
    ncclUniqueId twice = id_share(rank), sizes = id_share(rank);
    if (rank->index < 2) {
        CHECK_FAILS(join_try(&twice, 0, 3, NULL), ncclInvalidUsage, "rank 0 was taken twice");
        CHECK_FAILS(join_try(&sizes, rank->index, 3 + rank->index, NULL), ncclInvalidUsage,
                    "disagree on nranks");
    }
    rank_barrier(rank);
    if (rank->index == 2) {
        CHECK_FAILS(join_try(&twice, 2, 3, NULL), ncclInvalidUsage, "rank 0 was taken twice");
        CHECK_FAILS(join_try(&sizes, 2, 3, NULL), ncclInvalidUsage, "disagree on nranks");
    }
}

Test(members, a_bad_join_fails_every_rank_however_late)
{
    job_run(3, disagree, NULL);
}

static void die_while_forming(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    if (rank->index == 2) {
        CHECK_EVENTUALLY(status_number("ranks") == 2, SOON);
        job_kill(rank->job, 1);
    } else {
        CHECK_FAILS(join_try(&id, rank->index, 3, NULL), ncclRemoteError, "died before all ranks had joined");
    }
}

Test(members, a_death_while_forming_fails_those_who_wait)
{
    job_run(3, die_while_forming, NULL);
}

static void *cancel_later(void *member)
{
    clock_sleep(0.05);
    member_cancel(member);
    return NULL;
}

static void cancel(struct rank *rank)
{
    struct member *joined = join_all(rank), *joining = member_make();
    ncclUniqueId id = id_share(rank);
    struct allgather *all = NULL;
    pthread_t threads[2];
    if (rank->index == 0) {
        CHECK(!pthread_create(&threads[0], NULL, cancel_later, joining));
        CHECK_FAILS(member_join(joining, &id, 0, 2, NULL), ncclInvalidUsage, "aborted");
        CHECK(!pthread_create(&threads[1], NULL, cancel_later, joined));
        for (int call = 0; call < 2; call++)
            CHECK_EQ(member_allgather(joined, &(struct allgather_item){0}, &all), ncclInvalidUsage);
        CHECK(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
    } else {
        CHECK_EQ(departure_await(joined, 0), FAILURE_ABORTED);
        CHECK_FAILS(member_join(joining, &id, 1, 2, NULL), ncclRemoteError,
                    "aborted before all ranks had joined");
    }
    member_free(joining, true);
    member_free(joined, true);
}

Test(members, cancelling_ends_a_join_and_an_exchange)
{
    job_run(2, cancel, NULL);
}

/* A child made without the fork handlers holds the rank's socket for longer than the test waits. */
static void die_with_child(struct rank *rank)
{
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
        for (int naps = 0; naps < 2 * SOON * 100 && !job_posted(rank->job, 0); naps++)
            usleep(10000);
        _exit(0);
    }
    job_kill(rank->job, rank->index);
}

static void depart(struct rank *rank)
{
    struct member *member = join_all(rank);
    struct allgather *all = NULL;
    char text[32];
    if (rank->index == 0) {
        CHECK_EQ(departure_await(member, 1), FAILURE_NONE);
        CHECK_EQ(departure_await(member, 2), FAILURE_ABORTED);
        CHECK_EQ(departure_await(member, 3), FAILURE_DIED);
        job_post(rank->job, 0);
        snprintf(text, sizeof(text), "pid %d) died", job_pid(rank->job, 3));
        CHECK_FAILS(member_allgather(member, &(struct allgather_item){0}, &all), ncclRemoteError, text);
        CHECK_CONTAINS(ncclGetLastError(NULL), "rank 3");
    } else if (rank->index == 3) {
        die_with_child(rank);
    }
    struct status_page *page = member_take_status(member);
    member_free(member, rank->index == 2);
    CHECK_EQ(page->error, 0);
    CHECK(!munmap(page, STATUS_PAGE_BYTES));
}

Test(members, survivors_learn_who_left_aborted_and_died)
{
    job_run(4, depart, NULL);
}

static void short_of_descriptors(struct rank *rank)
{
    struct member *member = join_all(rank);
    struct allgather *all = NULL;
    int fd = memfd_marked(8, 0), fds[] = {fd, fd, fd, fd, fd, fd, fd, fd};
    if (rank->index == 0)
        descriptors_limit((unsigned)fd + 2, false);
    ncclResult_t result = member_allgather(member, &(struct allgather_item){.fds = fds, .fd_count = 8}, &all);
    if (rank->index == 0)
        CHECK_FAILS(result, ncclSystemError, "RLIMIT_NOFILE is");
    else
        CHECK_OK(result);
    allgather_free(all);
    descriptors_limit(1024, false);
    full_exchange(rank, member);
    member_free(member, false);
}

Test(members, a_rank_out_of_descriptors_names_the_limit_and_can_go_on)
{
    job_run(3, short_of_descriptors, NULL);
}

static void fork_child(struct rank *rank)
{
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    clock_sleep(0.05); /* AddressSanitizer's allocator must be idle at a fork */
    pid_t child = fork();
    if (child == 0) {
        struct allgather *all = NULL;
        CHECK_FAILS(member_allgather(member, &(struct allgather_item){0}, &all), ncclInvalidUsage, "forked");
        member_free(member, true);
        exchange_check(join_alone(NULL), 0, 1, 1);
        _exit(0);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK_EQ(member_status(member)->departed, 0);
    exchange_check(member, rank->index, rank->count, 2);
    member_free(member, false);
}

Test(members, a_forked_child_starts_afresh_and_leaves_its_parent_alone)
{
    job_run(2, fork_child, NULL);
}

static atomic_int runs;

static int run_thrice(void)
{
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGINT) && gettid() != getpid());
    return ++runs % 3 ? 5 : -1;
}

static void wake(struct rank *rank)
{
    (void)rank;
    static struct service_task task = {.run = run_thrice};
    for (int wakes = 1; wakes <= 2; wakes++) {
        CHECK_OK(service_wake(&task));
        CHECK_EVENTUALLY(runs >= 3 * wakes, SOON);
        clock_sleep(0.03);
        CHECK_EQ(runs, 3 * wakes);
    }
    CHECK_EQ(status_number("pid"), -1);
}

Test(members, tasks_run_on_the_service_thread_without_a_daemon)
{
    job_run(1, wake, NULL);
}
