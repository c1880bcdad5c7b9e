/* Opens and closes registries, and passes them the daemon's notifications and the process's frees. */
#include "libclient/reg/registry.h"

#include <stdlib.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/device_window.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

/* Nothing signals the end of a kernel, so the service thread polls. */
enum { SWEEP_POLL_MS = 5 };

static pthread_mutex_t registries_lock = PTHREAD_MUTEX_INITIALIZER;
static struct registry *registries;
/* A forked child leaves its parent's registries alone. Their locks may be held by threads that it lacks. */
FORK_RESET(registries_lock);
FORK_RESET(registries);

static void registry_notify(void *context, const Ferry__Notification *notification, struct frame_fds *fds)
{
    struct registry *registry = context;

    if (notification->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION) {
        import_receive(registry, notification->import_region, fds);
        return;
    }
    import_discard_received(registry);
    if (notification->body_case == FERRY__NOTIFICATION__BODY_UNIMPORT)
        import_drop(registry, notification->unimport);
    else if (notification->body_case == FERRY__NOTIFICATION__BODY_PRUNE_IMPORTS)
        imports_drop_stale(registry, notification->prune_imports);
    else if (notification->body_case == FERRY__NOTIFICATION__BODY_IMPORT_RESULT)
        region_on_reply(registry, notification->import_result);
    else
        region_on_refusal(registry, notification->region_refused);
}

static void registry_disconnected(void *registry)
{
    import_discard_received(registry);
}

/* From this message on, the daemon sends import requests. It reads the table's use counters for ferryctl. */
static bool enable_imports_send(const struct registry *registry)
{
    return connection_send(registry->setup.member->connection,
                           REQUEST(ENABLE_IMPORTS, enable_imports, registry->setup.member->number),
                           &registry->setup.table_fd, 1);
}

/* The regions go first, since peers then drop their imports of any that the new daemon lacks. */
static void registry_announce(void *context)
{
    const struct registry *registry = context;

    if (!regions_announce(registry) || !enable_imports_send(registry))
        log_warn("cannot announce the buffers of rank %d to the daemon: %m", registry->setup.rank);
}

static const struct member_handlers handlers = {
    .notify = registry_notify, .disconnected = registry_disconnected, .announce = registry_announce};

uint64_t registry_daemon_epoch(const struct registry *registry)
{
    pthread_mutex_lock(&session.lock);
    uint64_t epoch = registry->setup.member->connection->epoch;
    pthread_mutex_unlock(&session.lock);
    return epoch;
}

static int registries_sweep(void)
{
    bool again = false;

    pthread_mutex_lock(&registries_lock);
    for (struct registry *registry = registries; registry; registry = registry->next) {
        again |= revoked_sweep(registry);
        pthread_mutex_lock(&registry->lock);
        graphs_sweep(registry);
        again |= regions_remove_retired(registry);
        pthread_mutex_unlock(&registry->lock);
    }
    pthread_mutex_unlock(&registries_lock);
    return again ? SWEEP_POLL_MS : -1;
}

void registries_wake_sweep(void)
{
    static struct service_task task = {.run = registries_sweep};

    (void)service_wake(&task); /* cannot fail once a member has joined */
}

/* For ncclMemFree(). A region overlaps the memory if it begins by its last byte and ends after its first. */
static void registries_on_free(void *memory, size_t size)
{
    uint64_t first = (uintptr_t)memory, last = first + size - 1;

    pthread_mutex_lock(&registries_lock);
    for (struct registry *registry = registries; registry; registry = registry->next) {
        struct region *revoked = NULL;
        pthread_mutex_lock(&registry->lock);
        for (struct region *region; (region = region_find(registry, last, first + 1));)
            handle_invalidate_region(registry, region);
        graphs_revoke(registry, NULL, first, first + size, &revoked);
        pthread_mutex_unlock(&registry->lock);
        revoked_finish(registry, revoked);
    }
    pthread_mutex_unlock(&registries_lock);
}

static void hooks_install(void)
{
    heap_on_free(registries_on_free);
}

static bool has_same_process_rank(const struct registry_setup *setup)
{
    uint64_t process = member_peer(setup->member, setup->rank)->process;
    uint32_t count = 0;

    for (uint32_t rank = 0; rank < setup->local_ranks; rank++)
        count += member_peer(setup->member, setup->local_to_rank[rank])->process == process;
    return count > 1;
}

ncclResult_t registry_open(const struct registry_setup *setup, struct registry **opened)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, hooks_install);
    TRY(device_windows_prepare(setup->device));
    struct registry *registry = malloc(sizeof *registry);
    if (!registry)
        return error_from_errno("cannot allocate a registry");
    *registry = (struct registry){
        .setup = *setup,
        .registers_in_graphs =
            setup->device->is_gpu && (setup->net_context || registry_setup_has_readers(setup)),
        .has_same_process_rank = has_same_process_rank(setup),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .replied = PTHREAD_COND_INITIALIZER,
    };
    if (registry->has_same_process_rank)
        deferred_free_count(DEFERRED_FREE_SAME_PROCESS_RANKS, 1);

    ncclResult_t result = ncclSuccess;
    pthread_mutex_lock(&session.lock);
    if (enable_imports_send(registry))
        member_set_handlers(setup->member, &handlers, registry);
    else
        result = error_from_errno("cannot send the daemon the table of registered buffers");
    pthread_mutex_unlock(&session.lock);
    if (result != ncclSuccess) {
        registry_free(registry);
        return result;
    }

    pthread_mutex_lock(&registries_lock);
    registry->next = registries;
    registries = registry;
    pthread_mutex_unlock(&registries_lock);
    *opened = registry;
    return ncclSuccess;
}

/* An operation may be in flight, so peers keep their mappings. The daemon tells them that this rank left. */
void registry_close(struct registry *registry)
{
    if (!registry)
        return;

    pthread_mutex_lock(&registries_lock);
    struct registry **link = &registries;
    while (*link != registry)
        link = &(*link)->next;
    *link = registry->next;
    pthread_mutex_unlock(&registries_lock);

    pthread_mutex_lock(&registry->lock);
    registry->closing = true;
    pthread_mutex_unlock(&registry->lock);
    member_clear_handlers(registry->setup.member);
    import_discard_received(registry);

    pthread_mutex_lock(&registry->lock);
    handles_free(registry);
    graphs_sweep(registry);
    regions_remove_retired(registry);
    free(registry->rows);
    pthread_mutex_unlock(&registry->lock);
}

void registry_free(struct registry *registry)
{
    if (!registry)
        return;
    if (registry->has_same_process_rank)
        deferred_free_count(DEFERRED_FREE_SAME_PROCESS_RANKS, -1);
    imports_free(registry);
    for (struct device_window *window; (window = registry->closed_windows);) {
        registry->closed_windows = window->next;
        device_window_free(window);
    }
    pthread_cond_destroy(&registry->replied);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}
