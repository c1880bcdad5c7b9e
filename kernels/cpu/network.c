/* Advances the lanes of the collectives and one p2p engine round-robin, and does their moves and barriers. */
#include "kernels/cpu/network.h"

#include <stdlib.h>

#include "kernels/cpu/move.h"
#include "kernels/cpu/p2p.h"
#include "kernels/cpu/team.h"
#include "kernels/net/lane.h"
#include "kernels/net/work_partition.h"

struct cpu_lane {
    struct queue queue;
    struct route_view view;
    struct lane lane;
};

struct cpu_network {
    struct port port;
    struct port_counters counters;
    uint64_t first_failure;
    uint32_t lane_count;
    struct cpu_lane lanes[CPU_MAX_LANES];
    struct p2p_engine p2p;
};

struct cpu_network *cpu_network_new(const struct cpu_environment *environment)
{
    const struct port *port = environment->port;
    struct cpu_network *network = calloc(1, sizeof(*network));
    void *p2p_state = calloc(1, p2p_state_bytes(port->topology.ranks, UINT32_MAX));

    if (!network || !p2p_state) {
        free(network);
        free(p2p_state);
        return NULL;
    }
    network->port = *port;
    network->port.status = environment->status;
    network->port.counters = &network->counters;
    network->port.first_failure = &network->first_failure;
    network->port.p2p.counters = p2p_state;
    return network;
}

void cpu_network_free(struct cpu_network *network)
{
    if (network)
        free(network->port.p2p.counters);
    free(network);
}

uint32_t cpu_network_start(struct cpu_executor *executor, struct work *works, uint32_t count)
{
    struct cpu_network *network = executor->network;
    struct work_partition partition;

    work_partition_init(works, count, 1, &partition);
    network->lane_count = partition.lanes;
    for (uint32_t index = 0; index < partition.lanes; index++) {
        struct queue *queue = &network->lanes[index].queue;
        queue->next = works + partition.routed;
        queue->end = works + partition.remote;
        queue->lane = index;
        queue->running = false;
    }
    p2p_engine_start(&network->p2p, &network->port, works, partition.p2p_engines ? partition.firsts[0] : 0, 0,
                     1);
    return partition.routed;
}

/* Skips the works that have fewer lanes. Returns false if none is left. */
static bool lane_seek(struct queue *queue)
{
    while (queue->next < queue->end && queue->next->lanes <= queue->lane)
        queue->next++;
    return queue->next < queue->end;
}

static void lane_begin(struct cpu_executor *executor, struct cpu_lane *lane)
{
    const struct port *port = &executor->network->port;
    struct queue *queue = &lane->queue;

    task_begin(executor, queue);
    lane->view = (struct route_view){&queue->task, &port->topology, &port->layout, queue->view, port->pool};
    lane_start(&lane->lane, port, &lane->view, queue->cursor);
}

static void lane_move(const struct cpu_lane *lane)
{
    const struct act *act = &lane->lane.act;
    struct leg legs[MAX_LOCAL_RANKS];

    for (uint32_t row = 0; row < act->rows; row++) {
        legs[0] = route_leg(&lane->lane.route, &lane->view, row, 0);
        if (legs->bytes == 0)
            continue;
        for (uint32_t source = 1; source < act->sources; source++)
            legs[source] = route_leg(&lane->lane.route, &lane->view, row, source);
        if (act->kind == ACT_COPY)
            cpu_copy(legs);
        else
            cpu_reduce((struct reduce_job){.type = (enum element_type)lane->queue.task.work.signature.type,
                                           .op = (enum reduce_op)act->op,
                                           .source_count = act->sources,
                                           .population = act->population},
                       legs, legs->published);
    }
}

static bool lane_meet(struct cpu_executor *executor, struct cpu_lane *lane)
{
    if (!lane->lane.signalled) {
        lane->queue.cursor.signals = ++lane->lane.route.cursor.signals;
        team_tell(executor, &lane->queue, WORD_SIGNALS, lane->queue.cursor.signals);
        peers_wake(executor);
        lane->lane.signalled = true;
        lane->lane.misses = 0;
    }
    return !(mailboxes_read(&lane->queue) & (NEWS_MISSING | NEWS_MISMATCH | NEWS_GAVE_UP));
}

/* The first look in vain after a move is not inspected: the next step will be. */
static enum cpu_progress lane_stall(struct cpu_network *network, struct cpu_lane *lane)
{
    struct notice notice;

    if (lane->lane.misses == 0) {
        lane->lane.misses = 1;
        return CPU_MOVED;
    }
    if (!lane_is_lost(&lane->lane, &network->port, &lane->view, &notice, &lane->queue.waiting_for))
        return CPU_STUCK;
    notice_record(&notice, &network->port);
    return CPU_FAILED;
}

static enum cpu_progress lane_run(struct cpu_executor *executor, struct cpu_lane *lane)
{
    while (lane_seek(&lane->queue)) {
        if (!lane->queue.running && queue_is_blocked(executor, &lane->queue))
            return CPU_STUCK;
        if (!lane->queue.running)
            lane_begin(executor, lane);
        enum need need = lane_advance(&lane->lane, &executor->network->port, &lane->view, 1);
        if (need == NEED_NOTHING) {
            task_end(executor, &lane->queue);
            continue;
        }
        if (need == NEED_MOVE)
            lane_move(lane);
        else if (need == NEED_TIME || !lane_meet(executor, lane))
            return lane_stall(executor->network, lane);
        lane_step_on(&lane->lane, &lane->view);
    }
    return CPU_DONE;
}

enum cpu_progress cpu_network_step(struct cpu_executor *executor)
{
    struct cpu_network *network = executor->network;
    uint64_t tickets = network->counters.tickets;
    uint32_t outcomes = 0;

    for (uint32_t index = 0; index < network->lane_count && !(outcomes >> CPU_FAILED & 1); index++)
        outcomes |= 1u << lane_run(executor, &network->lanes[index]);
    if (outcomes >> CPU_FAILED & 1)
        return CPU_FAILED;
    outcomes |= 1u << cpu_p2p_step(&network->p2p, &network->port);
    if (outcomes >> CPU_FAILED & 1)
        return CPU_FAILED;
    if (outcomes == 1u << CPU_DONE)
        return CPU_DONE;
    return (outcomes >> CPU_MOVED & 1) || tickets != network->counters.tickets ? CPU_MOVED : CPU_STUCK;
}

void cpu_network_give_up(struct cpu_executor *executor)
{
    struct cpu_network *network = executor->network;
    struct notice notice = {0};

    notice_of_status(&notice, &network->port, word_load(&network->port.status->error));
    for (struct cpu_lane *lane = network->lanes; lane < network->lanes + network->lane_count; lane++) {
        if (!lane_seek(&lane->queue))
            continue;
        if (!lane->queue.running)
            lane_begin(executor, lane);
        lane_give_up(&network->port, &lane->view, &notice);
        team_note_news(executor, &lane->queue.task);
    }
    network->lane_count = 0;
    p2p_engine_give_up(&network->p2p, &network->port, &notice);
}

void cpu_network_show_wait(struct cpu_executor *executor, uint64_t now)
{
    const struct cpu_network *network = executor->network;

    if (network->p2p.count)
        p2p_engine_show_wait(&network->p2p, &network->port, &executor->vigil, now);
    for (const struct cpu_lane *lane = network->lanes; lane < network->lanes + network->lane_count; lane++)
        if (lane->queue.running)
            vigil_show_task(&executor->vigil, network->port.status, &lane->queue.task,
                            lane->queue.waiting_for, now);
}
