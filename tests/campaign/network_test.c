/* Network faults that a job must survive, with no error and exact results. See docs/internals/testing.md. */
#include "tests/campaign/seeds.h"
#include "tests/campaign/wiring.h"
#include "tests/fabric_shim/use.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/machine.h"
#include "tests/support/random.h"
#include "tests/support/reset.h"
#include "tests/support/trial.h"

#include <criterion/criterion.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* Each run has a deadline of its own. */
TestSuite(network, .timeout = 24 * 3600);

enum { RUN_SECONDS = 180, WINDOW_BYTES = 1 << 18 };

/* Guests are many times slower. */
#define STEP_SECONDS (machine_count() > 1 ? 120 : 30)
#define SAMPLE_ROUNDS (machine_count() > 1 ? 3ul : 10ul)

enum network_fault { RESET, INTERFACE, OUTAGE, ONE_NIC, ALL_NICS, RDMA_OUTAGE, NETWORK_FAULTS };

static const struct {
    const char *name, *warning;
} kinds[NETWORK_FAULTS] = {
    [RESET] = {"connections reset", "The job goes on over a new connection"},
    [INTERFACE] = {"interface down", "The job goes on over a new connection to 198.51.100."},
    [OUTAGE] = {"all interfaces down", "The job goes on over a new connection"},
    [ONE_NIC] = {"NIC down", "The job goes on over the backup NIC"},
    [ALL_NICS] = {"all NICs down", "The job goes on over TCP"},
    [RDMA_OUTAGE] = {"all NICs down, no TCP", "The job may use no other way"},
};

struct network_run {
    struct script script; /* for its ranks, nodes and victim */
    enum network_fault fault;
    struct wiring wiring;
};

/* In seconds, beyond any time in which no path worked. */
struct pauses {
    bool clean;
    double at_fault, at_return, until_return;
};

struct progress {
    _Atomic uint64_t rounds, longest_us;
    _Atomic bool stop, warned;
};

static bool uses_rdma(enum network_fault fault)
{
    return fault >= ONE_NIC;
}

/* The ranks. */

static struct path down_prefix(int node)
{
    char name[16];
    snprintf(name, sizeof name, "down%d.", node);
    return sandbox_path(name);
}

/* The receiver overwrites the window as soon as it has the signal, which shows a put that lands twice. */
static void window_check(struct context *context, char *memory, ncclWindow_t window, uint64_t round)
{
    static char sent[WINDOW_BYTES], seen[WINDOW_BYTES];
    int next = (context->index + 1) % context->count;
    int previous = (context->index + context->count - 1) % context->count;
    size_t size = random_size(&(struct random){round}, 1, WINDOW_BYTES);
    random_fill(&(struct random){round}, sent, size);
    context_upload(context, memory + WINDOW_BYTES, sent, size);
    CHECK_NCCL(ncclPutSignal(memory + WINDOW_BYTES, size, ncclInt8, next, window, 0, 0, 0, 0, context->comm,
                             context->stream));
    CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = previous}, context->comm,
                              context->stream));
    context_download(context, seen, memory, WINDOW_BYTES);
    memset(sent + size, 0, WINDOW_BYTES - size);
    CHECKF(memcmp(seen, sent, WINDOW_BYTES) == 0, "the window is wrong in round %" PRIu64, round);
    context_upload(context, memory, memset(sent, 0, size), WINDOW_BYTES);
}

static bool all_agree_to_stop(struct context *context, int *word, bool stop)
{
    int value = stop;
    context_upload(context, word, &value, sizeof value);
    CHECK_NCCL(ncclAllReduce(word, word, 1, ncclInt32, ncclMax, context->comm, context->stream));
    context_download(context, &value, word, sizeof value);
    return value;
}

static void rank_run(struct rank *rank)
{
    static const enum collective calls[] = {ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER,
                                            BROADCAST,  EXCHANGE,   SHIFT};
    const struct network_run *run = rank->argument;
    struct progress *progress = job_shared(rank->job);
    struct random random = {run->script.seed};
    ncclWindow_t window;
    char *memory;

    wiring_enter(&run->wiring, job_node(rank->job, rank->index));
    CHECK(!setenv("FABRIC_SHIM_DOWN", down_prefix(job_node(rank->job, rank->index)).text, 1));
    struct context context = context_open(rank);
    int *word = context_take(&context, sizeof *word);
    CHECK_NCCL(ncclMemAlloc((void **)&memory, 2ul * WINDOW_BYTES));
    context_upload(&context, memory, (char[WINDOW_BYTES]){0}, WINDOW_BYTES);
    CHECK_NCCL(ncclCommWindowRegister(context.comm, memory, 2ul * WINDOW_BYTES, &window, 0));
    stderr_capture();
    for (uint64_t round = 0, stop = false; !stop; round++) {
        double start = clock_now();
        case_check(&context, &(struct test_case){calls[random_below(&random, sizeof calls / sizeof *calls)],
                                                 ncclInt32, .count = random_size(&random, 1, 50000),
                                                 .root = 1, .replays = (unsigned)random_below(&random, 2)});
        window_check(&context, memory, window, round);
        stop = all_agree_to_stop(&context, word, progress->stop);
        if (rank->index == 0) {
            progress->longest_us = MAX(progress->longest_us, (uint64_t)((clock_now() - start) * 1e6));
            progress->rounds++;
        }
        if (!progress->warned && stderr_count(kinds[run->fault].warning))
            progress->warned = true;
        /* A job is busy when the fault comes, and then leaves the CPUs to the other runs. */
        if (round > 3 * SAMPLE_ROUNDS)
            clock_sleep(0.02);
    }
    CHECK(stderr_count("WARN") < run->script.nodes);
    CHECK(run->fault != RDMA_OUTAGE || !stderr_count("TCP"));
    CHECK_NCCL(ncclCommWindowDeregister(context.comm, window));
    context_close(&context);
    CHECK_NCCL(ncclMemFree(memory));
}

