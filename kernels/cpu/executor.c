/* Interleaves the queues of one rank, a task for each of their channels. */
#include "kernels/cpu/executor.h"

#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ipc/monotonic.h"
#include "kernels/cpu/p2p.h"
#include "kernels/cpu/task.h"
#include "kernels/dependency.h"
#include "kernels/net/work_partition.h"

/* One channel of a queue. */
struct cpu_channel {
    uint32_t next, end; /* works */
    uint32_t channel;
    bool running; /* `task` is that of `next` */
    struct cpu_task task;
    uint64_t pair_mailboxes[2 * MAILBOX_WORDS];
};

struct cpu_network {
    struct port port;
    struct port_counters counters;
    uint64_t first_failure;
    struct p2p_engine p2p;
};

struct cpu_executor {
    struct cpu_rank rank;
    struct cpu_network network; /* unused on one node */
    struct work *works;
    uint32_t work_count;
    struct wait_status wait;
    uint64_t *mailboxes; /* for each channel of the collectives */
    uint32_t channel_count;
    struct cpu_channel channels[];
};

static bool network_open(struct cpu_executor *executor)
{
    struct cpu_environment *environment = &executor->rank.environment;
    struct cpu_network *network = &executor->network;
    void *p2p = calloc(1, p2p_state_bytes(environment->port->topology.ranks, UINT32_MAX));

    network->port = *environment->port;
    network->port.status = environment->status;
    network->port.counters = &network->counters;
    network->port.first_failure = &network->first_failure;
    network->port.p2p.counters = p2p;
    environment->port = &network->port;
    return p2p != NULL;
}

struct cpu_executor *cpu_executor_new(const struct cpu_environment *environment)
{
    const struct arena_layout *layout = environment->layout;
    size_t channels = layout->collective.channels + 2 * (size_t)layout->ranks * layout->pair.channels;
    size_t ll_bytes = layout->collective.ll_bytes + layout->pair.ll_bytes;
    struct cpu_executor *executor = calloc(1, sizeof(*executor) + channels * sizeof(struct cpu_channel));

    if (!executor)
        return NULL;
    struct cpu_rank *rank = &executor->rank;
    *rank = (struct cpu_rank){.environment = *environment,
                              .counters = calloc(arena_counter_count(layout), sizeof(*rank->counters)),
                              .send_buffer = calloc(layout->pair.channels, sizeof(*rank->send_buffer)),
                              .scratch = malloc(1 + layout->ranks * ll_bytes / LL_EXPANSION)};
    executor->mailboxes = calloc((size_t)layout->collective.channels * layout->ranks, MAILBOX_BYTES);
    environment->status->clock_khz = 1000000;
    if (rank->counters && rank->send_buffer && rank->scratch && executor->mailboxes &&
        (!environment->port || network_open(executor)))
        return executor;
    cpu_executor_free(executor);
    return NULL;
}

void cpu_executor_free(struct cpu_executor *executor)
{
    if (!executor)
        return;
    free(executor->network.port.p2p.counters);
    free(executor->mailboxes);
    free(executor->rank.counters);
    free(executor->rank.send_buffer);
    free(executor->rank.scratch);
    free(executor);
}

void cpu_executor_enable_cma(struct cpu_executor *executor)
{
    const struct cpu_environment *environment = &executor->rank.environment;

    cma_enable(&executor->rank.cma, environment->arenas[environment->rank]);
}

const struct channel_counters *cpu_executor_counters(const struct cpu_executor *executor)
{
    return executor->rank.counters;
}

size_t cpu_executor_outstanding_sends(const struct cpu_executor *executor)
{
    const struct cpu_environment *environment = &executor->rank.environment;
    size_t count = environment->port ? cpu_p2p_outstanding(environment->port) : 0;

    for (uint32_t peer = 0; peer < environment->layout->ranks; peer++)
        count +=
            executor->rank.counters[arena_channel_index(environment->layout, FAMILY_SEND, 0, peer)].backlog;
    return count;
}

static void channel_open(struct cpu_executor *executor, struct cpu_channel *channel)
{
    if (channel->running)
        return;
    cpu_task_open(&executor->rank, &channel->task, &executor->works[channel->next], channel->channel);
    channel->task.offers_cma =
        cma_suits(&executor->rank.cma, &channel->task.view, executor->works, executor->work_count);
    channel->running = true;
}

static void queue_start(struct cpu_executor *executor, uint32_t first)
{
    const struct work *works = executor->works;
    size_t team_words = (size_t)executor->rank.environment.layout->ranks * MAILBOX_WORDS;
    uint32_t end = works[first].queue_end;

    for (uint32_t index = 0, count = queue_channels(works, first); index < count; index++) {
        struct cpu_channel *channel = &executor->channels[executor->channel_count++];
        channel->next = first;
        channel->end = end;
        channel->channel = index;
        channel->running = false;
        channel->task.mailboxes = work_family(&works[first]) == FAMILY_COLLECTIVE
                                      ? executor->mailboxes + index * team_words
                                      : channel->pair_mailboxes;

        /* A peer that has this rank's send must have its receive too, or it would copy before it sends. */
        if (work_family(&works[first]) == FAMILY_RECV && !works[first].is_ordered &&
            works[first].stride >= LONG_MOVE_BYTES && work_has_channel(&works[first], index)) {
            channel_open(executor, channel);
            cpu_task_step(&executor->rank, &channel->task);
        }
    }
}

