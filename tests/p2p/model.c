#include "tests/p2p/model.h"

#include <stdlib.h>
#include <string.h>

#include "libclient/algo/p2p_layout.h"
#include "tests/support/check.h"

enum {
    MAX_RANKS = 8,
    MAX_ENGINES = 4,
    MAX_GROUP = 512,
    OVERTAKING = 16,
    KEY_ANYWHERE = KEY_OF_REGION, /* its offsets are addresses */
    GUARD = 0xa5,
    /* Long enough for a send's deadline to pass, and for its sweeps to go round. */
    QUIET_ROUNDS = 1000,
};

struct call {
    struct work work;
    uint64_t number; /* among those of its queue */
    char *memory;
    bool ends_group;
};

struct rank_model {
    struct port port;
    struct port_counters counters;
    struct notice notice;
    bool executed[QUEUE_SLOTS];
    bool dead;
    uint64_t paused_until;

    struct call *calls;
    size_t call_count, first, end; /* the running group is from `first` to `end` */
    uint64_t *sent_bytes[MAX_RANKS], sends[MAX_RANKS], receives[MAX_RANKS];

    struct work works[MAX_GROUP];
    struct p2p_engine engines[MAX_ENGINES];
    enum need needs[MAX_ENGINES];
};

static struct {
    struct model_options options;
    struct random random;
    struct model_counts counts;
    uint32_t arena_bytes, pool_bytes;
    uint64_t now;
    struct rank_model ranks[MAX_RANKS];
} model;

static void *zeros_new(size_t bytes)
{
    void *memory = calloc(1, bytes);
    CHECK(memory);
    return memory;
}

/* Makes room for one more element. */
static void *array_grow(void *array, size_t count, size_t size)
{
    if (count & (count - 1))
        return array;
    void *grown = realloc(array, (count ? 2 * count : 1) * size);
    CHECK(grown);
    return grown;
}

struct random *model_open(struct model_options options)
{
    struct p2p_layout layout;

    model_close();
    CHECK(options.ranks <= MAX_RANKS && options.engines <= MAX_ENGINES);
    model.options = options;
    model.random = random_open(options.seed);
    p2p_layout_init(&layout, options.ranks, options.megabits, &model.arena_bytes, &model.pool_bytes);
    if (!options.full_size) {
        layout.slot_bytes = 1536;
        layout.eager_bytes = 48;
    }
    for (uint32_t rank = 0; rank < options.ranks; rank++) {
        struct port *port = &model.ranks[rank].port;
        *port = (struct port){
            .topology = {.ranks = options.ranks, .rank = rank},
            .layout.p2p = layout,
            .queue = zeros_new(sizeof(struct queue_page)),
            .arena = zeros_new(model.arena_bytes),
            .pool = zeros_new(model.pool_bytes),
            .status = zeros_new(STATUS_PAGE_BYTES),
            .counters = &model.ranks[rank].counters,
            .p2p = {zeros_new(p2p_state_bytes(options.ranks, MAX_GROUP)),
                    zeros_new(sizeof(struct buffered_sends))},
        };
        port->status->clock_khz = 1000;
    }
    return &model.random;
}

void model_close(void)
{
    for (struct rank_model *rank = model.ranks; rank < model.ranks + model.options.ranks; rank++) {
        for (size_t index = rank->first; index < rank->end; index++)
            free(rank->calls[index].memory);
        for (uint32_t peer = 0; peer < MAX_RANKS; peer++)
            free(rank->sent_bytes[peer]);
        free(rank->calls);
        free(rank->port.queue);
        free(rank->port.arena);
        free(rank->port.pool);
        free(rank->port.status);
        free(rank->port.p2p.counters);
        free(rank->port.p2p.buffer);
    }
    memset(&model, 0, sizeof model);
}

/* Calls. */

static void call_add(struct rank_model *rank, struct signature signature, uint64_t number, bool registered)
{
    rank->calls = array_grow(rank->calls, rank->call_count, sizeof *rank->calls);
    rank->calls[rank->call_count++] = (struct call){.work = {.signature = signature,
                                                             .remote.key = registered ? KEY_ANYWHERE : 0,
                                                             .is_remote = true,
                                                             .may_differ = model.options.sizes_may_differ},
                                                    .number = number};
    if (!model.options.sizes_may_differ)
        p2p_cut(&rank->port.layout.p2p, &rank->calls[rank->call_count - 1].work);
}

void model_send(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered)
{
    struct rank_model *own = &model.ranks[rank];

    own->sent_bytes[peer] = array_grow(own->sent_bytes[peer], own->sends[peer], sizeof bytes);
    own->sent_bytes[peer][own->sends[peer]] = bytes;
    call_add(own, (struct signature){.count = bytes, .root = peer, .kind = OPERATION_SEND},
             own->sends[peer]++, registered);
}

