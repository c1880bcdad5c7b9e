/* Plans each rank's calls, and takes the ranks by turns along their routes, one lane after the other. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/plan/memory.h"
#include "tests/plan/route_model.h"
#include "tests/support/check.h"

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

enum { POOL_CHUNK_BYTES = 1 << 20 };

static struct actor *actor_neighbour(const struct job_model *model, const struct actor *actor,
                                     uint32_t member)
{
    const struct topology *topology = &actor->network.topology;
    return &model->actors[topology_member(topology, topology->node, member)];
}

static void share_plan(struct job_model *model, struct actor *actor, uint32_t index)
{
    const struct topology *topology = &actor->network.topology;
    const struct call *call = &model->trial->calls[index];
    struct share *share = &actor->shares[index];
    uint32_t rank = topology->rank;

    share->footprint = call_footprint(call, topology->ranks, rank);
    share->work = (struct work){.in = MODEL_ADDRESS(SPACE_IN, rank),
                                .out = MODEL_ADDRESS(SPACE_OUT, rank),
                                .bias = MODEL_ADDRESS(SPACE_BIAS, rank),
                                .signature = call->signature};
    network_plan(&actor->network, &actor->planner, &share->work);
    if (call->registered[SIDE_IN] >> rank % 64 & 1)
        share->lent = actor->planner.library.plans[share->work.plan].published[0];

    uint64_t in = share->footprint.bytes[SIDE_IN], out = share->footprint.bytes[SIDE_OUT];
    share->delivered = pool_allocate(&model->pool, out / GRAIN / 8 + 1);
    if (call->in_place >> rank % 64 & 1)
        share->input = pool_allocate(&model->pool, in / GRAIN * sizeof(struct grain));
}

static void actor_init(struct job_model *model, uint32_t rank)
{
    const struct route_trial *trial = model->trial;
    struct actor *actor = &model->actors[rank];
    const struct topology *topology = &actor->network.topology;

    network_planner_init(&actor->network, &actor->planner, &tuning_gpu, &trial->tuning, trial->rank_map,
                         rank);
    uint32_t members = actor->planner.layout.ranks;
    CHECK(members == 1 || actor->planner.layout.collective.slot_bytes == actor->network.layout.staging_bytes);
    for (uint32_t member = 0; member < members; member++)
        actor->arenas[member] = MODEL_ADDRESS(SPACE_ARENA, topology_member(topology, topology->node, member));
    actor->mailboxes = pool_allocate(&model->pool, (size_t)members * MAILBOX_BYTES);
    actor->view = (struct route_view){&actor->task,
                                      topology,
                                      &actor->network.layout,
                                      {actor->arenas, actor->mailboxes},
                                      MODEL_ADDRESS(SPACE_POOL, rank)};
    actor->shares = pool_allocate(&model->pool, trial->call_count * sizeof(struct share));
    for (uint32_t index = 0; index < trial->call_count; index++)
        share_plan(model, actor, index);
}

static void actor_forget_lane(struct actor *actor)
{
    for (struct message **message = actor->inbox[0][0]; message < actor->inbox[0][0] + 4 * MAX_ROUNDS;
         message++)
        if (*message)
            free((*message)->clock);
    memset(actor->inbox, 0, sizeof(actor->inbox));
    free(actor->clock);
    free(actor->pool);
    free(actor->slots);
}

static void actor_take_lane(struct actor *actor, uint32_t lane)
{
    const struct network_layout *layout = &actor->network.layout;

    actor_forget_lane(actor);
    actor->clock = calloc(actor->network.topology.nodes, sizeof(*actor->clock));
    actor->pool = calloc(2 * layout->area_bytes / GRAIN, sizeof(struct grain));
    actor->slots = calloc(2 * layout->staging_bytes / GRAIN, sizeof(struct grain));
    CHECK(actor->clock && actor->pool && actor->slots);
    actor->clock[actor->network.topology.node] = 1;
    actor->unlanded = NULL;
    actor->route = (struct route){0};
    actor->task.lane = lane;
    actor->call = 0;
}

/* A rank's scalar is its hash. */
static void actor_begin(const struct job_model *model, struct actor *actor)
{
    const struct share *share = &actor->shares[actor->call];
    struct task *task = &actor->task;

    task->work = share->work;
    task->layout = actor->planner.layout;
    task_place(task, &task->work, task->layout.ranks,
               model->trial->rank_map->locations[actor->network.topology.rank].member, task->lane);
    for (uint32_t member = 0; member < task->size; member++) {
        const struct actor *other = actor_neighbour(model, actor, member);
        const struct share *theirs = &other->shares[actor->call];
        uint64_t *header = actor->mailboxes + (size_t)member * MAILBOX_WORDS;
        header[WORD_IN] = theirs->lent ? (uintptr_t)theirs->work.in : 0;
        header[WORD_SCALAR_LOW] = (uint32_t)rank_hash(other->network.topology.rank);
        header[WORD_SCALAR_HIGH] = rank_hash(other->network.topology.rank) >> 32;
    }
    route_start(&actor->route, &actor->view, cursor_start(task, actor->route.cursor.signals, share->lent),
                actor->route.turn);
    actor->running = true;
}