void cpu_executor_start(struct cpu_executor *executor, struct work *works, uint32_t count)
{
    struct cpu_network *network = &executor->network;

    executor->work_count = count;
    if (executor->rank.environment.port) {
        struct work_partition partition;
        work_partition_init(works, count, 1, &partition);
        p2p_engine_start(&network->p2p, &network->port, works,
                         partition.p2p_engines ? partition.firsts[0] : 0, 0, 1);
        count = partition.remote;
    }
    executor->works = works;
    executor->channel_count = 0;
    for (uint32_t first = 0; first < count; first = works[first].queue_end)
        queue_start(executor, first);
}

/* Skips the works that have other channels. Returns false if none is left. */
static bool channel_seek(const struct cpu_executor *executor, struct cpu_channel *channel)
{
    while (channel->next < channel->end &&
           !work_has_channel(&executor->works[channel->next], channel->channel))
        channel->next++;
    return channel->next < channel->end;
}

static enum cpu_progress channel_advance(struct cpu_executor *executor, struct cpu_channel *channel)
{
    enum cpu_progress progress = CPU_STUCK, stepped;

    for (; channel_seek(executor, channel); channel->next++, progress = CPU_MOVED) {
        bool ordered = executor->works[channel->next].is_ordered;
        if (ordered && !channel->running && !work_may_start(executor->works, channel->next))
            break;
        channel_open(executor, channel);
        bool takes_turns = executor->channel_count > 1 && channel->task.task.length >= LONG_MOVE_BYTES;
        while ((stepped = cpu_task_step(&executor->rank, &channel->task)) == CPU_MOVED) {
            progress = CPU_MOVED;
            if (takes_turns)
                return progress;
        }
        if (stepped != CPU_DONE)
            return stepped == CPU_FAILED ? CPU_FAILED : progress;
        if (ordered)
            work_task_finish(executor->works, channel->next);
        channel->running = false;
    }
    return progress;
}

/* A peer may be waiting for a task that has not begun, too. */
static void executor_give_up(struct cpu_executor *executor)
{
    struct cpu_network *network = &executor->network;
    struct notice notice = {0};

    for (uint32_t index = 0; index < executor->channel_count; index++) {
        struct cpu_channel *channel = &executor->channels[index];
        if (!channel_seek(executor, channel))
            continue;
        channel_open(executor, channel);
        cpu_task_give_up(&executor->rank, &channel->task);
    }
    executor->channel_count = 0;
    if (!executor->rank.environment.port)
        return;
    notice_of_status(&notice, &network->port, word_load(&network->port.status->error));
    p2p_engine_give_up(&network->p2p, &network->port, &notice);
}

static enum cpu_progress executor_advance(struct cpu_executor *executor)
{
    struct cpu_network *network = &executor->network;
    uint64_t tickets = network->counters.tickets;
    bool moved = false, unfinished = false;

    for (uint32_t index = 0; index < executor->channel_count; index++) {
        struct cpu_channel *channel = &executor->channels[index];
        enum cpu_progress advanced = channel_advance(executor, channel);
        if (advanced == CPU_FAILED)
            return CPU_FAILED;
        moved |= advanced == CPU_MOVED;
        unfinished |= channel->next < channel->end;
    }
    enum cpu_progress remote =
        executor->rank.environment.port ? cpu_p2p_step(&network->p2p, &network->port) : CPU_DONE;
    if (remote == CPU_FAILED || (remote == CPU_DONE && !unfinished))
        return remote;
    return moved || remote == CPU_MOVED || tickets != network->counters.tickets ? CPU_MOVED : CPU_STUCK;
}

enum cpu_progress cpu_executor_step(struct cpu_executor *executor)
{
    struct status_page *status = executor->rank.environment.status;

    executor->rank.wake_within_ns = UINT32_MAX;
    executor->rank.departed = __atomic_load_n(&status->departed, __ATOMIC_ACQUIRE);
    enum cpu_progress progress =
        __atomic_load_n(&status->error, __ATOMIC_ACQUIRE) ? CPU_FAILED : executor_advance(executor);
    if (progress == CPU_FAILED)
        executor_give_up(executor);
    cpu_rank_wake_peers(&executor->rank);
    if (progress != CPU_STUCK)
        wait_status_end(&executor->wait, status);
    return progress;
}

static void executor_show_wait(struct cpu_executor *executor)
{
    const struct cpu_network *network = &executor->network;
    uint64_t now = (uint64_t)monotonic_ns();

    if (network->p2p.count)
        p2p_engine_show_wait(&network->p2p, &network->port, &executor->wait, now);
    for (uint32_t index = 0; index < executor->channel_count; index++) {
        const struct cpu_channel *channel = &executor->channels[index];
        if (channel->running)
            wait_status_show_task(&executor->wait, executor->rank.environment.status, &channel->task.task,
                                  channel->task.waiting_for, now);
    }
}

enum cpu_progress cpu_executor_doze(struct cpu_executor *executor, long nanoseconds)
{
    uint32_t *doorbell = doorbell_of(&executor->rank, executor->rank.environment.rank);

    __atomic_store_n(doorbell, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    enum cpu_progress progress = cpu_executor_step(executor);
    if (progress == CPU_STUCK) {
        struct timespec limit = {.tv_nsec =
                                     (long)least((uint64_t)nanoseconds, executor->rank.wake_within_ns)};
        executor_show_wait(executor);
        syscall(SYS_futex, doorbell, FUTEX_WAIT, 1, &limit, NULL, 0);
    }
    __atomic_store_n(doorbell, 0, __ATOMIC_RELAXED);
    return progress;
}

void cpu_executor_wake(struct cpu_executor *executor)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    doorbell_ring(doorbell_of(&executor->rank, executor->rank.environment.rank));
}
