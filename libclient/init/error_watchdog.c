/* Kernels cannot notify the host, so poll each communicator's error word every FERRY_ERROR_GRACE / 8. */
#include "libclient/init/error_watchdog.h"

#include "ipc/fork.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "libclient/comm/failure.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/runtime.h"

enum { LEAST_PERIOD_MILLISECONDS = 10 };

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

static int watchdog_poll(void)
{
    int64_t grace = setting_int(SETTING_FERRY_ERROR_GRACE);

    pthread_mutex_lock(&lock);
    for (struct ncclComm **link = &watched; *link;) {
        if (comm_warn(*link, grace))
            *link = (*link)->next_watched;
        else
            link = &(*link)->next_watched;
    }
    bool more = watched != NULL;
    pthread_mutex_unlock(&lock);
    if (!more)
        return -1;
    return grace / 8 > LEAST_PERIOD_MILLISECONDS ? (int)(grace / 8) : LEAST_PERIOD_MILLISECONDS;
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
