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

static struct model_rank *model_rank_neighbour(const struct job_model *model, const struct model_rank *state,
                                               uint32_t member)
{
    const struct topology *topology = &state->network.topology;
    return &model->states[topology_member(topology, topology->node, member)];
}

static void share_plan(struct job_model *model, struct model_rank *state, uint32_t index)
{
    const struct topology *topology = &state->network.topology;
    const struct call *call = &model->trial->calls[index];
    struct share *share = &state->shares[index];
    uint32_t rank = topology->rank;

    share->footprint = call_footprint(call, topology->ranks, rank);
    share->work = (struct work){.in = MODEL_ADDRESS(SPACE_IN, rank),
                                .out = MODEL_ADDRESS(SPACE_OUT, rank),
                                .bias = MODEL_ADDRESS(SPACE_BIAS, rank),
                                .signature = call->signature};
    network_plan(&state->network, &state->planner, &share->work);
    if (call->registered[SIDE_IN] >> rank % 64 & 1)
        share->lent = state->planner.library.plans[share->work.plan].published[0];

    uint64_t in = share->footprint.bytes[SIDE_IN], out = share->footprint.bytes[SIDE_OUT];
    share->delivered = pool_allocate(&model->pool, out / GRAIN / 8 + 1);
    if (call->in_place >> rank % 64 & 1)
        share->input = pool_allocate(&model->pool, in / GRAIN * sizeof(struct grain));
}

static void model_rank_init(struct job_model *model, uint32_t rank)
{
    const struct route_trial *trial = model->trial;
    struct model_rank *state = &model->states[rank];
    const struct topology *topology = &state->network.topology;

    network_planner_init(&state->network, &state->planner, &tuning_gpu, &trial->tuning, trial->rank_map,
                         rank);
    uint32_t members = state->planner.layout.ranks;
    CHECK(members == 1 || state->planner.layout.collective.slot_bytes == state->network.layout.staging_bytes);
    for (uint32_t member = 0; member < members; member++)
        state->arenas[member] = MODEL_ADDRESS(SPACE_ARENA, topology_member(topology, topology->node, member));
    state->mailboxes = pool_allocate(&model->pool, (size_t)members * MAILBOX_BYTES);
    state->view = (struct route_view){&state->task,
                                      topology,
                                      &state->network.layout,
                                      {state->arenas, state->mailboxes},
                                      MODEL_ADDRESS(SPACE_POOL, rank)};
    state->shares = pool_allocate(&model->pool, trial->call_count * sizeof(struct share));
    for (uint32_t index = 0; index < trial->call_count; index++)
        share_plan(model, state, index);
}

static void model_rank_forget_lane(struct model_rank *state)
{
    for (struct message **message = state->inbox[0][0]; message < state->inbox[0][0] + 4 * MAX_ROUNDS;
         message++)
        if (*message)
            free((*message)->clock);
    memset(state->inbox, 0, sizeof(state->inbox));
    free(state->clock);
    free(state->pool);
    free(state->slots);
}

static void model_rank_take_lane(struct model_rank *state, uint32_t lane)
{
    const struct network_layout *layout = &state->network.layout;

    model_rank_forget_lane(state);
    state->clock = calloc(state->network.topology.nodes, sizeof(*state->clock));
    state->pool = calloc(2 * layout->area_bytes / GRAIN, sizeof(struct grain));
    state->slots = calloc(2 * layout->staging_bytes / GRAIN, sizeof(struct grain));
    CHECK(state->clock && state->pool && state->slots);
    state->clock[state->network.topology.node] = 1;
    state->unlanded = NULL;
    state->route = (struct route){0};
    state->task.lane = lane;
    state->call = 0;
}

/* A rank's scalar is its hash. */
static void model_rank_begin(const struct job_model *model, struct model_rank *state)
{
    const struct share *share = &state->shares[state->call];
    struct task *task = &state->task;

    task->work = share->work;
    task->layout = state->planner.layout;
    task_place(task, &task->work, task->layout.ranks,
               model->trial->rank_map->locations[state->network.topology.rank].member, task->lane);
    for (uint32_t member = 0; member < task->size; member++) {
        const struct model_rank *other = model_rank_neighbour(model, state, member);
        const struct share *theirs = &other->shares[state->call];
        uint64_t *header = state->mailboxes + (size_t)member * MAILBOX_WORDS;
        header[WORD_IN] = theirs->lent ? (uintptr_t)theirs->work.in : 0;
        header[WORD_SCALAR_LOW] = (uint32_t)rank_hash(other->network.topology.rank);
        header[WORD_SCALAR_HIGH] = rank_hash(other->network.topology.rank) >> 32;
    }
    route_start(&state->route, &state->view, cursor_start(task, state->route.cursor.signals, share->lent),
                state->route.turn);
    state->running = true;
}

/* The application may change a lent input as soon as its call has ended. */
static void model_rank_end(struct job_model *model, struct model_rank *state)
{
    const struct share *share = &state->shares[state->call];

    for (uint64_t index = 0; share->input && index < share->footprint.bytes[SIDE_IN] / GRAIN; index++) {
        struct grain *grain = &share->input[index];
        if (grain->read > state->route.cursor.signals && grain->reader != state->task.me)
            verdict_reject(&model->verdict, FAULT_RACE, "it ends while its input may still be read");
        grain->read = 0;
    }
    state->running = false;
}

