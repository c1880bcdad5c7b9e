/* Limits on offers, and closing a link whose queue pairs are being joined. The test plays the engine, and a
 * NIC that finds no route. */
#include <criterion/criterion.h>
#include <errno.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/daemon.h"
#include "daemon/net/verbs.h"
#include "tests/support/check.h"

TestSuite(pairs, .timeout = 20);

static sem_t searching, search_ends, woken, deferred;
static atomic_int live_pairs, port_holds, searches;
static void (*chore)(void *argument), *chore_argument;

static size_t quota = SIZE_MAX;
static char failure[LIMIT_REASON_BYTES]; /* the latest */
static const char *refusal_shown;

static struct device device;
static struct jack jack = {.device = &device};
static struct domain domain = {.jack = &jack};
static struct verbs_port nic_port = {.domain = &domain};
static struct net_mesh own_mesh;
static struct net_link own_link = {.mesh = &own_mesh, .node = 1};

/* The NIC. */

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    (void)pd, (void)qp_init_attr;
    live_pairs++;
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
    live_pairs--;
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
    chore = run;
    chore_argument = argument;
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

void link_fail(struct net_link *link, const char *format, ...)
{
    (void)link;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
}

void link_refuse(struct net_link *link, const char *refusal)
{
    link_fail(link, "%s", refusal);
    refusal_shown = failure;
}

void link_tell(struct net_link *link, const void *message, size_t size)
{
    (void)link, (void)message, (void)size;
}

void worker_wake(struct worker *worker)
{
    (void)worker;
    sem_post(&woken);
}

struct port *mesh_port(struct net_mesh *mesh, uint32_t rank)
{
    (void)mesh, (void)rank;
    return &nic_port.port;
}

void port_hold(const struct verbs_port *port)
{
    (void)port;
    port_holds++;
}

void port_put(const struct verbs_port *port)
{
    (void)port;
    port_holds--;
}

static void link_begin(void)
{
    CHECK(verbs_mesh_open(&own_mesh, &nic_port.port, NULL));
    verbs_link_open(&own_link);
}

static void link_end(void)
{
    verbs_link_close(&own_link);
    verbs_mesh_close(&own_mesh);
    CHECK_EQ(own_mesh.account.used[RESOURCE_QUEUE_PAIRS], 0);
}

/* Without `fetches` its queue pairs are made, and never joined. */
static void offer_hear(size_t pairs, uint32_t fetches)
{
    uint8_t gid[sizeof(union ibv_gid)] = {0}, packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    Ferry__VerbsMessage offer = FERRY__VERBS_MESSAGE__INIT;

    end.gid = (ProtobufCBinaryData){sizeof gid, gid};
    end.mtu = IBV_MTU_1024;
    end.fetches = fetches;
    end.n_pairs = pairs;
    end.pairs = (uint32_t[LIMIT_CONNECTION_PAIRS + 1]){7};
    end.nic = "far";
    offer.has_rank = true;
    offer.end = &end;
    verbs_heard(&own_link, packed, ferry__verbs_message__pack(&offer, packed));
}

/* Hears an offer, and returns once the search for its route has begun. */
static void join_begin(void)
{
    CHECK(!sem_init(&searching, 0, 0) && !sem_init(&search_ends, 0, 0) && !sem_init(&woken, 0, 0) &&
          !sem_init(&deferred, 0, 0));
    link_begin();
    offer_hear(1, 1);
    sem_wait(&searching);
}

Test(pairs, closing_does_not_wait_for_a_route, .init = join_begin)
{
    link_end();
    CHECK(live_pairs == 1 && port_holds == 1);

    sem_post(&search_ends);
    sem_wait(&deferred);
    chore(chore_argument);
    CHECK(live_pairs == 0 && port_holds == 0);
    CHECK_EQ(searches, 1);
}

Test(pairs, closing_after_the_search_frees_them_at_once, .init = join_begin)
{
    for (int tries = 0; tries < 100; tries++)
        sem_post(&search_ends);
    sem_wait(&woken);
    link_end();
    CHECK(live_pairs == 0 && port_holds == 0 && !chore);
}

Test(pairs, an_offer_has_a_limited_number, .init = link_begin, .fini = link_end)
{
    offer_hear(LIMIT_CONNECTION_PAIRS, 0);
    offer_hear(LIMIT_CONNECTION_PAIRS + 1, 0);
    CHECK_EQ(live_pairs, LIMIT_CONNECTION_PAIRS);
    CHECK_CONTAINS(failure, "more than 128 queue pairs");
}

Test(pairs, a_link_takes_a_limited_number_of_offers, .init = link_begin, .fini = link_end)
{
    for (int count = 0; count <= LIMIT_LINK_CONNECTIONS; count++)
        offer_hear(1, 0);
    CHECK_EQ(live_pairs, LIMIT_LINK_CONNECTIONS);
    CHECK_CONTAINS(failure, "more than 1024 offers");
}

Test(pairs, are_charged_for_before_they_are_made, .init = link_begin)
{
    quota = 5;
    offer_hear(quota, 0);
    CHECK(!refusal_shown);
    offer_hear(1, 0);
    CHECK_EQ(live_pairs, quota);
    CHECK_CONTAINS(refusal_shown, "over the quota");
    link_end();
}
