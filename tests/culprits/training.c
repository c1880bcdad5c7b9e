/* Runs the job that training.h describes. */
#include "tests/culprits/training.h"

#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tests/emulated_nic/model.h"
#include "tests/progress/nodes.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/random.h"

enum { ACTIVATION_BYTES = 32 << 10, GRADIENT_BYTES_PER_NIC = 128 << 10 };
enum { WAITING_SLACK_NS = 2000000, JOB_SECONDS = 3600 };
enum { EVENT_STEPPED };

/* So slow that a transfer takes much longer than a busy machine's delays. */
static const double NIC_GBPS = 0.025;
static const double FORWARD_SECONDS = 0.2; /* of a stage, for all microbatches */

struct shared {
    _Atomic int step, last_step; /* rank 0's; 0 until it is chosen */
    _Atomic double slowdowns[RANKS];
};

struct trainer {
    struct rank *rank;
    const struct layout *layout;
    struct context tensor, pipeline, data;
    struct random random;
    int microbatches;
    double speed, overslept;
    char *buffer;
};

/* Waiting ranks would fill the few cores that 64 share. So the library's yields sleep, and its naps last. */
int sched_yield(void)
{
    return usleep(1);
}

static double between(struct random *random, double low, double high)
{
    return low + (high - low) * (double)(random_next(random) >> 11) * 0x1p-53;
}

/* What a busy machine adds to one sleep is taken off the next, so that only the seed makes a rank slow. */
static void compute(struct trainer *self, double seconds)
{
    const struct shared *shared = job_shared(self->rank->job);
    double pause = between(&self->random, 0, 60) < seconds ? between(&self->random, 0, 0.1) : 0;

    seconds *= self->speed * between(&self->random, 0.98, 1.02) * (1 + shared->slowdowns[self->rank->index]);
    prctl(PR_SET_TIMERSLACK, 1);
    double end = clock_now() + seconds + pause - self->overslept;
    clock_sleep(MAX(seconds + pause - self->overslept, 0));
    self->overslept = clock_now() - end;
    prctl(PR_SET_TIMERSLACK, WAITING_SLACK_NS);
}

static void sum(const struct trainer *self, const struct context *group, size_t bytes)
{
    if (group->count > 1)
        CHECK_NCCL(
            ncclAllReduce(self->buffer, self->buffer, bytes / 4, ncclInt32, ncclSum, group->comm, NULL));
}

/* One microbatch through this rank's stage, forwards if `direction` is 1 and backwards if it is -1. */
static void pass_run(struct trainer *self, int direction)
{
    int from = self->pipeline.index - direction, to = self->pipeline.index + direction;

    if (from >= 0 && from < self->pipeline.count)
        CHECK_NCCL(ncclRecv(self->buffer, ACTIVATION_BYTES, ncclInt8, from, self->pipeline.comm, NULL));
    compute(self, FORWARD_SECONDS / self->microbatches * (direction > 0 ? 1 : 2));
    sum(self, &self->tensor, 1024);
    if (to >= 0 && to < self->pipeline.count)
        CHECK_NCCL(ncclSend(self->buffer, ACTIVATION_BYTES, ncclInt8, to, self->pipeline.comm, NULL));
}

static void train(struct rank *rank)
{
    const struct layout *layout = rank->argument;
    struct shared *shared = job_shared(rank->job);
    int index = rank->index, width = layout->tensor, replica = width * layout->pipeline;
    size_t gradient_bytes = (size_t)GRADIENT_BYTES_PER_NIC * (size_t)MAX(NODE_RANKS / replica, 1);
    char nic[16];

    snprintf(nic, sizeof nic, "emu%d", index % NODE_RANKS / layout->nic_ranks);
    CHECK(!setenv("NCCL_IB_HCA", nic, 1));
    struct context world = context_open(rank);
    struct trainer self = {.rank = rank, .layout = layout, .random = random_open((uint64_t)index)};
    struct random stage = random_open(RANKS + (uint64_t)(index % replica / width));

    self.tensor = context_split(&world, index / width, 0);
    self.pipeline = context_split(&world, index - index % replica + index % width, 0);
    self.data = context_split(&world, index % replica, 0);
    self.microbatches = MAX(layout->pipeline, 2);
    self.speed = between(&stage, 0.9, 1.1) * between(&self.random, 0.9925, 1.0075);
    CHECK((self.buffer = calloc(1, gradient_bytes)));
    rank_barrier(rank);
    for (int step = 1; !shared->last_step || step <= shared->last_step; step++) {
        for (int pass = 0; pass < 2 * self.microbatches; pass++)
            pass_run(&self, pass < self.microbatches ? 1 : -1);
        sum(&self, &self.data, gradient_bytes);
        if (step == 1)
            job_post(rank->job, EVENT_STEPPED);
        if (index == 0)
            shared->step = step;
    }
    context_close(&self.data);
    context_close(&self.pipeline);
    context_close(&self.tensor);
    context_close(&world);
    free(self.buffer);
}

struct job *training_start(const struct layout *layout)
{
    struct job *job = job_start(&(struct job_options){RANKS, train, layout, JOB_SECONDS, .nodes = NODES});

    job_await(job, EVENT_STEPPED, RANKS);
    return job;
}

/* No rank can have begun the step after rank 0's next but one. */
void training_finish(struct job *job)
{
    struct shared *shared = job_shared(job);

    shared->last_step = shared->step + 3;
    job_finish(job);
}

void rank_slow_down(struct job *job, int rank, double factor)
{
    ((struct shared *)job_shared(job))->slowdowns[rank] = factor - 1;
}

/* NICs. */

void cluster_start(void)
{
    char nics[128] = "";

    for (int nic = 0; nic < NODE_RANKS; nic++)
        snprintf(strchr(nics, 0), 16, "%s%g", nic ? "," : "", NIC_GBPS);
    CHECK(!setenv("FERRY_BACKEND", "host", 1) && !setenv("FERRY_POLL_TIME", "0", 1) &&
          !setenv("FERRY_NICS_PER_RANK", "1", 1));
    for (int node = 0; node < NODES; node++)
        emulated_node_start(node, nics);
}

/* Daemons map each other's NICs too, but keep a descriptor only of their own. */
static int nics_open(void)
{
    char pattern[64];
    glob_t paths;
    int fd = -1;

    snprintf(pattern, sizeof pattern, "/proc/%d/fd/*", ferryctl_daemon_pid());
    CHECK(!glob(pattern, 0, NULL, &paths));
    for (size_t at = 0; fd < 0 && at < paths.gl_pathc; at++) {
        char target[64] = "";
        if (readlink(paths.gl_pathv[at], target, sizeof target - 1) > 0 &&
            strstr(target, "ferry-emulated-nics"))
            fd = open(paths.gl_pathv[at], O_RDWR | O_CLOEXEC);
    }
    globfree(&paths);
    CHECK(fd >= 0);
    return fd;
}

void nic_slow_down(const struct layout *layout, int rank, double factor)
{
    node_enter(rank / NODE_RANKS);
    int fd = nics_open();
    struct emulated_nics *nics = mmap(NULL, sizeof *nics, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(nics != MAP_FAILED);
    struct emulated_nic *nic = &nics->list[rank % NODE_RANKS / layout->nic_ranks];

    nic->in.ns_per_byte = nic->out.ns_per_byte = factor * 8 / NIC_GBPS;
    munmap(nics, sizeof *nics);
    close(fd);
}
