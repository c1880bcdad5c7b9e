/* Runs the verbs transport on mock NICs. The tests play the RMA layer at both ends of its links. */
#pragma once

#include <criterion/criterion.h>
#include <semaphore.h>

#include "daemon/net/verbs/verbs.h"
#include "tests/mock/ibverbs.h"
#include "tests/support/check.h"

enum { TEST_SECONDS = 60, MEMORY_BYTES = 1 << 20 };
enum { EXPORT_SIGNALS, EXPORT_DATA };

struct test_memory {
    unsigned char *bytes;
    struct net_region *region;
    bool on_gpu;
};

/* A node with one rank. */
struct test_node {
    struct net_comm comm;
    struct net_iface *iface;
    struct test_memory data, signals;
};

struct link_end {
    struct net_link net;
    struct test_node *node;
    struct link_end *peer;
    char failure[2 * LIMIT_REASON_BYTES]; /* the first, or "" */
    bool refused, lost;
};

struct test_transfer {
    struct net_transfer net;
    bool done;
};

extern size_t qp_quota;

/* Posted by worker_wake(). */
extern sem_t woken;

/* Adds a NIC, at a `place` as for sysfs_add_pci(), or NULL. Without GIDs it gets a LID and a GID of its own.
 */
void nic_add(struct mock_nic *nic, const char *place);

/* `settings` are NAME=VALUE between spaces. `data` says what kind of memory the node's data is. */
struct test_node *node_open(uint32_t index, const char *settings, struct region_request data, bool on_gpu);
struct test_node *node_open_plain(uint32_t index, const char *settings);

/* Returns the end at `own`. The two may be the same. */
struct link_end *link_between(struct test_node *own, struct test_node *other);
void link_end_close(struct link_end *end);

/* Closes all links and nodes, and checks that nothing is left on the NICs. */
void nodes_close(void);

/* Waits for a call of control_defer(), and runs it. */
void deferred_run(void);

/* A write of data to the same offset at the peer. */
struct test_transfer write_of(const struct link_end *end, uint32_t offset, uint32_t size);
void transfer_signal(const struct link_end *end, struct test_transfer *transfer, enum signal_op op,
                     uint64_t value);

/* Has the NICs take a step, and sometimes delivers a message or polls the transport. */
void fabric_step(void);

/* Steps until the transfer is done, or its link fails. Returns the failure, or "". */
const char *transfer_await(struct link_end *end, const struct test_transfer *transfer);

/* Writes and checks `size` bytes, with a signal. */
void write_check(struct link_end *end, uint32_t size);
