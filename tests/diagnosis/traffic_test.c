/* How the daemon divides a NIC's time among its paths, on a transport that moves nothing. */
#include <criterion/criterion.h>

#include "daemon/rma/queue.h"
#include "tests/support/check.h"

TestSuite(traffic, .timeout = 10);

static int64_t now = 1;

int64_t worker_now(const struct worker *worker)
{
    (void)worker;
    return now;
}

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

    second.path = &other;
    inflight_post(&queue, &first);
    now += 100;
    inflight_post(&queue, &second);
    now += 1000;
    traffic_note_done(&first);
    now += 10;
    traffic_note_done(&second);
    CHECK_EQ(one.traffic.totals.busy, 600);
    CHECK_EQ(other.traffic.totals.busy, 510);

    inflight_post(&queue, &second);
    traffic_note_closed(&other);
    inflight_post(&queue, &first);
    now += 1000;
    traffic_note_done(&first);
    CHECK_EQ(one.traffic.totals.busy, 1600);
}