void model_receive(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered)
{
    struct rank_model *own = &model.ranks[rank];

    call_add(own, (struct signature){.count = bytes, .root = peer, .kind = OPERATION_RECV},
             own->receives[peer]++, registered);
}

void model_end_group(uint32_t rank)
{
    struct rank_model *own = &model.ranks[rank];

    if (own->call_count)
        own->calls[own->call_count - 1].ends_group = true;
}

static void data_fill(char *memory, uint64_t bytes, uint32_t from, uint32_t to, uint64_t number)
{
    struct random random = {random_mix((number * MAX_RANKS + from) * MAX_RANKS + to)};

    for (uint64_t at = 0; at < bytes; at += sizeof(uint64_t))
        memcpy(memory + at, &(uint64_t){random_next(&random)}, least(bytes - at, sizeof(uint64_t)));
}

static void call_begin(const struct rank_model *rank, struct call *call)
{
    const struct signature *signature = &call->work.signature;

    CHECK((call->memory = malloc(signature->count + 1)));
    memset(call->memory, GUARD, signature->count + 1);
    call->work.span = (uintptr_t)call->memory;
    if (signature->kind == OPERATION_RECV) {
        call->work.out = call->memory;
        return;
    }
    call->work.in = call->memory;
    data_fill(call->memory, signature->count, rank->port.topology.rank, signature->root, call->number);
}

static void call_end(const struct rank_model *rank, struct call *call)
{
    const struct signature *signature = &call->work.signature;
    uint32_t me = rank->port.topology.rank;

    if (signature->kind == OPERATION_RECV) {
        uint64_t sent = model.ranks[signature->root].sent_bytes[me][call->number];
        char *expected = malloc(signature->count + 1);
        CHECK(expected && (sent == signature->count || model.options.sizes_may_differ));
        memset(expected, GUARD, signature->count + 1);
        data_fill(expected, least(sent, signature->count), signature->root, me, call->number);
        CHECKF(memcmp(call->memory, expected, signature->count + 1) == 0,
               "receive %lu of rank %u from rank %u has wrong bytes", call->number, me, signature->root);
        free(expected);
    }
    memset(call->memory, 0, signature->count);
    free(call->memory);
}

/* Sorts the group's works into queues, and deals those to the engines. */
static void group_begin(struct rank_model *rank)
{
    uint32_t count = 0, queues = 0, firsts[MAX_ENGINES], *links[MAX_ENGINES];
    uint32_t engines = (uint32_t)random_between(&model.random, 1, model.options.engines);
    uint32_t channels = rank->port.layout.p2p.channels;

    do
        call_begin(rank, &rank->calls[rank->end++]);
    while (rank->end < rank->call_count && !rank->calls[rank->end - 1].ends_group);
    for (uint32_t queue = 0; queue < 2 * model.options.ranks * channels; queue++) {
        uint32_t first = count, engine = queues % engines, channel = queue % channels;
        for (const struct call *call = rank->calls + rank->first; call < rank->calls + rank->end; call++) {
            if (2 * call->work.signature.root + (call->work.signature.kind == OPERATION_RECV) !=
                    queue / channels ||
                (channel && channel >= call->work.channels))
                continue;
            CHECK(count < MAX_GROUP);
            rank->works[count] = call->work;
            rank->works[count++].first_channel = (uint8_t)channel;
        }
        if (count == first)
            continue;
        rank->works[first].queue_end = count;
        *(queues++ < engines ? &firsts[engine] : links[engine]) = first + 1;
        links[engine] = &rank->works[first].remote.next;
    }
    engines = (uint32_t)least(engines, queues);
    for (uint32_t engine = 0; engine < engines; engine++) {
        p2p_engine_start(&rank->engines[engine], &rank->port, rank->works, firsts[engine], engine, engines);
        rank->needs[engine] = NEED_TIME;
    }
}

/* Ranks. */

/* A copy is a step of its own, so other engines run before it. */
static bool engine_step(struct rank_model *rank, uint32_t index)
{
    struct p2p_engine *engine = &rank->engines[index];

    if (rank->needs[index] == NEED_NOTHING)
        return false;
    if (rank->needs[index] == NEED_MOVE) {
        memcpy(engine->operand.target, engine->operand.source, engine->operand.bytes);
        rank->needs[index] = NEED_TIME;
        return true;
    }
    engine->misses = 1;
    rank->needs[index] = p2p_engine_advance(engine, &rank->port, model.now);
    if (rank->needs[index] != NEED_TIME || !engine->misses)
        return true;
    return p2p_engine_is_lost(engine, &rank->port, &rank->notice);
}

static bool rank_step(struct rank_model *rank)
{
    bool moved = false, running = false;

    if (rank->dead || rank->notice.failure || rank->first == rank->call_count ||
        model.now < rank->paused_until)
        return false;
    if (rank->first == rank->end)
        group_begin(rank);
    for (uint32_t engine = 0; engine < MAX_ENGINES && !rank->notice.failure; engine++) {
        moved |= random_below(&model.random, 4) && engine_step(rank, engine);
        running |= rank->needs[engine] != NEED_NOTHING;
    }
    while (!running && rank->first < rank->end)
        call_end(rank, &rank->calls[rank->first++]);
    return moved;
}

