/*
 * An emulated RDMA NIC, for measuring and testing on one machine. It takes the place of the verbs transport
 * in
 * $(BUILD)/emulated/bin/ferryd. It moves no payload, and delivers each signal when a NIC of a given rate and
 * latency would. As with RDMA, the receiving daemon takes no part: the sender maps its memory through /proc.
 * Failures are not emulated, so a transfer can land until its sender has seen the link close.
 *
 * It reads the daemon's environment:
 *   EMULATED_NICS       the node's NICs, between commas, each as GBPS[/RECEIVING_GBPS][@MICROSECONDS]. The
 *                       latency is one way, and 3 by default.
 *   EMULATED_NIC_COPY   if set, payloads are moved too, so that results can be checked. With `gpu` it also
 *                       takes dma-bufs, which it must be able to map, as it can those of emulated AMD GPUs.
 *   EMULATED_NIC_LOG    a file that gets a line for each payload moved: "from BYTES to BYTES", the sizes of
 *                       the two files that it is in
 *   EMULATED_NIC_SYSFS  a folder with one for each NIC, which stands for its PCI device
 * The NICs are emu0, emu1 and so on, and a rank's NCCL_IB_HCA may name one.
 */
#pragma once

#include "daemon/net/transport.h"
#include "ipc/table.h"
#include "tests/emulated_nic/model.h"

/* A region's packed_rkey. Its addresses are offsets in its file. */
struct emulated_rkey {
    uint64_t inode; /* or 0 for GPU memory that is not mapped */
    int32_t pid, fd;
    int32_t nics_fd; /* of that daemon's struct emulated_nics */
    uint32_t nic;
};

struct emulated_iface {
    struct net_iface net;
    struct emulated_nic *nic;
};

/* A file of another daemon, mapped whole. */
struct peer_file {
    char *bytes;
    size_t size;
};

struct emulated_region {
    struct net_region net;
    int dmabuf;            /* or -1 */
    struct peer_file file; /* with a dma-buf, mapped; otherwise only its size */
};

/* device.c */

/* Takes only the file with that inode, unless it is 0. Returns false with errno. */
bool peer_file_map(struct peer_file *file, int pid, int fd, uint64_t inode);

/* transfers.c */

extern bool copies_payloads;
extern const char *payload_log; /* or NULL */

bool emulated_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason);
void emulated_comm_close(struct net_comm *comm);
bool emulated_progress(struct net_comm *comm);
bool emulated_arm(struct net_comm *comm);
void emulated_link_open(struct net_link *link);
void emulated_link_close(struct net_link *link);
void emulated_post(struct net_link *link, struct net_transfer *transfer);
void emulated_on_message(struct net_link *link, const void *message, size_t size);
