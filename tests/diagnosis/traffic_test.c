/* How the daemon divides a NIC's time among its paths, on a transport that moves nothing. */
#include <criterion/criterion.h>

#include "daemon/rma/queue.h"
#include "tests/support/clock.h"

TestSuite(traffic, .timeout = 10);

enum { PAUSE_NS = 20000000 };

/* Only the sampling of paths needs these two. */
struct rma_comm *rma_comm_find(const struct comm *comm)
{
    FAIL("communicator %p was sampled", (const void *)comm);
}

void *must_alloc(size_t size)
{
    FAIL("%zu bytes of samples were allocated", size);
}

static void post_nothing(struct net_link *link, struct net_transfer *transfer)
{
    (void)link, (void)transfer;
}

Test(traffic, paths_share_their_nics_time_until_they_close)
{
    static const struct transport transport = {.post = post_nothing};
    static struct nic_traffic traffic = {.share.lock = PTHREAD_MUTEX_INITIALIZER};
    static struct rma_comm rma;
    static struct rma_endpoint endpoint;
    static struct rma_queue queue = {.endpoint = &endpoint};
    struct rma_nic nic = {.traffic = &traffic};
    struct rma_link link = {.rma = &rma, .node = 1};
    struct rma_path one = {.transport = &transport, .link = &link, .nic = &nic}, other = one;
    struct inflight_op first = {.path = &one, .transfer.size = 1 << 20}, second = first;
    int64_t start = monotonic_ns();

    second.path = &other;
    inflight_post(&queue, &first);
    inflight_post(&queue, &second);
    clock_sleep(PAUSE_NS / 1e9);
    traffic_note_done(&first);
    traffic_note_done(&second);
    uint64_t busy = one.traffic.totals.busy;
    cr_assert_geq(busy, PAUSE_NS / 2);
    cr_assert_leq(busy + other.traffic.totals.busy, (uint64_t)(monotonic_ns() - start));

    inflight_post(&queue, &second);
    traffic_note_closed(&other);
    inflight_post(&queue, &first);
    clock_sleep(PAUSE_NS / 1e9);
    traffic_note_done(&first);
    cr_assert_geq(one.traffic.totals.busy - busy, PAUSE_NS);
}
