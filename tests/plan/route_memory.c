/* What moves and messages do to symbolic memory, and which of them race. */
#include "tests/plan/route_model.h"

#define REJECT(fault, ...) verdict_reject(&model->verdict, FAULT_##fault, __VA_ARGS__)

struct location {
    enum space space;
    struct model_rank *owner;
    uint64_t offset;
};

static struct location place_of(struct job_model *model, const char *address)
{
    uint64_t bits = (uintptr_t)address;
    struct location location = {bits >> 52, &model->states[bits >> 36 & 0xffff], bits & ((1ull << 36) - 1)};
    const struct model_rank *state = model->current;
    bool shared = location.space == SPACE_ARENA ||
                  (location.space == SPACE_IN && location.owner->shares[state->call].lent);

    if (location.offset % GRAIN || location.owner->network.topology.node != state->network.topology.node ||
        (location.owner != state && !shared))
        REJECT(BOUNDS, "address %p is out of reach", (const void *)address);
    return location;
}

static uint16_t *own_time(const struct model_rank *state)
{
    return &state->clock[state->network.topology.node];
}

static struct grain *pool_grain(struct job_model *model, const struct model_rank *owner, uint64_t offset)
{
    const struct network_layout *layout = &owner->network.layout;
    uint64_t within = offset - network_area(layout, model->current->task.lane, 0);

    if (within >= 2ull * layout->area_bytes)
        REJECT(BOUNDS, "offset %#lx is outside the lane's areas", offset);
    return &owner->pool[within / GRAIN];
}

/* The daemon may read what a rank has sent until that rank hears, however indirectly, of its receipt. */
static void pool_check_unsent(struct job_model *model, struct model_rank *owner, uint64_t offset,
                              const uint16_t *clock)
{
    for (struct message **link = &owner->unlanded, *message; (message = *link);) {
        bool landed = message->received && message->received <= clock[message->receiver];
        if (!landed && offset - message->from < message->bytes)
            REJECT(RACE, "a write at %#lx races with a message that reads it", offset);
        if (landed && clock == owner->clock)
            *link = message->next_unlanded;
        else
            link = &message->next_unlanded;
    }
}

static struct grain *pool_touch(struct job_model *model, uint64_t offset)
{
    struct grain *grain = pool_grain(model, model->current, offset);

    if (grain->writer == BY_NETWORK)
        REJECT(RACE, "an access at %#lx races with a message that writes it", offset);
    grain->read = *own_time(model->current);
    return grain;
}

static void node_touch(struct job_model *model, struct grain *grain, bool writing)
{
    uint16_t now = (uint16_t)(model->current->route.cursor.signals + 1);
    uint8_t me = (uint8_t)model->current->task.me;

    if ((grain->written >= now && grain->writer != me) ||
        (writing && grain->read >= now && grain->reader != me))
        REJECT(RACE, "no barrier lies between two ranks' accesses");
    if (writing) {
        grain->written = now;
        grain->writer = me;
    } else {
        grain->reader = grain->read >= now && grain->reader != me ? BY_MANY : me;
        grain->read = grain->read > now ? grain->read : now;
    }
}

static struct grain *slot_touch(struct job_model *model, struct location location, bool writing)
{
    const struct arena_layout *layout = &model->current->task.layout;
    uint64_t within =
        location.offset - arena_slot(layout, FAMILY_COLLECTIVE, model->current->task.lane, 0, 0);

    if (within >= 2ull * layout->collective.slot_bytes || (writing && location.owner != model->current))
        REJECT(BOUNDS, "offset %#lx is outside the lane's own slots", location.offset);
    node_touch(model, &location.owner->slots[within / GRAIN], writing);
    return &location.owner->slots[within / GRAIN];
}

static struct term grain_read(struct job_model *model, struct location location)
{
    if (location.space == SPACE_POOL)
        return pool_touch(model, location.offset)->value;
    if (location.space == SPACE_ARENA)
        return slot_touch(model, location, false)->value;

    const struct share *share = &location.owner->shares[model->current->call];
    if (location.space == SPACE_OUT || location.offset >= share->footprint.bytes[location.space - SPACE_IN])
        REJECT(BOUNDS, "it reads outside its buffers, at %#lx", location.offset);
    if (location.space == SPACE_IN && share->input) {
        node_touch(model, &share->input[location.offset / GRAIN], false);
        if (share->input[location.offset / GRAIN].written)
            return (struct term){0};
    }
    uint32_t rank =
        location.space == SPACE_BIAS ? model->trial->rank_map->ranks : location.owner->network.topology.rank;
    return (struct term){rank_hash(rank), rank, (uint32_t)(location.offset / GRAIN), 1};
}

static void output_check(struct job_model *model, uint64_t offset, struct term value)
{
    const struct model_rank *state = model->current;
    const struct call *call = &model->trial->calls[state->call];
    uint32_t ranks = model->trial->rank_map->ranks;
    uint64_t block = block_bytes(&call->signature);
    struct origin origin = call_origin(call, ranks, state->network.topology.rank, (uint32_t)(offset / block));
    uint64_t inputs = origin.count == 1 ? rank_hash(origin.first) : model->all_inputs;

    if (call->signature.kind == OPERATION_ALL_REDUCE_BIAS)
        inputs += rank_hash(ranks);
    if (!value.terms || value.inputs != inputs ||
        value.position != (origin.position + offset % block) / GRAIN)
        REJECT(RESULT, "the output at %#lx is made of %u terms from %#x", offset, value.terms,
               value.position * GRAIN);
    if (call->signature.kind > OPERATION_ALL_REDUCE_BIAS)
        return;

    uint32_t *order = &model->orders[state->call][offset / GRAIN];
    if (*order && *order != (value.order | 1))
        REJECT(RESULT, "the output at %#lx is combined in another order elsewhere", offset);
    *order = value.order | 1;
}

