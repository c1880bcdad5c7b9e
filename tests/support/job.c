/* Forks ranks, lets them meet in shared memory, and turns their failures into the test's. */
#include "tests/support/job.h"

#include "tests/support/clock.h"
#include "tests/support/device.h"
#include "tests/support/machine.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"
#include "tests/support/wind_down.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GUEST_SLOWNESS = 4 };

struct member {
    struct rank rank;
    _Atomic pid_t pid;
    atomic_bool returned;
    atomic_bool death_expected;
    atomic_bool running; /* a child that the test has yet to reap */
    unsigned barriers;
    char note[256];
};

/* Shared between the test and its ranks, on all machines. A member's pointers and pid are its machine's. */
struct job_state {
    atomic_uint started; /* machines */
    atomic_uint arrivals;
    atomic_uint events[JOB_EVENTS];
    atomic_flag failing; /* taken by the one who writes `failure` */
    atomic_bool failed;  /* set once it is written */
    char failure[4096];
    char broadcast[4096];
    struct member members[JOB_MAX_RANKS];
    _Alignas(64) char shared[JOB_SHARED_BYTES];
};

struct job {
    struct job_options options;
    pid_t test;
    double deadline;
    struct job_state *state;
    int layout[JOB_MAX_RANKS]; /* from TEST_NODES */
};

static struct member *first_of_process;
static _Thread_local struct member *member_of_thread;

int job_node(const struct job *job, int rank)
{
    const struct job_options *options = &job->options;
    return options->node_of ? options->node_of[rank] : rank * options->nodes / options->ranks;
}

bool job_spans_nodes(const struct job *job)
{
    for (int rank = 1; rank < job->options.ranks; rank++)
        if (job_node(job, rank) != job_node(job, 0))
            return true;
    return false;
}

bool job_is_here(const struct job *job, int rank)
{
    return job_node(job, rank) % machine_count() == machine_index();
}

void node_enter(int node)
{
    char name[32];
    snprintf(name, sizeof(name), "node%d", node);
    CHECK(!setenv("NCCL_HOSTID", name, 1) && !setenv("NCCL_SOCKET_IFNAME", "lo", 0) &&
          !setenv("NCCL_IB_DISABLE", "1", 0) && !setenv("FI_PROVIDER", "^efa,cxi", 0));
}

bool nodes_use_rdma(void)
{
    const char *disabled = getenv("NCCL_IB_DISABLE");
    return disabled && strcmp(disabled, "0") == 0;
}

static bool child_runs(const struct job *job, int rank)
{
    return job_is_here(job, rank) && job->state->members[rank].running;
}

static bool failure_record(struct member *member, const char *message)
{
    struct job_state *state = member->rank.job->state;
    if (atomic_flag_test_and_set(&state->failing))
        return false;
    snprintf(state->failure, sizeof(state->failure), "rank %d of %d: %s", member->rank.index,
             member->rank.count, message);
    state->failed = true;
    return true;
}

static void rank_fail(const char *message)
{
    /* Exiting while another thread writes the first failure would lose it. */
    if (!failure_record(member_of_thread ? member_of_thread : first_of_process, message))
        clock_sleep(1);
    if (wind_down_needed())
        wind_down(0);
    _exit(1);
}

static void job_wind_down(struct job *job)
{
    double deadline = clock_now() + 5;
    for (int i = 0; i < job->options.ranks; i++)
        if (child_runs(job, i))
            kill(job->state->members[i].pid, SIGTERM);
    for (int i = 0; i < job->options.ranks; i++)
        while (child_runs(job, i) && process_alive(job->state->members[i].pid) && clock_now() < deadline)
            clock_sleep(0.01);
}

static void job_end(struct job *job)
{
    if (wind_down_needed())
        job_wind_down(job);
    for (int i = 0; i < job->options.ranks; i++)
        if (child_runs(job, i))
            kill(job->state->members[i].pid, SIGKILL);
    for (int i = 0; i < job->options.ranks; i++) {
        if (!child_runs(job, i))
            continue;
        waitpid(job->state->members[i].pid, NULL, 0);
        job->state->members[i].running = false;
    }
}

