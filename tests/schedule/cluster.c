/* Steps ranks and their queues in random order. */
#include "tests/schedule/cluster.h"

#include <stdlib.h>
#include <string.h>

#include "ipc/queue.h"
#include "tests/support/check.h"

enum { GENERATION = 5, MOST_WORKS = 4096, OVERTAKING = 64 };

struct resident {
    struct network_planner network;
    struct planner planner;
    struct cpu_executor *executor;
    char *arenas[MAX_LOCAL_RANKS];
    char *arena, *pool;
    struct status_page *status;
    struct queue_page *queue;
    bool executed[QUEUE_SLOTS];
    uint64_t regions[REGION_ROW_WORDS(MAX_LOCAL_RANKS)];
    struct work *works;
    uint32_t work_count;
    enum cpu_progress progress;
    bool dead;
};

struct cluster {
    const struct rank_map *rank_map;
    struct random *random;
    uint64_t direct_bytes;
    struct resident residents[];
};

static void *zeros_new(size_t bytes)
{
    void *memory = calloc(1, bytes);
    CHECK(memory);
    return memory;
}

static void resident_init(struct cluster *cluster, uint32_t rank, const struct network_tuning *tuning,
                          enum partial_sums partial_sums)
{
    struct resident *resident = &cluster->residents[rank];
    struct tuning local = tuning_cpu;

    local.ll_bytes = 256;
    local.send_buffer_bytes = 4096;
    local.pair_staging_bytes = 1024;
    local.ring = 8;
    local.root_ahead_bytes = 0;
    local.partial_sums = partial_sums;
    network_planner_init(&resident->network, &resident->planner, &local, tuning, cluster->rank_map, rank);
    resident->network.layout.p2p.slot_bytes = 64;
    resident->network.layout.p2p.eager_bytes = 48;
    resident->network.arena_bytes =
        p2p_eager_offset(&resident->network.layout.p2p, cluster->rank_map->ranks, false, 0);
    resident->network.pool_bytes = p2p_slot_offset(&resident->network.layout.p2p, true, P2P_SLOTS);
    resident->arenas[cluster->rank_map->locations[rank].member] = zeros_new(resident->planner.layout.bytes);
    resident->arena = zeros_new(resident->network.arena_bytes);
    resident->pool = zeros_new(resident->network.pool_bytes);
    resident->status = zeros_new(STATUS_PAGE_BYTES);
    resident->queue = zeros_new(sizeof(struct queue_page));
    resident->works = malloc(MOST_WORKS * sizeof(struct work));
    for (uint32_t word = 1; word < REGION_ROW_WORDS(MAX_LOCAL_RANKS); word++)
        resident->regions[word] = REGION_PEER_WORD(GENERATION, 0);
}

static void resident_start(struct cluster *cluster, uint32_t rank)
{
    struct resident *resident = &cluster->residents[rank];
    const struct network_planner *network = &resident->network;
    struct port port = {.topology = network->topology,
                        .layout = network->layout,
                        .queue = resident->queue,
                        .arena = resident->arena,
                        .pool = resident->pool};

    for (uint32_t member = 0; member < resident->planner.layout.ranks; member++)
        resident->arenas[member] =
            cluster->residents[topology_member(&port.topology, port.topology.node, member)].arenas[member];
    resident->executor = cpu_executor_new(
        &(struct cpu_environment){&resident->planner.layout, resident->arenas, resident->status,
                                  resident->regions, cluster->rank_map->locations[rank].member, &port});
    CHECK(resident->executor && resident->works);
}

struct cluster *cluster_new(const struct rank_map *rank_map, struct network_tuning tuning,
                            enum partial_sums partial_sums, struct random *random)
{
    struct cluster *cluster = zeros_new(sizeof(*cluster) + rank_map->ranks * sizeof(struct resident));

    cluster->rank_map = rank_map;
    cluster->random = random;
    for (uint32_t rank = 0; rank < rank_map->ranks; rank++)
        resident_init(cluster, rank, &tuning, partial_sums);
    for (uint32_t rank = 0; rank < rank_map->ranks; rank++)
        resident_start(cluster, rank);
    return cluster;
}

