/*
 * A member's side of the daemon's GIN engine: its queues, and the memory that descriptors may name.
 *
 * Any thread may make any call, but none may race with network_close(). Calls wait for the local daemon at
 * most. If that is lost, each queue of a communicator that spans nodes fails, and the error word is set.
 */
#pragma once

#include "ipc/queue.h"
#include "libclient/rpc/member.h"

struct network_info {
    enum transport_kind transport; /* between nodes; TRANSPORT_LOCAL if there is only one */
    bool reaches_gpu;              /* this rank's NIC takes MEMORY_DMABUF */
    char nic[LIMIT_NAME_BYTES];    /* this rank's, or its network interface; empty on one node */
    char provider[LIMIT_NAME_BYTES];
    uint32_t megabits; /* per second, or 0 if unknown */
};

/*
 * Asks which transports this rank can use, given its settings and its GPU: a bit for each transport_kind.
 * `traffic_class` is the config's, or negative.
 */
ncclResult_t network_probe(struct member *member, int traffic_class, uint32_t *transports);

/* Why the probe left out RDMA. `lack` is 0 if it did not; ENODEV if no NIC is there or wanted; ENXIO if
 * NCCL_IB_HCA matches none; or another errno value. */
const char *network_probe_reason(const struct member *member, int *lack);

/*
 * Starts a joined member's part, once. `transports` is the AND of all ranks' probes; on one node it is
 * ignored, and no probe is needed.
 */
ncclResult_t network_open(struct member *member, uint32_t transports, struct network_info *info);

/*
 * Closes the member's queues and removes its keys. Unless `aborted`, it first waits for the daemon to finish
 * the descriptors that have been written; if it is, the daemon goes on with those on the library's memory.
 * From then on puts and signals to this rank complete without effect, or fail if it aborted, and no callback
 * runs. member_free() also closes, and it is harmless if not open.
 */
void network_close(struct member *member, bool aborted);

/*
 * Has the daemon touch the application's memory no more, for any other node. Links that would are closed, and
 * the ranks at their ends get `word`, which must name a rank of the job, and its `details`, which may be
 * NULL. If it `waits`, which the service thread cannot, that has been done on return, however long the
 * daemon takes.
 */
void network_fence(struct member *member, uint64_t word, const char *details, bool waits);

/* Queues. A member may have LIMIT_RANK_QUEUES, and each is ordered by itself. */

struct net_queue;

/*
 * The page may be the caller's, so that it can be pinned and freed as the GPU needs: `fd` is then a memfd
 * sealed with F_SEAL_SHRINK whose first QUEUE_BYTES are zeros, mapped at `page` until the queue is closed.
 * With -1 and NULL this layer makes one. `polled` says that descriptors may be written with no queue_ring(),
 * as by a kernel.
 */
ncclResult_t queue_open(struct member *member, int fd, struct queue_page *page, bool polled,
                        struct net_queue **queue);
struct queue_page *queue_page(const struct net_queue *queue);

/* Call it after writing descriptors, or on launching a kernel that will. No system call unless it dozes. */
void queue_ring(struct net_queue *queue);

/* Descriptors that have not completed may or may not take effect. Never waits. */
void queue_close(struct net_queue *queue);

/* Reports why a queue whose `failure` is set has failed: ncclInvalidArgument for a bad descriptor. */
ncclResult_t queue_report(const struct net_queue *queue);
