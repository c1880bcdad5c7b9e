/*
 * Initializes a communicator:
 *
 * 1. join the other ranks through the daemon;
 * 2. all-gather each rank's device and settings, and derive one tuning and one access policy from them;
 * 3. find the node's links, allocate and map the arenas, then open the network, the registry and the engine
 * (resources.c);
 * 4. all-gather the outcome, so that init succeeds on every rank or on none, and all select algorithms alike.
 */
#include "libclient/init/init.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "ipc/table.h"
#include "libclient/comm/failure.h"
#include "libclient/devcomm/devcomm.h"
#include "libclient/exec/gpu_share.h"
#include "libclient/init/error_watchdog.h"
#include "libclient/init/transport_choice.h"
#include "libclient/reg/net_registration.h"
#include "libclient/reg/registry.h"
#include "libclient/rma/gin_settings.h"
#include "libclient/rma/rma.h"
#include "libclient/rma/window_register.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/gpu.h"

/* The most staging memory that stays in a GPU's cache beside the user's buffers. */
enum { CACHED_STAGING_BYTES = 16 << 20 };

/* What each rank tells the others. `arena_version` must stay first, so that other releases can check it. */
struct rank_info {
    uint32_t arena_version;
    char backend[8], arch[TUNING_NAME_BYTES];
    unsigned char uuid[DEVICE_UUID_BYTES];
    uint32_t multiprocessors;
    uint32_t gpu_sharers; /* in the parent */
    uint8_t p2p_level;
    bool forbids_peer_access, requires_peer_access, forbids_gin, takes_turns;
    char windows_off_by[24]; /* a setting's name, or empty */
    struct transport_offer network;
    struct tuning tuning;
};

static_assert(sizeof(struct rank_info) <= LIMIT_ALLGATHER_SMALL_ITEM_BYTES, "it fits in any communicator");

/* What each rank tells the others once it is set up. */
struct rank_outcome {
    uint64_t selection_hash;
    bool peer_access;
};

/* Leaves the communicator, so that no peer waits for this rank. */
static void comm_leave(struct ncclComm *comm, bool aborted)
{
    error_watchdog_remove(comm);
    pthread_mutex_lock(&comm->lock);
    struct member *member = comm->member;
    comm->member = NULL;
    pthread_mutex_unlock(&comm->lock);
    if (!member)
        return;

    struct net_resources *net = comm->resources ? comm->resources->net : NULL;
    if (!aborted && net && net_resources_have_sends(net))
        network_confirm_daemon(member); /* only it has them from here on */
    network_close(member, aborted);     /* first, or a late put would fail on a removed key */
    rma_close(comm->rma);
    registry_close(comm->registry);
    if (net)
        net_deregister(net->net_reg);
    member_free(member, aborted);
}

static void comm_destroy(struct ncclComm *comm)
{
    if (comm->engine)
        comm_drain(comm);
    comm_leave(comm, comm->aborted);
    devcomms_close(comm);
    if (comm->engine)
        comm->engines->close(comm->engine, resources_release, comm->resources);
    else
        resources_release(comm->resources);
}

ncclResult_t comm_new(const struct comm_config *config, struct ncclComm **made)
{
    struct ncclComm *comm = comm_alloc(config, comm_destroy);
    if (!comm)
        return error_from_errno("cannot allocate a communicator");

    ncclResult_t result = member_new(&comm->member);
    if (result != ncclSuccess || !(comm->resources = malloc(sizeof *comm->resources))) {
        if (result == ncclSuccess)
            result = error_from_errno("cannot allocate a communicator");
        comm_release(comm);
        return result;
    }
    comm->status = member_take_status(comm->member);
    *comm->resources = (struct comm_resources){
        .refs = 1,
        .release = resources_release,
        .status = {.address = comm->status, .size = STATUS_PAGE_BYTES},
        .regions_fd = -1,
    };
    *made = comm;
    return ncclSuccess;
}