void cluster_free(struct cluster *cluster)
{
    for (uint32_t rank = 0; cluster && rank < cluster->rank_map->ranks; rank++) {
        struct resident *resident = &cluster->residents[rank];
        cpu_executor_free(resident->executor);
        free(resident->arenas[cluster->rank_map->locations[rank].member]);
        planner_clear(&resident->planner);
        free(resident->arena);
        free(resident->pool);
        free(resident->status);
        free(resident->queue);
        free(resident->works);
    }
    free(cluster);
}

static uint64_t work_order(const struct work *work)
{
    if (work_family(work) == FAMILY_COLLECTIVE)
        return 1ull << 40;
    return (uint64_t)work->is_remote << 41 | (uint64_t)work->signature.root << 8 | work->signature.kind;
}

/* The key has the bits of the address that the offset lacks. */
static uint64_t net_address_of(const void *buffer)
{
    uint64_t address = (uintptr_t)buffer;
    return NET_ADDRESS(address >> 32 << 4 | address % 16, address & 0xfffffff0);
}

void cluster_add(struct cluster *cluster, uint32_t rank, struct work work, bool registered)
{
    struct resident *resident = &cluster->residents[rank];
    uint32_t place = resident->work_count++;

    CHECK(place < MOST_WORKS && resident->progress == CPU_DONE);
    network_address(&resident->network, &work);
    if (registered && work.is_remote) {
        work.remote.key = CLUSTER_KEY_ANYWHERE;
        work.span = (uintptr_t)(work.in ? work.in : work.out);
    } else if (registered) {
        work.regions[0] = work.regions[1] = (struct region_id){0, GENERATION};
    }
    CHECK(planner_plan(&resident->planner, &work, MAX_CHANNELS));
    work.direct = registered ? work.direct : 0;
    if (!signature_output_bytes(&work.signature, cluster->rank_map->ranks, rank))
        work.direct &= ~BUFFER_BIT(BUFFER_OUT);
    if (work.direct & BUFFER_BIT(BUFFER_IN))
        work.net_in = net_address_of(work.in);
    if (work.direct & BUFFER_BIT(BUFFER_OUT))
        work.net_out = net_address_of(work.out);
    for (; place > 0 && work_order(&resident->works[place - 1]) > work_order(&work); place--)
        resident->works[place] = resident->works[place - 1];
    resident->works[place] = work;
}

static void resident_launch(struct resident *resident)
{
    struct work *works = resident->works;

    for (uint32_t index = resident->work_count; index-- > 0;) {
        bool last =
            index + 1 == resident->work_count || work_order(&works[index + 1]) != work_order(&works[index]);
        works[index].queue_end = last ? index + 1 : works[index + 1].queue_end;
    }
    cpu_executor_start(resident->executor, works, resident->work_count);
    resident->work_count = 0;
    resident->progress = CPU_MOVED;
}

static char *key_resolve(const struct resident *resident, uint32_t key, uint64_t offset, uint64_t size)
{
    if (key == CLUSTER_KEY_ANYWHERE)
        return (char *)offset;
    if (key & KEY_OF_REGION)
        return (char *)(((uint64_t)(key % KEY_OF_REGION) >> 4 << 32) + key % 16 + offset);
    CHECK(key == KEY_ARENA || key == KEY_POOL);
    CHECK(offset + size <= (key == KEY_POOL ? resident->network.pool_bytes : resident->network.arena_bytes));
    return (key == KEY_POOL ? resident->pool : resident->arena) + offset;
}

