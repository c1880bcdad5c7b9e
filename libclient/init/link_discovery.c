/* Has the ranks of a node exchange what each finds out about its own GPU, which is all that a rank in a
 * container may see. */
#include "libclient/init/init.h"

#include <stdio.h>
#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/runtime/error.h"
#include "libclient/topo/gpu_probe.h"

/* A process probes each GPU once, however many communicators it makes. */
static const struct gpu_probe *probe_of(const struct device *device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct gpu_probe *probes[GPU_MAX_DEVICES];
    struct gpu_probe **slot = &probes[device->ordinal];

    pthread_mutex_lock(&lock);
    if (!*slot && (*slot = malloc(sizeof **slot)))
        gpu_probe(device, "/sys", *slot);
    const struct gpu_probe *probe = *slot;
    pthread_mutex_unlock(&lock);
    return probe;
}

ncclResult_t links_discover(struct ncclComm *comm, const struct access_policy *policy)
{
    struct links *links = &comm->resources->links;
    const struct gpu_probe *probes[LIMIT_LOCAL_RANKS];
    struct allgather *all;

    if (!policy->several_gpus) {
        links_init(links, comm->local_ranks, NULL);
        return ncclSuccess;
    }
    struct allgather_item own = {.data = probe_of(comm->device), .size = sizeof **probes};
    TRY(bootstrap_allgather_local(
        comm, own.data ? ncclSuccess : error_from_errno("cannot allocate a communicator"), &own, &all));
    for (uint32_t rank = 0; rank < comm->local_ranks; rank++)
        probes[rank] = allgather_item(all, (int)rank)->data;
    links_init(links, comm->local_ranks, probes);
    allgather_free(all);
    return ncclSuccess;
}

void links_log(const struct ncclComm *comm)
{
    const struct links *links = &comm->resources->links;
    char distances[LIMIT_LOCAL_RANKS * sizeof "NVSwitch"], ring[LIMIT_LOCAL_RANKS * sizeof "8191"];
    size_t used = 0;

    links_describe(links, comm->local_rank, distances, sizeof distances);
    for (uint32_t step = 0; step < links->ranks && used < sizeof ring; step++)
        used += (size_t)snprintf(ring + used, sizeof ring - used, "%s%d", step ? " " : "",
                                 comm->local_to_rank[links->ring[step]]);
    log_info(LOG_INIT, "comm %p rank %d links: %s; ring %s; to each local rank: %s", (const void *)comm,
             comm->rank, link_kind_names[links->kind], ring, distances);
}