/* The faults. */

static void nics_switch(const struct network_run *run, bool up)
{
    static const char *const shim_nics[] = {"efa0", "efa2"}, *const guest_nics[] = {"eth1", "eth2"};
    for (int i = 0; i < (run->fault == ONE_NIC ? 1 : 2); i++) {
        char path[sizeof(struct path) + 8];
        snprintf(path, sizeof path, "%s%s", down_prefix(run->script.node_of[run->script.victim]).text,
                 shim_nics[i]);
        if (machine_count() > 1)
            wiring_switch(&run->wiring, guest_nics[i], up);
        else
            CHECK(!(up ? unlink(path) : close(open(path, O_CREAT | O_CLOEXEC, 0600))));
    }
}

static void fault_switch(const struct network_run *run, pid_t daemon, bool up)
{
    if (uses_rdma(run->fault))
        nics_switch(run, up);
    else if (run->fault == RESET)
        CHECK(up || connections_reset(daemon, UINT64_MAX) > 0);
    else
        wiring_switch(&run->wiring, run->wiring.port, up);
    if (run->fault == OUTAGE)
        wiring_switch(&run->wiring, run->wiring.spare_port, up);
}

/* Returns the longest round since the last call. A job that has stopped reports why. */
static double rounds_await(struct job *job)
{
    struct progress *progress = job_shared(job);
    uint64_t until = progress->rounds + SAMPLE_ROUNDS;
    for (double start = clock_now(); progress->rounds < until; clock_sleep(0.005)) {
        if ((progress->stop = clock_now() - start > STEP_SECONDS))
            job_wait(job);
        CHECKF(!progress->stop, "the job has paused for over %d s", STEP_SECONDS);
    }
    return (double)__atomic_exchange_n((uint64_t *)&progress->longest_us, 0, __ATOMIC_RELAXED) / 1e6;
}

static long long rows_sum(const char *command, const char *member)
{
    json_t *rows = ferryctl_json(command);
    long long sum = 0;
    for (size_t at = 0; at < json_array_size(rows); at++)
        sum += json_member_integer(json_array_get(rows, at), member);
    json_decref(rows);
    return sum;
}

static void reports_check(void)
{
    struct command metrics = ferryctl("metrics");
    CHECK(rows_sum("nics", "degraded_paths") && rows_sum("nics", "failovers"));
    CHECK(rows_sum("comms", "degraded_paths") && rows_sum("comms", "failovers"));
    CHECK_CONTAINS(metrics.out, "\nferry_comm_failovers_total{");
    CHECK_CONTAINS(metrics.out, "\nferry_nic_degraded_paths{");
    command_free(&metrics);
}

static void fault_conduct(const struct network_run *run, struct job *job, struct pauses *pauses)
{
    bool is_outage = run->fault == OUTAGE || run->fault == RDMA_OUTAGE;
    double outage = is_outage ? 2.5 + (double)(run->script.seed % 10) / 10 : 0;
    node_enter(run->script.node_of[run->script.victim]);
    rounds_await(job);
    pid_t daemon = ferryctl_daemon_pid();
    rounds_await(job);
    fault_switch(run, daemon, false);
    clock_sleep(outage);
    if (is_outage)
        fault_switch(run, daemon, true);
    pauses->at_fault = rounds_await(job) - outage;
    if (!is_outage && run->fault != RESET) {
        reports_check();
        fault_switch(run, daemon, true);
    }
    double start = clock_now();
    for (; rows_sum("comms", "degraded_paths"); clock_sleep(0.2))
        CHECKF(clock_now() - start < STEP_SECONDS, "the traffic has not returned");
    pauses->until_return = clock_now() - start;
    pauses->at_return = rounds_await(job);
    /* TCP may get over an outage by itself, a little before the search for another route ends. */
    for (const struct progress *progress = job_shared(job); !progress->warned; clock_sleep(0.05))
        CHECKF(clock_now() - start < STEP_SECONDS, "no rank was told \"%s\"", kinds[run->fault].warning);
}