static void rank_info_make(const struct ncclComm *comm, struct rank_info *own)
{
    const struct device *device = comm->device;

    own->arena_version = ARENA_VERSION;
    snprintf(own->backend, sizeof own->backend, "%s", device->backend);
    snprintf(own->arch, sizeof own->arch, "%s", device->arch);
    memcpy(own->uuid, device->uuid, sizeof own->uuid);
    own->multiprocessors = (uint32_t)device->multiprocessors;
    own->gpu_sharers = comm->gpu_sharers;
    own->p2p_level = (uint8_t)setting_int(SETTING_NCCL_P2P_LEVEL);
    own->forbids_peer_access = setting_int(SETTING_NCCL_P2P_DISABLE) || own->p2p_level == P2P_LEVEL_LOC;
    own->requires_peer_access = setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_P2P;
    own->forbids_gin = gin_disabled_reason();
    own->takes_turns = device->takes_turns;
    if (windows_disabled_by())
        snprintf(own->windows_off_by, sizeof own->windows_off_by, "%s", windows_disabled_by());

    own->tuning = device->is_gpu ? tuning_for_gpu(device->arch) : tuning_cpu;
    own->tuning.min_blocks = (uint32_t)comm->config.min_blocks;
    own->tuning.sizes_may_differ = (uint32_t)setting_int(SETTING_FERRY_ALLOW_SIZE_MISMATCH);
    own->tuning.partial_sums = (uint32_t)setting_int(SETTING_FERRY_PARTIAL_SUMS);
    own->tuning.rows_choose_protocol = !setting_is_set(SETTING_FERRY_PACKET_BYTES);
    if (setting_is_set(SETTING_FERRY_PACKET_BYTES))
        own->tuning.ll_message_bytes = (uint32_t)setting_int(SETTING_FERRY_PACKET_BYTES);
    if (own->tuning.channels > (uint32_t)comm->config.max_blocks)
        own->tuning.channels = (uint32_t)comm->config.max_blocks;
    if (setting_is_set(SETTING_FERRY_ZERO_COPY_WAIT))
        own->tuning.registered_wait_us = (uint32_t)setting_int(SETTING_FERRY_ZERO_COPY_WAIT) * 1000;
    stream_tuning_offer(comm, &own->tuning);
}

static const struct rank_info *rank_info_of(const struct allgather *all, int rank)
{
    return allgather_item(all, rank)->data;
}

static ncclResult_t rank_info_check(const struct ncclComm *comm, const struct allgather *all, int rank)
{
    const struct rank_info *own = rank_info_of(all, comm->rank), *theirs = rank_info_of(all, rank);

    if (allgather_item(all, rank)->size != sizeof *own || theirs->arena_version != ARENA_VERSION)
        return error_set(ncclInvalidUsage, "%s and %s run releases of Ferry that cannot work together",
                         rank_label(comm, comm->rank).text, rank_label(comm, rank).text);
    if (strcmp(theirs->backend, own->backend) != 0)
        return error_set(ncclInvalidUsage, "%s uses the %s back end and %s uses %s; set FERRY_BACKEND alike",
                         rank_label(comm, comm->rank).text, own->backend, rank_label(comm, rank).text,
                         theirs->backend);
    return ncclSuccess;
}

static uint64_t gpu_key(const struct allgather *all, int rank)
{
    return hash_bytes(0, rank_info_of(all, rank)->uuid, DEVICE_UUID_BYTES);
}

/* Returns, for the caller to free, how many ranks are on each rank's GPU. NULL if memory is short. */
static uint32_t *sharers_count(const struct ncclComm *comm, const struct allgather *all)
{
    uint32_t *counts = calloc((size_t)comm->ranks, sizeof *counts);
    struct table by_gpu = {0}; /* the count of the GPU's first rank */

    for (int rank = 0; counts && rank < comm->ranks; rank++) {
        uint32_t *count = table_find(&by_gpu, gpu_key(all, rank));
        if (count || table_add(&by_gpu, gpu_key(all, rank), count = &counts[rank])) {
            ++*count;
        } else {
            free(counts);
            counts = NULL;
        }
    }
    for (int rank = 0; counts && rank < comm->ranks; rank++)
        counts[rank] = *(const uint32_t *)table_find(&by_gpu, gpu_key(all, rank));
    table_free(&by_gpu);
    return counts;
}

/* A child's kernels run concurrently with its siblings', so the parent's count applies if it is higher. */
static uint32_t sharers_of(const struct allgather *all, const uint32_t *counts, int rank)
{
    return MAX(counts[rank], rank_info_of(all, rank)->gpu_sharers);
}

static void sharing_warn(const struct ncclComm *comm, const struct allgather *all, uint32_t sharers)
{
    static atomic_bool warned;
    int first = 0;
    bool inherited = rank_info_of(all, comm->rank)->gpu_sharers > 1;

    while (gpu_key(all, first) != gpu_key(all, comm->rank))
        first++;
    if (sharers > 1 && !inherited && first == comm->rank && !atomic_exchange(&warned, true))
        log_always("%u ranks share the GPU at %s. That works, but if it is not meant, have each rank select "
                   "its own device before init.",
                   sharers, comm->device->bus_id);
}

/* Every field of a tuning is an upper bound, so the minimum over ranks suits them all. */
static void tuning_lower(struct tuning *tuning, const struct tuning *other)
{
    uint32_t ours[sizeof *tuning / sizeof(uint32_t)], theirs[sizeof *tuning / sizeof(uint32_t)];

    memcpy(ours, tuning, sizeof ours);
    memcpy(theirs, other, sizeof theirs);
    for (size_t index = 0; index < sizeof ours / sizeof *ours; index++)
        if (theirs[index] < ours[index])
            ours[index] = theirs[index];
    memcpy(tuning, ours, sizeof ours);
}