__attribute__((noreturn)) static void job_fail(struct job *job, const char *cause)
{
    char notes[3072] = "";
    if (!atomic_flag_test_and_set(&job->state->failing)) {
        snprintf(job->state->failure, sizeof(job->state->failure), "%s", cause);
        job->state->failed = true;
    }
    job_end(job);
    for (int i = 0; i < job->options.ranks; i++) {
        const struct member *member = &job->state->members[i];
        size_t used = strlen(notes);
        if (member->returned || *member->note)
            snprintf(notes + used, sizeof(notes) - used, "\n  rank %d: %s", i,
                     member->returned ? "returned" : member->note);
    }
    FAIL("%s%s", cause, notes);
}

static void member_blame(struct member *member, int status)
{
    char cause[128];
    if (WIFSIGNALED(status))
        snprintf(cause, sizeof(cause), "died: %s", strsignal(WTERMSIG(status)));
    else
        snprintf(cause, sizeof(cause), "exited with status %d %s its function returned", WEXITSTATUS(status),
                 member->returned ? "after" : "before");
    failure_record(member, cause);
}

static void member_reap(struct member *member)
{
    int status = 0;
    if (member->death_expected)
        kill(member->pid, SIGKILL);
    if (waitpid(member->pid, &status, WNOHANG) != member->pid)
        return;
    if (!member->death_expected && (status != 0 || !member->returned))
        member_blame(member, status);
    member->running = false;
}

/* Returns whether any rank still runs. */
static bool job_supervise(struct job *job)
{
    bool running = job->state->started < (unsigned)machine_count();
    for (int i = 0; i < job->options.ranks; i++) {
        if (child_runs(job, i))
            member_reap(&job->state->members[i]);
        running |= job->state->members[i].running;
    }
    if (job->state->failed)
        job_fail(job, job->state->failure);
    if (running && clock_now() > job->deadline)
        job_fail(job, "the job missed its deadline");
    return running;
}

static void counter_wake(atomic_uint *counter)
{
    syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void counter_await(struct job *job, atomic_uint *counter, unsigned count)
{
    bool supervising = getpid() == job->test, polling = supervising || machine_count() > 1;
    for (unsigned seen; (seen = *counter) < count;) {
        if (supervising && !job_supervise(job) && *counter < count)
            job_fail(job, "all ranks ended without posting the event that the test awaits");
        syscall(SYS_futex, counter, FUTEX_WAIT, seen, polling ? &(struct timespec){0, 5000000} : NULL, NULL,
                0);
    }
}

static void *member_run(void *argument)
{
    struct member *member = member_of_thread = argument;
    member->rank.job->options.body(&member->rank);
    member->returned = true;
    return NULL;
}

__attribute__((noreturn)) static void process_run(struct job *job, struct member *first, int count)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != job->test)
        _exit(1);
    first_of_process = first;
    check_redirect(rank_fail);
    if (wind_down_needed())
        sigaction(SIGTERM, &(struct sigaction){.sa_handler = wind_down}, NULL);
    if (job->options.nodes || job->options.node_of)
        node_enter(job_node(job, first->rank.index));
    counter_await(job, &job->state->started, (unsigned)machine_count());
    /* HIP 6.3 crashes at exit unless this thread loaded it, as it does in a program that links it. */
    const char *backend = getenv("FERRY_BACKEND");
    if (count > 1 && backend && !strcmp(backend, "hip"))
        CHECKF(device_open(), "%s", device_error());
    pthread_t threads[JOB_MAX_RANKS];
    for (int i = 1; i < count; i++)
        CHECK(!pthread_create(&threads[i], NULL, member_run, &first[i]));
    member_run(first);
    for (int i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    exit(0);
}

static void process_start(struct job *job, struct member *first, int count)
{
    pid_t pid = fork();
    if (pid == 0)
        process_run(job, first, count);
    if (pid < 0)
        job_fail(job, "cannot fork");
    first->running = true;
    for (int i = 0; i < count; i++)
        first[i].pid = pid;
}

/* The test's own ferryctl then asks the daemon of rank 0. */
static void job_take_layout(struct job *job)
{
    const char *digits = getenv("TEST_NODES");
    if (!digits || !*digits || job->options.nodes || job->options.node_of || job->options.threads)
        return;
    CHECKF(digits[strspn(digits, "0123456789")] == '\0', "TEST_NODES is \"%s\", not digits", digits);
    for (int rank = 0; rank < job->options.ranks; rank++)
        job->layout[rank] = digits[(size_t)rank % strlen(digits)] - '0';
    job->options.node_of = job->layout;
    node_enter(job->layout[0]);
}

