/* Opens and closes registries, and does the chores that concern all of a process's. */
#include <stdlib.h>

#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/device_window.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/error.h"

/* Nothing announces the end of a kernel, so retired regions are polled for. */
enum { RETIRED_POLL_MS = 5 };

/* Taken before any registry's own lock. */
static pthread_mutex_t registries_lock = PTHREAD_MUTEX_INITIALIZER;
static struct registry *registries;

static const struct region_handlers handlers = {
    .import = import_open, .drop = import_drop, .linked = region_linked, .refused = region_refused};

static int registries_sweep(void)
{
    bool again = false;

    pthread_mutex_lock(&registries_lock);
    for (struct registry *registry = registries; registry; registry = registry->next) {
        again |= revoked_sweep(registry);
        pthread_mutex_lock(&registry->lock);
        captures_sweep(registry);
        again |= region_withdraw_retired(registry);
        pthread_mutex_unlock(&registry->lock);
    }
    pthread_mutex_unlock(&registries_lock);
    return again ? RETIRED_POLL_MS : -1;
}

void registries_tend(void)
{
    static struct service_task task = {.run = registries_sweep};

    (void)service_wake(&task); /* cannot fail once a member has joined */
}

/* A region overlaps the memory if it begins by its last byte and ends after its first. */
static void registries_on_free(void *memory, size_t size)
{
    uint64_t first = (uintptr_t)memory, last = first + size - 1;

    pthread_mutex_lock(&registries_lock);
    for (struct registry *registry = registries; registry; registry = registry->next) {
        struct region *revoked = NULL;
        pthread_mutex_lock(&registry->lock);
        for (struct region *region; (region = region_find(registry, last, first + 1));)
            region_expire(registry, region);
        captures_revoke(registry, NULL, first, first + size, &revoked);
        pthread_mutex_unlock(&registry->lock);
        revoked_finish(registry, revoked);
    }
    pthread_mutex_unlock(&registries_lock);
}

/* A forked child leaves its parent's registries alone. Their locks may be held by threads that it lacks. */
static void registries_disown(void)
{
    registries_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    registries = NULL;
}

static void hooks_install(void)
{
    pthread_atfork(NULL, NULL, registries_disown);
    heap_on_free(registries_on_free);
}

static bool setup_has_co_rank(const struct registry_setup *setup)
{
    uint64_t process = member_peer(setup->member, setup->job_rank)->process;
    uint32_t count = 0;

    for (uint32_t rank = 0; rank < setup->ranks; rank++)
        count += member_peer(setup->member, setup->local_to_rank[rank])->process == process;
    return count > 1;
}

ncclResult_t registry_open(const struct registry_setup *setup, struct registry **registry)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, hooks_install);
    TRY(device_windows_prepare(setup->device));
    struct registry *made = malloc(sizeof(*made));

    if (!made)
        return error_from_errno("cannot allocate a registry");
    *made = (struct registry){
        .setup = *setup,
        .watches_captures =
            setup->device->is_gpu && (setup->net_context || (setup->ranks > 1 && !setup->no_peer_access)),
        .has_co_rank = setup_has_co_rank(setup),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .answered = PTHREAD_COND_INITIALIZER,
    };
    if (made->has_co_rank)
        deferred_free_count(DEFERRED_FREE_SAME_PROCESS_RANKS, 1);
    ncclResult_t result = regions_open(setup->member, setup->table_fd, &handlers, made);
    if (result != ncclSuccess) {
        regions_close(setup->member);
        registry_free(made);
        return result;
    }

    pthread_mutex_lock(&registries_lock);
    made->next = registries;
    registries = made;
    pthread_mutex_unlock(&registries_lock);
    *registry = made;
    return ncclSuccess;
}

/* Nothing is withdrawn: an operation may be in flight, and peers learn from the daemon that this rank left.
 */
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
    regions_close(registry->setup.member);

    pthread_mutex_lock(&registry->lock);
    handles_free(registry);
    captures_sweep(registry);
    region_free_all(registry);
    pthread_mutex_unlock(&registry->lock);
}

void registry_free(struct registry *registry)
{
    if (!registry)
        return;
    if (registry->has_co_rank)
        deferred_free_count(DEFERRED_FREE_SAME_PROCESS_RANKS, -1);
    imports_free(registry);
    for (struct device_window *record; (record = registry->records);) {
        registry->records = record->next;
        device_window_free(record);
    }
    pthread_cond_destroy(&registry->answered);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}
