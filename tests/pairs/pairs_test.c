/* Limits on offers, and closing a link whose queue pairs are connecting. The test plays the RMA layer, and a
 * NIC that finds no route. */
#include <criterion/criterion.h>
#include <errno.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/daemon.h"
#include "daemon/net/verbs/verbs.h"
#include "tests/support/check.h"

TestSuite(qps, .timeout = 20);

static sem_t searching, search_ends, woken, deferred;
static atomic_int live_qps, port_holds, searches;
static void (*call)(void *argument), *call_argument;

static size_t quota = SIZE_MAX;
static char failure[LIMIT_REASON_BYTES]; /* the latest */
static const char *refusal_shown;

static struct verbs_device device;
static struct hca_port port = {.device = &device};
static struct verbs_domain domain = {.port = &port};
static struct verbs_iface nic_port = {.domain = &domain};
static struct net_comm own_comm;
static struct net_link own_link = {.comm = &own_comm, .node = 1};

/* The NIC. */

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    (void)pd, (void)qp_init_attr;
    live_qps++;
    return must_alloc(sizeof(struct ibv_qp));
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    (void)qp, (void)attr_mask;
    if (attr->qp_state != IBV_QPS_RTR)
        return 0;
    searches++;
    sem_post(&searching);
    sem_wait(&search_ends);
    return ETIMEDOUT;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    live_qps--;
    free(qp);
    return 0;
}

/* The rest of the daemon. */

void *must_alloc(size_t size)
{
    return calloc(1, size);
}

void control_defer(void (*run)(void *argument), void *argument)
{
    call = run;
    call_argument = argument;
    sem_post(&deferred);
}

const char *account_charge(struct account *account, enum resource resource, size_t amount)
{
    if (account->used[resource] + amount > quota)
        return "over the quota";
    account->used[resource] += amount;
    return NULL;
}

void account_refund(struct account *account, enum resource resource, size_t amount)
{
    account->used[resource] -= amount;
}

static void link_fail(struct net_link *link, const char *format, ...)
{
    (void)link;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
}

static void link_refuse(struct net_link *link, const char *refusal)
{
    link_fail(link, "%s", refusal);
    refusal_shown = failure;
}

static void link_send_transport(struct net_link *link, const void *message, size_t size)
{
    (void)link, (void)message, (void)size;
}

void worker_wake(struct worker *worker)
{
    (void)worker;
    sem_post(&woken);
}

static struct net_iface *rank_iface(struct net_link *link, uint32_t rank)
{
    (void)link, (void)rank;
    return &nic_port.net;
}

void verbs_iface_hold(const struct verbs_iface *iface)
{
    (void)iface;
    port_holds++;
}

void verbs_iface_put(const struct verbs_iface *iface)
{
    (void)iface;
    port_holds--;
}

static void link_begin(void)
{
    static const struct transport_events events = {
        .fail = link_fail, .refuse = link_refuse, .send = link_send_transport, .rank_iface = rank_iface};
    own_link.events = &events;
    CHECK(verbs_comm_open(&own_comm, &nic_port.net, NULL));
    verbs_link_open(&own_link);
}

static void link_end(void)
{
    verbs_link_close(&own_link);
    verbs_comm_close(&own_comm);
    CHECK_EQ(own_comm.account.used[RESOURCE_QUEUE_PAIRS], 0);
}

/* Without `max_rd_atomic` its queue pairs are made, and never connected. */
static void offer_receive(size_t qp_count, uint32_t max_rd_atomic)
{
    uint8_t gid[sizeof(union ibv_gid)] = {0}, packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    Ferry__VerbsMessage offer = FERRY__VERBS_MESSAGE__INIT;

    end.gid = (ProtobufCBinaryData){sizeof gid, gid};
    end.mtu = IBV_MTU_1024;
    end.max_rd_atomic = max_rd_atomic;
    end.n_qp_numbers = qp_count;
    end.qp_numbers = (uint32_t[LIMIT_CONNECTION_PAIRS + 1]){7};
    end.nic = "far";
    offer.has_rank = true;
    offer.end = &end;
    verbs_on_message(&own_link, packed, ferry__verbs_message__pack(&offer, packed));
}

/* Receives an offer, and returns once the search for its route has begun. */
static void connect_begin(void)
{
    CHECK(!sem_init(&searching, 0, 0) && !sem_init(&search_ends, 0, 0) && !sem_init(&woken, 0, 0) &&
          !sem_init(&deferred, 0, 0));
    link_begin();
    offer_receive(1, 1);
    sem_wait(&searching);
}

Test(qps, closing_does_not_wait_for_a_route, .init = connect_begin)
{
    link_end();
    CHECK(live_qps == 1 && port_holds == 1);

    sem_post(&search_ends);
    sem_wait(&deferred);
    call(call_argument);
    CHECK(live_qps == 0 && port_holds == 0);
    CHECK_EQ(searches, 1);
}

Test(qps, closing_after_the_search_frees_them_at_once, .init = connect_begin)
{
    for (int tries = 0; tries < 100; tries++)
        sem_post(&search_ends);
    sem_wait(&woken);
    link_end();
    CHECK(live_qps == 0 && port_holds == 0 && !call);
}

Test(qps, an_offer_has_a_limited_number, .init = link_begin, .fini = link_end)
{
    offer_receive(LIMIT_CONNECTION_PAIRS, 0);
    offer_receive(LIMIT_CONNECTION_PAIRS + 1, 0);
    CHECK_EQ(live_qps, LIMIT_CONNECTION_PAIRS);
    CHECK_CONTAINS(failure, "more than 128 queue pairs");
}

Test(qps, a_link_takes_a_limited_number_of_offers, .init = link_begin, .fini = link_end)
{
    for (int count = 0; count <= LIMIT_LINK_CONNECTIONS; count++)
        offer_receive(1, 0);
    CHECK_EQ(live_qps, LIMIT_LINK_CONNECTIONS);
    CHECK_CONTAINS(failure, "more than 1024 offers");
}

Test(qps, are_charged_for_before_they_are_made, .init = link_begin)
{
    quota = 5;
    offer_receive(quota, 0);
    CHECK(!refusal_shown);
    offer_receive(1, 0);
    CHECK_EQ(live_qps, quota);
    CHECK_CONTAINS(refusal_shown, "over the quota");
    link_end();
}
