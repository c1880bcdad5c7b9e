/* Closing a link whose queue pairs are being joined. The test plays the engine, and a NIC that finds no
 * route. */
#include <criterion/criterion.h>
#include <errno.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "daemon/daemon.h"
#include "daemon/net/verbs.h"
#include "tests/support/check.h"

TestSuite(pairs, .timeout = 20);

static sem_t searching, search_ends, woken, deferred;
static atomic_int live_pairs, port_holds, searches;
static void (*chore)(void *argument), *chore_argument;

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

/* Hears an offer, and returns once the search for its route has begun. */
static void join_begin(void)
{
    uint8_t gid[sizeof(union ibv_gid)] = {0}, packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    Ferry__VerbsMessage offer = FERRY__VERBS_MESSAGE__INIT;

    CHECK(!sem_init(&searching, 0, 0) && !sem_init(&search_ends, 0, 0) && !sem_init(&woken, 0, 0) &&
          !sem_init(&deferred, 0, 0));
    end.gid = (ProtobufCBinaryData){sizeof gid, gid};
    end.mtu = IBV_MTU_1024;
    end.fetches = end.n_pairs = 1;
    end.pairs = &(uint32_t){7};
    end.nic = "far";
    offer.has_rank = true;
    offer.end = &end;
    CHECK(verbs_mesh_open(&own_mesh, &nic_port.port, NULL));
    verbs_link_open(&own_link);
    verbs_heard(&own_link, packed, ferry__verbs_message__pack(&offer, packed));
    sem_wait(&searching);
}

Test(pairs, closing_does_not_wait_for_a_route, .init = join_begin)
{
    verbs_link_close(&own_link);
    verbs_mesh_close(&own_mesh);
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
    verbs_link_close(&own_link);
    verbs_mesh_close(&own_mesh);
    CHECK(live_pairs == 0 && port_holds == 0 && !chore);
}