static void descriptor_execute(struct cluster *cluster, const struct resident *from, const struct wqe *put)
{
    CHECK(put->op <= WQE_PUT_VALUE && put->peer < cluster->rank_map->ranks);
    const struct resident *to = &cluster->residents[put->peer];

    CHECK(to->network.topology.node != from->network.topology.node);
    memcpy(key_resolve(to, put->remote_key, put->remote_offset, put->size),
           put->op == WQE_PUT_VALUE ? (const char *)&put->local_offset
                                    : key_resolve(from, put->local_key, put->local_offset, put->size),
           put->size);
    if (put->local_key == CLUSTER_KEY_ANYWHERE && put->remote_key == CLUSTER_KEY_ANYWHERE)
        cluster->direct_bytes += put->size;
    if (put->signal_key) {
        uint64_t *word = (uint64_t *)key_resolve(to, put->signal_key, put->signal_offset, 8);
        bool is_p2p = put->signal_offset >= to->network.layout.p2p.controls; /* those are overwritten */
        CHECKF(*word == 0 || is_p2p, "the signal at %#lx of rank %u has not been cleared", put->signal_offset,
               put->peer);
        *word = put->signal_add;
    }
}

/* Executes a random one of the first descriptors, or the first that it may not overtake. */
static bool queue_serve(struct cluster *cluster, struct resident *resident)
{
    struct queue_page *queue = resident->queue;
    uint64_t end = queue->completed, chosen = queue->completed;

    while (end < queue->completed + OVERTAKING && queue->slots[end % QUEUE_SLOTS].stamp == QUEUE_STAMP(end))
        end++;
    if (end == queue->completed)
        return false;
    uint32_t peer = queue->slots[random_between(cluster->random, chosen, end - 1) % QUEUE_SLOTS].peer;
    while (chosen < end &&
           (resident->executed[chosen % QUEUE_SLOTS] || queue->slots[chosen % QUEUE_SLOTS].peer != peer))
        chosen++;
    chosen = chosen < end ? chosen : queue->completed;
    descriptor_execute(cluster, resident, &queue->slots[chosen % QUEUE_SLOTS]);
    resident->executed[chosen % QUEUE_SLOTS] = true;
    for (; resident->executed[queue->completed % QUEUE_SLOTS]; queue->completed++)
        resident->executed[queue->completed % QUEUE_SLOTS] = false;
    return true;
}

static bool resident_step(struct resident *resident)
{
    if (resident->dead || resident->progress == CPU_DONE || resident->progress == CPU_FAILED)
        return false;
    resident->progress = cpu_executor_step(resident->executor);
    return resident->progress != CPU_STUCK;
}

/* Unless `thorough`, each rank and each queue sits the round out by chance. */
static bool cluster_round(struct cluster *cluster, bool thorough)
{
    bool moved = false;

    for (uint32_t rank = 0; rank < cluster->rank_map->ranks; rank++) {
        struct resident *resident = &cluster->residents[rank];
        if (thorough || random_below(cluster->random, 3) == 0)
            moved |= resident_step(resident);
        for (uint64_t left = thorough + random_size(cluster->random, 1, 32) - 1; left > 0; left--)
            moved |= queue_serve(cluster, resident);
    }
    return moved;
}

void cluster_run(struct cluster *cluster)
{
    for (uint32_t rank = 0; rank < cluster->rank_map->ranks; rank++)
        if (cluster->residents[rank].work_count)
            resident_launch(&cluster->residents[rank]);
    while (cluster_round(cluster, false) || cluster_round(cluster, true))
        continue;
}

enum cpu_progress cluster_progress(const struct cluster *cluster, uint32_t rank)
{
    return cluster->residents[rank].progress;
}

const struct status_page *cluster_status(const struct cluster *cluster, uint32_t rank)
{
    return cluster->residents[rank].status;
}

uint64_t cluster_direct_bytes(const struct cluster *cluster)
{
    return cluster->direct_bytes;
}

void cluster_kill(struct cluster *cluster, uint32_t rank)
{
    struct rank_location own_location = cluster->rank_map->locations[rank];

    cluster->residents[rank].dead = true;
    for (uint32_t other = 0; other < cluster->rank_map->ranks; other++) {
        struct status_page *status = cluster->residents[other].status;
        if (cluster->rank_map->locations[other].node != own_location.node) {
            STATUS_REMOTE_DEPARTURES(status)[rank / 32] |= (uint64_t)REMOTE_DIED << rank % 32 * 2;
        } else {
            status->departures[own_location.member] = FAILURE_DIED;
            status->departed |= 1ull << own_location.member;
        }
    }
}