/* Ranks on one GPU divide its multiprocessors and its cache. All their blocks must be resident at once, and
 * must leave room for a second communicator unless the application asked for more blocks. */
static struct tuning tuning_of(const struct ncclComm *comm, const struct allgather *all,
                               const uint32_t *counts, int rank)
{
    const struct rank_info *info = rank_info_of(all, rank);
    struct tuning tuning = info->tuning;
    uint32_t sharers = sharers_of(all, counts, rank);

    tuning.room = info->multiprocessors / sharers;
    tuning.channels = MIN(tuning.channels, gpu_share_blocks(tuning.room, tuning.min_blocks));
    if (comm->device->is_gpu)
        tuning.staging_bytes =
            MIN(tuning.staging_bytes, CACHED_STAGING_BYTES / (2 * tuning.channels * sharers));
    return tuning;
}

/* For one node. The threads of one process do not take turns. */
static bool ranks_take_turns(const struct ncclComm *comm, const struct allgather *all)
{
    for (int rank = 0; rank < comm->ranks; rank++)
        for (int other = 0; other < rank && rank_info_of(all, rank)->takes_turns; other++)
            if (gpu_key(all, rank) == gpu_key(all, other) &&
                member_peer(comm->member, rank)->process != member_peer(comm->member, other)->process)
                return true;
    return false;
}

static ncclResult_t rank_infos_reconcile(struct ncclComm *comm, const struct allgather *all,
                                         struct tuning *tuning, struct access_policy *policy)
{
    for (int rank = 0; rank < comm->ranks; rank++)
        TRY(rank_info_check(comm, all, rank));

    *policy = (struct access_policy){.forbidden_by = -1, .level = P2P_LEVEL_SYS, .gin_off_by = -1};
    TRY(transport_offers_reconcile(comm, all, offsetof(struct rank_info, network), &policy->transports));
    uint32_t *counts = sharers_count(comm, all);
    if (!counts)
        return error_from_errno("cannot allocate a table of %d ranks", comm->ranks);
    *tuning = tuning_of(comm, all, counts, 0);
    for (int rank = comm->ranks - 1; rank >= 0; rank--) {
        struct tuning theirs = tuning_of(comm, all, counts, rank);
        tuning_lower(tuning, &theirs);
        policy->required |= rank_info_of(all, rank)->requires_peer_access;
        if (rank_info_of(all, rank)->forbids_peer_access)
            policy->forbidden_by = rank;
        if (rank_info_of(all, rank)->p2p_level <= policy->level) {
            policy->level = rank_info_of(all, rank)->p2p_level;
            policy->level_set_by = rank;
        }
        if (rank_info_of(all, rank)->forbids_gin)
            policy->gin_off_by = rank;
        if (rank_info_of(all, rank)->windows_off_by[0])
            snprintf(comm->windows_off, sizeof comm->windows_off, "%s is 0 on rank %d",
                     rank_info_of(all, rank)->windows_off_by, rank);
    }
    for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
        policy->several_gpus |= memcmp(rank_info_of(all, comm->local_to_rank[peer])->uuid, comm->device->uuid,
                                       DEVICE_UUID_BYTES) != 0;
    if (!tuning->run_at_once ||
        (tuning->streams_may_wait && member_nodes(comm->member) == 1 && ranks_take_turns(comm, all)))
        stream_tuning_take_turns(tuning);
    comm->gpu_sharers = sharers_of(all, counts, comm->rank);
    if (comm->device->is_gpu)
        sharing_warn(comm, all, counts[comm->rank]);
    free(counts);
    return ncclSuccess;
}

ncclResult_t comm_join(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result)
{
    const struct device *device = comm->device;
    bool on_gpu = device && device->is_gpu;
    struct member_info info = {
        .backend = device ? device->backend : NULL,
        .device = on_gpu ? device->ordinal : -1,
        .bus_id = on_gpu ? device->bus_id : NULL,
        .name = comm->config.name[0] ? comm->config.name : NULL,
    };
    char text[ERROR_BYTES];
    snprintf(text, sizeof text, "%s", error_text());

    ncclResult_t joined = member_join(comm->member, id, comm->rank, comm->ranks, &info);
    if (result != ncclSuccess) {
        error_repeat(result, text);
        return joined == ncclSuccess ? bootstrap_allgather(comm, result, NULL, NULL) : result;
    }
    TRY(joined);

    const struct member_peer *own = member_peer(comm->member, comm->rank);
    static_assert(LIMIT_LOCAL_RANKS == MAX_LOCAL_RANKS, "the daemon admits no more than an arena serves");
    comm->local_rank = (uint32_t)own->local_rank;
    for (int rank = 0; rank < comm->ranks; rank++)
        if (member_peer(comm->member, rank)->node == own->node)
            comm->local_to_rank[comm->local_ranks++] = rank;
    return ncclSuccess;
}