static void output_write(struct job_model *model, uint64_t offset, struct term value)
{
    const struct share *share = &model->current->shares[model->current->call];
    const struct footprint *footprint = &share->footprint;
    uint64_t grain = offset / GRAIN, in = footprint->offsets[SIDE_OUT] + offset - footprint->offsets[SIDE_IN];

    if (offset >= footprint->bytes[SIDE_OUT] || (share->delivered[grain / 8] >> grain % 8 & 1))
        REJECT(BOUNDS, "it writes outside its output, or twice, at %#lx", offset);
    share->delivered[grain / 8] |= 1 << grain % 8;
    if (share->input && in < footprint->bytes[SIDE_IN])
        node_touch(model, &share->input[in / GRAIN], true);
    output_check(model, offset, value);
}

static void grain_write(struct job_model *model, const char *address, struct term value)
{
    struct location location = place_of(model, address);

    if (location.space == SPACE_POOL) {
        pool_check_unsent(model, model->current, location.offset, model->current->clock);
        pool_touch(model, location.offset)->value = value;
    } else if (location.space == SPACE_ARENA) {
        slot_touch(model, location, true)->value = value;
    } else if (location.space == SPACE_OUT) {
        output_write(model, location.offset, value);
    } else {
        REJECT(BOUNDS, "it writes an input");
    }
}

/* Whether combining sources of these many terms, with this act, keeps the meaning of the call's operator. */
static bool operator_is_right(const struct job_model *model, const struct act *act, const struct leg *legs,
                              const struct term *values, uint32_t terms)
{
    const struct signature *signature = &model->current->task.work.signature;
    uint32_t step = model->current->route.step, ranks = model->trial->rank_map->ranks;
    bool is_float = signature->type >= TYPE_F16, first = step == ROUTE_COLLECT;

    if (step == ROUTE_DELIVER || (signature->op == REDUCE_PREMUL_SUM && !first) ||
        (signature->op == REDUCE_AVG && !is_float && terms < ranks))
        return act->op == REDUCE_SUM;
    for (uint32_t index = 0; index < act->sources; index++) {
        if (signature->op == REDUCE_PREMUL_SUM && legs[index].scalar != values[index].inputs)
            return false;
        if (signature->op == REDUCE_AVG && is_float &&
            values[index].terms != (act->population ? legs[index].scalar : 1))
            return false;
    }
    return act->op == signature->op &&
           (act->op != REDUCE_AVG || terms == (act->population ? act->population : act->sources));
}

static struct term grains_combine(struct job_model *model, const struct act *act, const struct leg *legs,
                                  uint32_t at)
{
    struct term values[MAX_LOCAL_RANKS], total = {0};
    bool garbage = false;

    for (uint32_t index = 0; index < act->sources; index++) {
        values[index] = grain_read(model, place_of(model, legs[index].source + at));
        garbage |= !values[index].terms || values[index].position != values->position;
        total = (struct term){total.inputs + values[index].inputs,
                              (uint32_t)random_mix((uint64_t)total.order << 32 | values[index].order),
                              values->position, total.terms + values[index].terms};
    }
    return garbage || !operator_is_right(model, act, legs, values, total.terms) ? (struct term){0} : total;
}

void model_move(struct job_model *model, const struct act *act)
{
    const struct model_rank *state = model->current;
    struct leg legs[MAX_LOCAL_RANKS];

    if (act->sources < 1 || act->sources > MAX_LOCAL_RANKS)
        REJECT(BOUNDS, "a move has %u sources", act->sources);
    for (uint32_t row = 0; row < act->rows; row++) {
        legs[0] = route_leg(&state->route, &state->view, row, 0);
        for (uint32_t source = 1; source < act->sources; source++)
            legs[source] = route_leg(&state->route, &state->view, row, source);
        if (legs->bytes && !legs->source)
            REJECT(BOUNDS, "a leg has no source");
        if (act->rows > 1 && legs->bytes > state->route.block_bytes)
            REJECT(BOUNDS, "one of several rows is longer than a block");
        for (uint32_t at = 0; at < legs->bytes; at += GRAIN) {
            struct term value = act->kind == ACT_COPY ? grain_read(model, place_of(model, legs->source + at))
                                                      : grains_combine(model, act, legs, at);
            if (legs->target)
                grain_write(model, legs->target + at, value);
            if (legs->published)
                grain_write(model, legs->published + at, value);
        }
    }
}

void model_send(struct job_model *model, struct model_rank *receiver, struct message *message)
{
    struct model_rank *sender = model->current;

    for (uint32_t at = 0; at < message->bytes; at += GRAIN) {
        struct grain *grain = pool_grain(model, receiver, message->to + at);
        if (grain->writer == BY_NETWORK || grain->read > sender->clock[message->receiver])
            REJECT(RACE, "a message races with its receiver at %#x", message->to + at);
        pool_check_unsent(model, receiver, message->to + at, sender->clock);
        *grain = (struct grain){.value = pool_touch(model, message->from + at)->value, .writer = BY_NETWORK};
    }
    message->next_unlanded = sender->unlanded;
    sender->unlanded = message;
}

void model_receive(struct job_model *model, struct message *message)
{
    message->received = *own_time(model->current);
    for (uint32_t at = 0; at < message->bytes; at += GRAIN) {
        struct grain *grain = pool_grain(model, model->current, message->to + at);
        grain->writer = 0;
        grain->read = message->received;
    }
}