struct job *job_start(const struct job_options *options)
{
    CHECK(options->ranks >= 1 && options->ranks <= JOB_MAX_RANKS);
    CHECKF(!options->threads || !(options->nodes || options->node_of), "a process is on one node");
    sandbox_open();
    machine_barrier();
    struct job *job = mmap(NULL, sizeof(*job), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(job != MAP_FAILED);
    double seconds = options->seconds > 0 ? options->seconds : JOB_DEFAULT_SECONDS;
    if (machine_count() > 1)
        seconds *= GUEST_SLOWNESS;
    const char *limit = getenv("TEST_JOB_SECONDS");
    if (limit)
        seconds = strtod(limit, NULL);
    *job =
        (struct job){*options, getpid(), clock_now() + seconds, machine_share(sizeof(struct job_state)), {0}};
    job_take_layout(job);
    struct member *members = job->state->members;
    for (int i = 0; i < options->ranks; i++)
        if (job_is_here(job, i))
            members[i].rank = (struct rank){job, i, options->ranks, options->argument};
    fflush(NULL);
    int per_process = options->threads ? options->ranks : 1;
    for (int i = 0; i < options->ranks; i += per_process)
        if (job_is_here(job, i))
            process_start(job, &members[i], per_process);
    job->state->started++;
    counter_wake(&job->state->started);
    return job;
}

void job_wait(struct job *job)
{
    while (job_supervise(job))
        clock_sleep(0.005);
}

void job_free(struct job *job)
{
    if (!job)
        return;
    job_end(job);
    munmap(job->state, sizeof(*job->state));
    munmap(job, sizeof(*job));
}

void job_finish(struct job *job)
{
    job_wait(job);
    job_free(job);
}

void job_run(int ranks, void (*body)(struct rank *rank), const void *argument)
{
    job_finish(job_start(&(struct job_options){.ranks = ranks, .body = body, .argument = argument}));
}

void job_run_on(int nodes, int ranks, void (*body)(struct rank *rank), const void *argument)
{
    job_finish(
        job_start(&(struct job_options){.ranks = ranks, .nodes = nodes, .body = body, .argument = argument}));
}

void *job_shared(struct job *job)
{
    return job->state->shared;
}

pid_t job_pid(struct job *job, int rank)
{
    CHECK(rank >= 0 && rank < job->options.ranks);
    CHECKF(job_is_here(job, rank), "rank %d is on the other machine", rank);
    return job->state->members[rank].pid;
}

void job_post(struct job *job, int event)
{
    if (getpid() == job->test && machine_index() > 0)
        return;
    job->state->events[event]++;
    counter_wake(&job->state->events[event]);
}

void job_await(struct job *job, int event, unsigned count)
{
    counter_await(job, &job->state->events[event], count);
}

unsigned job_posted(struct job *job, int event)
{
    return job->state->events[event];
}

void job_kill(struct job *job, int rank)
{
    CHECK(rank >= 0 && rank < job->options.ranks);
    struct member *member = &job->state->members[rank];
    member->death_expected = true;
    if (!job_is_here(job, rank)) {
        CHECK_EVENTUALLY(!member->running, 30);
        return;
    }
    pid_t pid = member->pid;
    CHECK(!kill(pid, SIGKILL) || errno == ESRCH);
    CHECK_EVENTUALLY(!process_alive(pid), 30);
}

void job_stop(struct job *job, int rank)
{
    pid_t pid = job_pid(job, rank);
    CHECK(!kill(pid, SIGSTOP));
    CHECK_EVENTUALLY(process_state(pid) == 'T', 30);
}

void job_continue(struct job *job, int rank)
{
    CHECK(!kill(job_pid(job, rank), SIGCONT));
}

void rank_barrier(struct rank *rank)
{
    struct job *job = rank->job;
    unsigned all = ++job->state->members[rank->index].barriers * (unsigned)rank->count;
    if (++job->state->arrivals == all)
        counter_wake(&job->state->arrivals);
    counter_await(job, &job->state->arrivals, all);
}

void rank_broadcast(struct rank *rank, int root, void *data, size_t size)
{
    CHECK(size <= sizeof(rank->job->state->broadcast));
    if (rank->index == root)
        memcpy(rank->job->state->broadcast, data, size);
    rank_barrier(rank);
    memcpy(data, rank->job->state->broadcast, size);
    rank_barrier(rank);
}

void rank_note(struct rank *rank, const char *format, ...)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* a rank may have several threads */
    struct member *member = &rank->job->state->members[rank->index];
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    vsnprintf(member->note, sizeof(member->note), format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}