static const struct rank_outcome *rank_outcome_of(const struct allgather *all, int rank)
{
    return allgather_item(all, rank)->data;
}

/* The greatest common divisor of the runs of consecutive ranks that can map each other's memory. */
static int lsa_size_of(const struct ncclComm *comm, const struct allgather *outcomes)
{
    int size = comm->ranks;

    for (int rank = 1; rank < comm->ranks; rank++) {
        if (member_peer(comm->member, rank)->node == member_peer(comm->member, rank - 1)->node &&
            rank_outcome_of(outcomes, rank)->peer_access)
            continue;
        for (int other = rank, rest; other; size = other, other = rest)
            rest = size % other;
    }
    return size;
}

static ncclResult_t rank_outcomes_share(struct ncclComm *comm, ncclResult_t result)
{
    struct rank_outcome own;
    struct allgather *all;
    uint64_t hashes[LIMIT_LOCAL_RANKS];

    memset(&own, 0, sizeof own);
    own.selection_hash = selection_hash(&comm->resources->planner.selection);
    own.peer_access = !comm->resources->no_peer_access[0];
    TRY(bootstrap_allgather(comm, result, &(struct allgather_item){.data = &own, .size = sizeof own}, &all));
    comm->lsa_size = lsa_size_of(comm, all);
    for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
        hashes[peer] = rank_outcome_of(all, comm->local_to_rank[peer])->selection_hash;
    allgather_free(all);
    return comm->network ? ncclSuccess : selections_compare(comm, hashes);
}

static ncclResult_t comm_set_up(struct ncclComm *comm)
{
    struct rank_info own;
    struct allgather *all;
    struct tuning tuning;
    struct access_policy policy;
    char arch[TUNING_NAME_BYTES];

    memset(&own, 0, sizeof own);
    rank_info_make(comm, &own);
    runtime_note_libraries();
    ncclResult_t result = transport_offer_make(comm, &own.network);
    TRY(bootstrap_allgather(comm, result, &(struct allgather_item){.data = &own, .size = sizeof own}, &all));
    result = rank_infos_reconcile(comm, all, &tuning, &policy);
    if (result == ncclSuccess)
        memcpy(arch, rank_info_of(all, comm->local_to_rank[0])->arch, sizeof arch);
    allgather_free(all);
    TRY(result);

    result = resources_connect(comm, &tuning, &policy);
    if (result == ncclSuccess)
        result = selection_set_up(comm, arch);
    if (result == ncclSuccess)
        result = resources_start(comm, &policy);
    return rank_outcomes_share(comm, result);
}

static void comm_log_init(const struct ncclComm *comm, double joining, double setting_up)
{
    const struct device *device = comm->device;

    log_info(LOG_INIT, "comm %p rank %d nranks %d commId %s backend %s device %d (%s%s%s) - Init COMPLETE",
             (const void *)comm, comm->rank, comm->ranks, member_comm_id(comm->member), device->backend,
             device->ordinal, device->arch, device->is_gpu ? " at " : "", device->bus_id);
    log_info(LOG_INIT,
             "comm %p channels %u, arena %u KiB, LL up to %u bytes; joined in %.1f ms, set up in %.1f ms",
             (const void *)comm, comm->planner->tuning.channels, comm->planner->layout.bytes / 1024,
             comm->planner->tuning.ll_message_bytes, joining, setting_up);
    if (comm->config.min_blocks > 1 || comm->config.max_blocks < INT_MAX)
        log_info(LOG_INIT, "comm %p asks for from %d to %d thread blocks", (const void *)comm,
                 comm->config.min_blocks, comm->config.max_blocks);
    links_log(comm);
    if (device->is_gpu)
        gpu_kernels_log(device);
}

ncclResult_t comm_init(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result)
{
    int64_t start = monotonic_ns();
    member_warning_start(comm->member, "init");
    result = comm_join(comm, id, result);
    int64_t joined = monotonic_ns();
    if (result == ncclSuccess)
        result = comm_set_up(comm);
    member_warning_stop(comm->member);
    if (result != ncclSuccess) {
        comm_leave(comm, true);
        return result;
    }
    comm_log_init(comm, (double)(joined - start) / 1e6, (double)(monotonic_ns() - joined) / 1e6);
    error_watchdog_add(comm);
    comm->state = COMM_ACTIVE;
    return ncclSuccess;
}