/* The application may change a lent input as soon as its call has ended. */
static void actor_end(struct job_model *model, struct actor *actor)
{
    const struct share *share = &actor->shares[actor->call];

    for (uint64_t index = 0; share->input && index < share->footprint.bytes[SIDE_IN] / GRAIN; index++) {
        struct grain *grain = &share->input[index];
        if (grain->read > actor->route.cursor.signals && grain->reader != actor->task.me)
            verdict_reject(&model->verdict, FAULT_RACE, "it ends while its input may still be read");
        grain->read = 0;
    }
    actor->running = false;
}

static bool actor_meet(const struct job_model *model, struct actor *actor)
{
    actor->route.cursor.signals += !actor->signalled;
    actor->signalled = true;
    for (uint32_t member = 0; member < actor->task.size; member++)
        if (actor_neighbour(model, actor, member)->route.cursor.signals < actor->route.cursor.signals)
            return false;
    actor->signalled = false;
    return true;
}

static void actor_send(struct job_model *model, struct actor *actor, const struct act *act)
{
    const struct topology *topology = &actor->network.topology;
    struct actor *receiver = &model->actors[topology->rounds[act->round].to];
    struct message **inbox = &receiver->inbox[actor->route.turn][act->sweep][act->round];
    struct message *message = pool_allocate(&model->pool, sizeof(*message));
    uint32_t node = receiver->network.topology.node;

    CHECK_EQ(receiver->network.topology.rounds[act->round].from, topology->rank);
    if (*inbox && (!(*inbox)->received || (*inbox)->received > actor->clock[node]))
        verdict_reject(&model->verdict, FAULT_RACE, "it signals a word that may not have been cleared");
    *message = (struct message){.from = act->from, .to = act->to, .bytes = act->bytes, .receiver = node};
    model_send(model, receiver, message);
    message->clock = malloc(topology->nodes * sizeof(*message->clock));
    CHECK(message->clock);
    memcpy(message->clock, actor->clock, topology->nodes * sizeof(*message->clock));
    *inbox = message;
    CHECK(++actor->clock[topology->node] != 0);
    actor->sent += act->bytes;
    actor->messages++;
}

static bool actor_receive(struct job_model *model, struct actor *actor, const struct act *act)
{
    struct message *message = actor->inbox[actor->route.turn][act->sweep][act->round];

    if (!message || message->received)
        return false;
    for (uint32_t node = 0; node < actor->network.topology.nodes; node++)
        actor->clock[node] =
            message->clock[node] > actor->clock[node] ? message->clock[node] : actor->clock[node];
    free(message->clock);
    message->clock = NULL;
    model_receive(model, message);
    return true;
}

static bool actor_act(struct job_model *model, struct actor *actor)
{
    struct act act = route_act(&actor->route, &actor->view);

    if (model->trial->mutate)
        model->trial->mutate(&act);
    if (act.kind == ACT_COPY || act.kind == ACT_REDUCE)
        model_move(model, &act);
    if (act.kind == ACT_SEND)
        actor_send(model, actor, &act);
    return act.kind == ACT_BARRIER ? actor_meet(model, actor)
                                   : act.kind != ACT_AWAIT || actor_receive(model, actor, &act);
}