/* Daemons. */

static char *key_resolve(const struct port *port, uint32_t key, uint64_t offset, uint64_t size)
{
    if (key == KEY_ANYWHERE)
        return (char *)offset;
    CHECK(key == KEY_ARENA || key == KEY_POOL || key == KEY_BUFFERED);
    CHECK(offset + size <= (key == KEY_ARENA  ? model.arena_bytes
                            : key == KEY_POOL ? model.pool_bytes
                                              : sizeof(struct buffered_sends)));
    return (key == KEY_ARENA  ? port->arena
            : key == KEY_POOL ? port->pool
                              : (char *)port->p2p.buffer) +
           offset;
}

static void wqe_execute(const struct port *own, const struct wqe *wqe)
{
    const struct port *peer = &model.ranks[wqe->peer].port;
    bool gets = wqe->op == WQE_GET;

    CHECK(wqe->peer < model.options.ranks && peer != own);
    if (wqe->size) {
        char *local = key_resolve(own, wqe->local_key, wqe->local_offset, wqe->size);
        char *remote = key_resolve(peer, wqe->remote_key, wqe->remote_offset, wqe->size);
        memcpy(gets ? local : remote, gets ? remote : local, wqe->size);
    }
    if (wqe->signal_key)
        *(uint64_t *)key_resolve(peer, wqe->signal_key, wqe->signal_offset, 8) = wqe->signal_add;
    if (wqe->local_key == KEY_ANYWHERE && wqe->remote_key == KEY_ANYWHERE)
        model.counts.zero_copy_bytes += wqe->size;
    model.counts.fetched_bytes += gets ? wqe->size : 0;
    model.counts.extents += wqe->signal_key == KEY_BUFFERED;
    model.counts.grants_taken_back += wqe->signal_add == GRANT_NONE;
}

/* Executes the oldest WQE to the peer of a random one. */
static bool queue_serve(struct rank_model *rank)
{
    struct queue_page *queue = rank->port.queue;
    uint64_t end = least(rank->counters.tickets, queue->completed + OVERTAKING), chosen = queue->completed;

    if (end == queue->completed)
        return false;
    uint32_t peer = queue->slots[random_between(&model.random, chosen, end - 1) % QUEUE_SLOTS].peer;
    while (chosen < end &&
           (rank->executed[chosen % QUEUE_SLOTS] || queue->slots[chosen % QUEUE_SLOTS].peer != peer))
        chosen++;
    chosen = chosen < end ? chosen : queue->completed;
    wqe_execute(&rank->port, &queue->slots[chosen % QUEUE_SLOTS]);
    rank->executed[chosen % QUEUE_SLOTS] = true;
    for (; rank->executed[queue->completed % QUEUE_SLOTS]; queue->completed++)
        rank->executed[queue->completed % QUEUE_SLOTS] = false;
    return true;
}

void model_run(uint64_t lateness)
{
    for (uint64_t quiet = 0; quiet < QUIET_ROUNDS + 2 * lateness; quiet++, model.now++) {
        for (struct rank_model *rank = model.ranks; rank < model.ranks + model.options.ranks; rank++) {
            if (quiet < lateness && model.now > rank->paused_until && !random_below(&model.random, 40))
                rank->paused_until = model.now + random_size(&model.random, 1, lateness);
            bool moved = rank_step(rank);
            for (uint64_t left = random_below(&model.random, 3); left > 0; left--)
                moved |= queue_serve(rank);
            quiet = moved ? 0 : quiet;
        }
    }
}

bool model_is_done(uint32_t rank)
{
    return model.ranks[rank].first == model.ranks[rank].call_count;
}

const struct notice *model_notice(uint32_t rank)
{
    return &model.ranks[rank].notice;
}

void model_kill(uint32_t rank)
{
    model.ranks[rank].dead = true;
    for (uint32_t other = 0; other < model.options.ranks; other++)
        STATUS_REMOTE_DEPARTURES(model.ranks[other].port.status)[0] |= (uint64_t)REMOTE_DIED << rank * 2;
}

uint64_t model_pages_used(uint32_t rank)
{
    const struct port *port = &model.ranks[rank].port;
    uint64_t marked = 0;

    for (uint32_t sweeps = 0; sweeps < BUFFERED_PAGES / SWEEP_MISSES + 2; sweeps++)
        buffer_sweep(port);
    for (uint32_t word = 0; word < P2P_BITMAP_WORDS; word++)
        marked += (uint64_t)__builtin_popcountll(port->p2p.counters->used[word]);
    CHECK_EQ(port->p2p.counters->used_count, marked);
    return marked;
}

struct model_counts model_counts(void)
{
    return model.counts;
}