static bool model_rank_barrier(const struct job_model *model, struct model_rank *state)
{
    state->route.cursor.signals += !state->signalled;
    state->signalled = true;
    for (uint32_t member = 0; member < state->task.size; member++)
        if (model_rank_neighbour(model, state, member)->route.cursor.signals < state->route.cursor.signals)
            return false;
    state->signalled = false;
    return true;
}

static void model_rank_send(struct job_model *model, struct model_rank *state, const struct act *act)
{
    const struct topology *topology = &state->network.topology;
    struct model_rank *receiver = &model->states[topology->rounds[act->round].to];
    struct message **inbox = &receiver->inbox[state->route.turn][act->sweep][act->round];
    struct message *message = pool_allocate(&model->pool, sizeof(*message));
    uint32_t node = receiver->network.topology.node;

    CHECK_EQ(receiver->network.topology.rounds[act->round].from, topology->rank);
    if (*inbox && (!(*inbox)->received || (*inbox)->received > state->clock[node]))
        verdict_reject(&model->verdict, FAULT_RACE, "it signals a word that may not have been cleared");
    *message = (struct message){.from = act->from, .to = act->to, .bytes = act->bytes, .receiver = node};
    model_send(model, receiver, message);
    message->clock = malloc(topology->nodes * sizeof(*message->clock));
    CHECK(message->clock);
    memcpy(message->clock, state->clock, topology->nodes * sizeof(*message->clock));
    *inbox = message;
    CHECK(++state->clock[topology->node] != 0);
    state->sent += act->bytes;
    state->messages++;
}

static bool model_rank_receive(struct job_model *model, struct model_rank *state, const struct act *act)
{
    struct message *message = state->inbox[state->route.turn][act->sweep][act->round];

    if (!message || message->received)
        return false;
    for (uint32_t node = 0; node < state->network.topology.nodes; node++)
        state->clock[node] =
            message->clock[node] > state->clock[node] ? message->clock[node] : state->clock[node];
    free(message->clock);
    message->clock = NULL;
    model_receive(model, message);
    return true;
}

static bool model_rank_act(struct job_model *model, struct model_rank *state)
{
    struct act act = route_act(&state->route, &state->view);

    if (model->trial->mutate)
        model->trial->mutate(&act);
    if (act.kind == ACT_COPY || act.kind == ACT_REDUCE)
        model_move(model, &act);
    if (act.kind == ACT_SEND)
        model_rank_send(model, state, &act);
    return act.kind == ACT_BARRIER ? model_rank_barrier(model, state)
                                   : act.kind != ACT_AWAIT || model_rank_receive(model, state, &act);
}

/* Returns whether it moved. */
static bool model_rank_run(struct job_model *model, struct model_rank *state)
{
    bool moved = false;

    model->current = state;
    for (; state->call < model->trial->call_count; state->call++) {
        if (state->task.lane >= state->shares[state->call].work.lanes)
            continue;
        if (!state->running)
            model_rank_begin(model, state);
        for (; state->route.step != ROUTE_END; route_step_on(&state->route, &state->view), moved = true) {
            bool was_waiting = state->signalled;
            if (!model_rank_act(model, state))
                return moved || was_waiting != state->signalled;
        }
        model_rank_end(model, state);
    }
    return moved;
}

static void lane_check(struct job_model *model, uint32_t lane)
{
    struct model_rank *end = model->states + model->trial->rank_map->ranks;

    for (struct model_rank *state = model->states; state < end; state++)
        model_rank_take_lane(state, lane);
    for (bool moved = true; moved;) {
        moved = false;
        for (struct model_rank *state = model->states; state < end; state++)
            moved |= model_rank_run(model, state);
    }
    for (model->current = model->states; model->current < end; model->current++)
        if (model->current->running)
            verdict_reject(&model->verdict, FAULT_DEADLOCK, "it waits for ever");
}

static void outputs_check(struct job_model *model, struct model_rank *state)
{
    model->current = state;
    for (state->call = 0; state->call < model->trial->call_count; state->call++) {
        const struct share *share = &state->shares[state->call];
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
        model_rank_init(model, rank);
        model->all_inputs += rank_hash(rank);
    }
    for (uint32_t lane = 0; lane < trial->tuning.lanes; lane++)
        lane_check(model, lane);
    for (uint32_t rank = 0; rank < ranks; rank++)
        outputs_check(model, &model->states[rank]);
}

static void model_explain(const struct job_model *model, struct route_outcome *outcome)
{
    const struct model_rank *state = model->current;

    snprintf(outcome->fault, sizeof(outcome->fault),
             "rank %u of %u on %u nodes, lane %u, step %u.%u: %.150s (%s)", state->network.topology.rank,
             model->trial->rank_map->ranks, model->trial->rank_map->nodes, state->task.lane,
             state->route.step, state->route.index, model->verdict.reason,
             call_describe(&model->trial->calls[state->call]));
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
    struct job_model model = {.trial = trial,
                              .states = calloc(trial->rank_map->ranks, sizeof(struct model_rank))};
    struct route_outcome outcome = {0};

    CHECK(model.states);
    obstack_begin(&model.pool, POOL_CHUNK_BYTES);
    model_judge(&model, &outcome);
    for (struct model_rank *state = model.states; state < model.states + trial->rank_map->ranks; state++) {
        outcome.most_sent = state->sent > outcome.most_sent ? state->sent : outcome.most_sent;
        outcome.most_messages =
            state->messages > outcome.most_messages ? state->messages : outcome.most_messages;
        model_rank_forget_lane(state);
    }
    obstack_free(&model.pool, NULL);
    free(model.states);
    return outcome;
}