/* Returns whether it moved. */
static bool actor_run(struct job_model *model, struct actor *actor)
{
    bool moved = false;

    model->current = actor;
    for (; actor->call < model->trial->call_count; actor->call++) {
        if (actor->task.lane >= actor->shares[actor->call].work.lanes)
            continue;
        if (!actor->running)
            actor_begin(model, actor);
        for (; actor->route.step != ROUTE_END; route_step_on(&actor->route, &actor->view), moved = true) {
            bool was_waiting = actor->signalled;
            if (!actor_act(model, actor))
                return moved || was_waiting != actor->signalled;
        }
        actor_end(model, actor);
    }
    return moved;
}

static void lane_check(struct job_model *model, uint32_t lane)
{
    struct actor *end = model->actors + model->trial->rank_map->ranks;

    for (struct actor *actor = model->actors; actor < end; actor++)
        actor_take_lane(actor, lane);
    for (bool moved = true; moved;) {
        moved = false;
        for (struct actor *actor = model->actors; actor < end; actor++)
            moved |= actor_run(model, actor);
    }
    for (model->current = model->actors; model->current < end; model->current++)
        if (model->current->running)
            verdict_reject(&model->verdict, FAULT_DEADLOCK, "it waits for ever");
}

static void outputs_check(struct job_model *model, struct actor *actor)
{
    model->current = actor;
    for (actor->call = 0; actor->call < model->trial->call_count; actor->call++) {
        const struct share *share = &actor->shares[actor->call];
        for (uint64_t grain = 0; grain < share->footprint.bytes[SIDE_OUT] / GRAIN; grain++)
            if (!(share->delivered[grain / 8] >> grain % 8 & 1))
                verdict_reject(&model->verdict, FAULT_RESULT, "nothing is written at %#lx", grain * GRAIN);
    }
}

static void model_run(struct job_model *model)
{
    const struct route_trial *trial = model->trial;
    uint32_t ranks = trial->rank_map->ranks;

    model->orders = pool_allocate(&model->pool, trial->call_count * sizeof(*model->orders));
    for (uint32_t index = 0; index < trial->call_count; index++)
        model->orders[index] = pool_allocate(&model->pool, block_bytes(&trial->calls[index].signature) / 4);
    for (uint32_t rank = 0; rank < ranks; rank++) {
        actor_init(model, rank);
        model->all_inputs += rank_hash(rank);
    }
    for (uint32_t lane = 0; lane < trial->tuning.lanes; lane++)
        lane_check(model, lane);
    for (uint32_t rank = 0; rank < ranks; rank++)
        outputs_check(model, &model->actors[rank]);
}

static void model_explain(const struct job_model *model, struct route_outcome *outcome)
{
    const struct actor *actor = model->current;

    snprintf(outcome->fault, sizeof(outcome->fault),
             "rank %u of %u on %u nodes, lane %u, step %u.%u: %.150s (%s)", actor->network.topology.rank,
             model->trial->rank_map->ranks, model->trial->rank_map->nodes, actor->task.lane,
             actor->route.step, actor->route.index, model->verdict.reason,
             call_describe(&model->trial->calls[actor->call]));
}

static void model_judge(struct job_model *model, struct route_outcome *outcome)
{
    if (setjmp(model->verdict.escape) == 0)
        model_run(model);
    else
        model_explain(model, outcome);
}

struct route_outcome routes_check(const struct route_trial *trial)
{
    struct job_model model = {.trial = trial, .actors = calloc(trial->rank_map->ranks, sizeof(struct actor))};
    struct route_outcome outcome = {0};

    CHECK(model.actors);
    obstack_begin(&model.pool, POOL_CHUNK_BYTES);
    model_judge(&model, &outcome);
    for (struct actor *actor = model.actors; actor < model.actors + trial->rank_map->ranks; actor++) {
        outcome.most_sent = actor->sent > outcome.most_sent ? actor->sent : outcome.most_sent;
        outcome.most_messages =
            actor->messages > outcome.most_messages ? actor->messages : outcome.most_messages;
        actor_forget_lane(actor);
    }
    obstack_free(&model.pool, NULL);
    free(model.actors);
    return outcome;
}
