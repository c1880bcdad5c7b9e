/*
 * A member's access to the network, which the daemon owns. The rank or its kernels post work queue entries
 * (WQEs) to queues in shared memory, and the daemon executes them.
 *
 * All calls are thread-safe, but none may race with network_close(). They wait only for the local daemon. If
 * it is lost, the next one resumes the queues. If none comes in time, they fail and the error word is set.
 */
#pragma once

#include "ipc/queue.h"
#include "ipc/settings.h"
#include "ipc/transports.h"
#include "libclient/rpc/member.h"

struct network_info {
    enum transport_kind transport; /* for messages; test the capabilities instead */
    bool between_nodes, rdma;      /* TRANSPORT_CAP_REMOTE and TRANSPORT_CAP_RDMA */
    bool reaches_gpu;              /* this rank's NIC takes MEMORY_DMABUF */
    enum path_level gpu_path;      /* its distance from the GPU, or PATH_LEVEL_NONE if unknown */
    char nic[LIMIT_NAME_BYTES];    /* this rank's, or its network interface; empty on one node */
    char provider[LIMIT_NAME_BYTES];
    uint32_t megabits; /* per second, or 0 if unknown */
};

/*
 * Asks which transports this rank can use, given its settings and its GPU: a bit for each transport_kind.
 * `traffic_class` is the config's, and `demand` the only kind to try; either may be negative.
 */
ncclResult_t network_probe(struct member *member, int traffic_class, int demand, uint32_t *transports);

/* Why the probe left out RDMA. `lack` is 0 if it did not; ENODEV if no NIC is there or wanted; ENXIO if
 * the rank's filter matches none; or another errno value. */
const char *network_probe_reason(const struct member *member, int *lack);

/* Opens a joined member's network, once. `transports` is the AND of all ranks' probes. On one node it is
 * ignored, and no probe is needed. */
ncclResult_t network_open(struct member *member, uint32_t transports, struct network_info *info);

/* As network_open() gave it. */
enum path_level network_gpu_path(const struct member *member);

/* Waits for posted WQEs to complete, as network_close() does. */
void network_drain(struct member *member);

/* Waits, for FERRY_RESTART_TIMEOUT at a time, until a daemon that has the member's keys has answered. */
void network_confirm_daemon(struct member *member);

/*
 * Closes the member's queues and removes its keys. Without `aborted`, it first waits for posted WQEs to
 * complete. With it, the daemon finishes only those on the library's own memory. Later puts and signals to
 * this rank complete without effect, or fail if it aborted, and no callback runs. member_free() calls this
 * too. It does nothing if the network is not open.
 */
void network_close(struct member *member, bool aborted);

/*
 * Stops the daemon from accessing the application's memory on behalf of other nodes. Links with such accesses
 * in flight are closed, and the ranks at their other ends get the error `word`, which must hold a
 * communicator rank, with `details` (or NULL). If `waits`, this blocks until the daemon confirms, without a
 * timeout; the service thread must not wait.
 */
void network_revoke_access(struct member *member, uint64_t word, const char *details, bool waits);

/* Queues. A member may have LIMIT_RANK_QUEUES. WQEs are ordered within a queue, not between queues. */

struct net_queue;

/*
 * The caller may supply the page, so as to pin it for the GPU. `fd` is then a memfd sealed with
 * F_SEAL_SHRINK, whose first QUEUE_BYTES are zeros and stay mapped at `page` until queue_close(). With -1 and
 * NULL a page is allocated. `polled` means that WQEs may be posted without queue_ring(), as kernels do.
 */
ncclResult_t queue_open(struct member *member, int fd, struct queue_page *page, bool polled,
                        struct net_queue **queue);
struct queue_page *queue_page(const struct net_queue *queue);

/* Call it after posting WQEs, or launching a kernel that will. No system call unless the daemon sleeps. */
void queue_ring(struct net_queue *queue);

/* WQEs that have not completed may or may not take effect. Never waits. */
void queue_close(struct net_queue *queue);

/* Reports the queue's failure, if it has one. An invalid WQE gives ncclInvalidArgument. */
ncclResult_t queue_report(const struct net_queue *queue);