static void network_conduct(uint64_t seed, enum network_fault fault, struct pauses *pauses)
{
    bool in_guests = machine_count() > 1;
    struct network_run run = {
        .script = script_draw(seed, in_guests ? 2 : 2 + (int)(seed / NETWORK_FAULTS % 2)), .fault = fault};
    run.script.far_node = -1;
    sandbox_open();
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "60", 1) && !setenv("FERRY_POLL_TIME", "0", 1) &&
          !setenv("FERRY_TCP_STRIPES", run.script.striped ? "2" : "0", 1) &&
          !setenv("FERRY_REQUIRE", fault == RDMA_OUTAGE ? "rdma" : "", 1));
    if (uses_rdma(fault) && !in_guests) {
        shim_use("efa-direct");
        CHECK(!setenv("NCCL_SOCKET_IFNAME", "lo", 1));
        CHECK(!setenv("FERRY_NICS_PER_RANK", seed / NETWORK_FAULTS / 2 % 2 ? "1" : "2", 1));
    }
    bool is_wired = !uses_rdma(fault) || in_guests; /* the shim works over loopback */
    if (is_wired)
        run.wiring = wiring_open(&run.script);
    if (!uses_rdma(fault))
        wiring_add_spare(&run.wiring);
    struct job *job = job_start(&(struct job_options){.ranks = run.script.ranks,
                                                      .node_of = run.script.node_of,
                                                      .body = rank_run,
                                                      .argument = &run,
                                                      .seconds = RUN_SECONDS});
    struct progress *progress = job_shared(job);
    if (job_is_here(job, run.script.victim)) {
        fault_conduct(&run, job, pauses);
        progress->stop = true;
    }
    job_wait(job);
    job_free(job);
    if (is_wired)
        wiring_close(&run.wiring);
    sandbox_close();
    pauses->clean = true;
}

/* The seeds. */

static void seed_conduct(uint64_t seed, void *pauses)
{
    network_conduct(seed, seed % NETWORK_FAULTS, pauses);
}

static int seconds_compare(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

/* Returns the number of clean runs. */
static size_t pauses_print(struct seeds seeds, const struct pauses *all, enum network_fault fault)
{
    double *samples = calloc(seeds.count, sizeof *samples);
    size_t count = 0;
    fprintf(stderr, "%-24s", kinds[fault].name);
    for (int column = 0; column < 3; column++) {
        count = 0;
        for (size_t at = 0; at < seeds.count; at++)
            if (seed_at(seeds, at) % NETWORK_FAULTS == fault && all[at].clean)
                samples[count++] =
                    (double[]){all[at].at_fault, all[at].until_return, all[at].at_return}[column];
        qsort(samples, count, sizeof *samples, seconds_compare);
        fprintf(stderr, "%10.2f%6.2f", samples[count / 2], samples[count ? count - 1 : 0]);
    }
    fprintf(stderr, "%7zu\n", count);
    free(samples);
    return count;
}

Test(network, faults_only_pause_a_job)
{
    if (!wiring_is_possible())
        cr_skip_test("making network namespaces takes root and iproute2");
    struct seeds seeds = seeds_read("1-6");
    size_t bytes = seeds.count * sizeof(struct pauses), clean = 0;
    struct pauses *all = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(all != MAP_FAILED);
    for (size_t at = 0; at < seeds.count; at++)
        seed_start(seed_at(seeds, at), kinds[seed_at(seeds, at) % NETWORK_FAULTS].name, seed_conduct,
                   &all[at]);
    seeds_await();
    fprintf(stderr, "%-24s%16s%16s%16s%7s\n", "Seconds: median, most", "pause", "until return", "pause then",
            "runs");
    for (enum network_fault fault = 0; fault < NETWORK_FAULTS; fault++)
        clean += pauses_print(seeds, all, fault);
    munmap(all, bytes);
    CHECKF(clean == seeds.count, "%zu runs failed", seeds.count - clean);
}

Test(network, and_over_rdma_between_guests)
{
    if (machine_count() < 2 || !nodes_use_rdma())
        cr_skip_test("it needs the NICs of two guests: see tests/vm/verbs");
    struct seeds seeds = seeds_read("3");
    for (size_t at = 0; at < seeds.count; at++) {
        uint64_t seed = seed_at(seeds, at);
        struct pauses pauses = {0};
        enum network_fault fault = ONE_NIC + seed % (NETWORK_FAULTS - ONE_NIC);
        network_conduct(seed, fault, &pauses);
        if (pauses.at_return > 0)
            fprintf(stderr,
                    "Seed %" PRIu64 ", %s: a pause of %.2f s, return after %.2f s, a pause of %.2f s\n", seed,
                    kinds[fault].name, pauses.at_fault, pauses.until_return, pauses.at_return);
    }
}
