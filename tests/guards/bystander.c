/* Runs the healthy job a round at a time, and watches the daemons from outside. */
#include "tests/guards/bystander.h"

#include "tests/support/context.h"
#include "tests/support/trial.h"

enum { NODES = 2, RANKS = 3, WINDOW_BYTES = 4096 };
enum { EVENT_ASKED, EVENT_DONE, EVENT_STOP };
enum { MOST_GROWTH = 48 << 20, MOST_DESCRIPTORS = 2 * LIMIT_PROCESS_CONNECTIONS + 128 };

static struct job *bystander;
static pid_t daemons[NODES];
static struct process_usage usages[NODES];

void guards_open(void)
{
    sandbox_open();
    CHECK(!setenv("FERRY_BACKEND", "host", 1) && !setenv("NCCL_SOCKET_IFNAME", "lo", 1) &&
          !setenv("NCCL_IB_DISABLE", "1", 1) && !setenv("FERRY_PEER_TIMEOUT", "60", 1) &&
          !setenv("FERRY_TCP_STRIPES", "0", 1) && !setenv("FERRY_PROGRESS_THREADS", "1", 1));
}

static void round_run(struct context *all)
{
    struct context own = context_split(all, job_node(all->rank->job, all->index), 0);
    void *buffer;
    ncclWindow_t window;
    CHECK_NCCL(ncclMemAlloc(&buffer, WINDOW_BYTES));
    CHECK_NCCL(ncclCommWindowRegister(all->comm, buffer, WINDOW_BYTES, &window, NCCL_WIN_DEFAULT));
    case_check(&own, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 5000});
    case_check(all, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 50000});
    case_check(all, &(struct test_case){ALL_TO_ALL, ncclUint8, .count = 1000});
    CHECK_NCCL(ncclCommWindowDeregister(all->comm, window));
    CHECK_NCCL(ncclMemFree(buffer));
    context_close(&own);
}

static void bystander_run(struct rank *rank)
{
    struct context all = context_open(rank);
    for (unsigned round = 1;; round++) {
        job_await(rank->job, EVENT_ASKED, round);
        if (job_posted(rank->job, EVENT_STOP))
            break;
        round_run(&all);
        job_post(rank->job, EVENT_DONE);
    }
    context_close(&all);
}

static void round_await(void)
{
    job_post(bystander, EVENT_ASKED);
    CHECK_EVENTUALLY(job_posted(bystander, EVENT_DONE) == RANKS * job_posted(bystander, EVENT_ASKED),
                     2 * SOON);
}

pid_t bystander_daemon(int node)
{
    return daemons[node];
}

/* Sanitizers keep freed memory aside. */
void growth_check(pid_t daemon, struct process_usage before, size_t most)
{
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
    most += 1 << 30;
#endif
    size_t now = process_usage(daemon).resident_bytes;
    CHECKF(now <= before.resident_bytes + most, "the daemon grew from %zu to %zu KiB",
           before.resident_bytes >> 10, now >> 10);
}

void bystander_check(void)
{
    round_await();
    pid_t answered = ferryctl_daemon_pid();
    CHECK(answered == daemons[0] || answered == daemons[1]);
    for (int node = 0; node < NODES; node++) {
        CHECK(process_usage(daemons[node]).descriptors <= usages[node].descriptors + MOST_DESCRIPTORS);
        growth_check(daemons[node], usages[node], MOST_GROWTH);
    }
}

static int memfds_mapped(pid_t daemon)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/maps", daemon);
    return file_count(path, "/memfd:");
}

void bystander_beside(const struct job_options *faulty)
{
    int memfds[NODES];
    bystander = job_start(&(struct job_options){
        .ranks = RANKS, .body = bystander_run, .node_of = (const int[]){0, 0, 1}, .seconds = TEST_SECONDS});
    round_await();
    for (int node = NODES; node-- > 0;) {
        node_enter(node);
        daemons[node] = ferryctl_daemon_pid();
        usages[node] = process_usage(daemons[node]);
        memfds[node] = memfds_mapped(daemons[node]);
    }
    job_finish(job_start(faulty));
    bystander_check();
    for (int node = 0; node < NODES; node++) {
        node_enter(node);
        CHECK_EVENTUALLY(status_number("ranks") == (node ? 1 : 2), SOON);
        CHECK_EVENTUALLY(process_usage(daemons[node]).descriptors <= usages[node].descriptors, SOON);
        CHECK_EVENTUALLY(process_usage(daemons[node]).threads <= usages[node].threads, SOON);
        CHECK_EVENTUALLY(memfds_mapped(daemons[node]) <= memfds[node], SOON);
    }
    job_post(bystander, EVENT_STOP);
    job_post(bystander, EVENT_ASKED);
    job_finish(bystander);
}
