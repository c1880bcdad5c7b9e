/* Kernels cannot notify the host, so poll each communicator's error word every FERRY_ERROR_GRACE / 8. */
#include "libclient/init/error_watchdog.h"

#include <stdlib.h>
#include <sys/param.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "libclient/comm/failure.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/runtime.h"

enum { LEAST_PERIOD_MILLISECONDS = 10, LOST_TRAP_MILLISECONDS = 5000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ncclComm *watched;
FORK_RESET(lock);
FORK_RESET(watched);

/* Faulting the stream may end the process, so warn halfway through the grace. Returns true if it did. */
static bool comm_warn(struct ncclComm *comm, int64_t grace)
{
    uint64_t word = __atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE);
    if (!word || __atomic_load_n(&comm->status->error_seen, __ATOMIC_RELAXED) ||
        (comm->engines->idle(comm->engine) && !__atomic_load_n(&comm->status->held, __ATOMIC_RELAXED)))
        return false;
    if (!comm->unacked_since)
        comm->unacked_since = monotonic_ms();
    if (monotonic_ms() - comm->unacked_since < grace / 2)
        return false;

    char text[ERROR_BYTES];
    failure_revoke_access(comm, false);
    failure_describe(comm, word, text);
    log_always(
        "an operation of rank %d has failed: %s. Its stream is faulted after FERRY_ERROR_GRACE, unless "
        "the communicator is aborted, or a thread that runs its operations calls ncclCommGetAsyncError.",
        comm->rank, text);
    return true;
}

/*
 * When processes that share a GPU trap at about the same time, NVIDIA's driver can fail to report one of the
 * traps. That process's streams then neither finish nor fail, and no call can recover them.
 */
static void comm_check_trap(struct ncclComm *comm)
{
    if (!__atomic_load_n(&comm->status->trapped, __ATOMIC_RELAXED) || comm->engines->idle(comm->engine))
        return;
    if (!comm->trapped_since)
        comm->trapped_since = monotonic_ms();
    if (monotonic_ms() - comm->trapped_since < LOST_TRAP_MILLISECONDS)
        return;
    log_always(
        "rank %d has faulted its stream, but the GPU's driver has not reported that; ending the process",
        comm->rank);
    abort();
}

static int watchdog_poll(void)
{
    int64_t grace = setting_int(SETTING_FERRY_ERROR_GRACE);

    pthread_mutex_lock(&lock);
    for (struct ncclComm *comm = watched; comm; comm = comm->next_watched) {
        comm->warned = comm->warned || comm_warn(comm, grace);
        comm->engines->fault_if_due(comm->engine);
        comm_check_trap(comm);
    }
    bool more = watched != NULL;
    pthread_mutex_unlock(&lock);
    return more ? (int)MAX(grace / 8, LEAST_PERIOD_MILLISECONDS) : -1;
}

void error_watchdog_add(struct ncclComm *comm)
{
    static struct service_task task = {.run = watchdog_poll};

    if (!comm->device->is_gpu)
        return;
    pthread_mutex_lock(&lock);
    comm->next_watched = watched;
    watched = comm;
    pthread_mutex_unlock(&lock);
    service_wake(&task);
}

void error_watchdog_remove(struct ncclComm *comm)
{
    pthread_mutex_lock(&lock);
    struct ncclComm **link = &watched;
    while (*link && *link != comm)
        link = &(*link)->next_watched;
    if (*link)
        *link = comm->next_watched;
    pthread_mutex_unlock(&lock);
}
