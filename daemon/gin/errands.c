/* The owner's side of memory that the daemon cannot reach: hands out bounce slots, and orders the copies. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/gin/mesh.h"

enum {
    POOL_SLOTS = BOUNCE_SLOTS / 2,
    PACKETS_PER_TURN = 32,
};

struct errand {
    TAILQ_ENTRY(errand) waiting;
    struct link *link; /* NULL if it was cancelled while its order was out */
    struct endpoint *endpoint;
    uint64_t id;
    enum { ERRAND_WAITING, ERRAND_HOLDING, ERRAND_ORDERED } state;
    bool own;
    struct order order; /* with no op, it only reserves */
};

static void outcome_send(struct link *link, uint64_t id, bool done, uint32_t slot)
{
    Ferry__Outcome outcome = FERRY__OUTCOME__INIT;
    outcome.id = id;
    outcome.done = done;
    outcome.slot = slot;
    link_send(link, LINK_MESSAGE(OUTCOME, outcome, &outcome));
}

static void errand_free(struct errand *errand)
{
    if (errand->link)
        table_remove(&errand->link->errands, errand->id);
    if (errand->state == ERRAND_WAITING)
        TAILQ_REMOVE(&errand->endpoint->waiting[errand->own], errand, waiting);
    else
        errand->endpoint->slots[errand->order.slot] = NULL;
    free(errand);
}

static void errand_settle(struct errand *errand, bool done)
{
    errand->state = ERRAND_HOLDING;
    if (errand->link)
        outcome_send(errand->link, errand->id, done, errand->order.slot);
    if (!errand->link || !done || errand->order.op == ORDER_STORE || errand->order.op == ORDER_ADD)
        errand_free(errand);
}

/* The line has room for an order for each slot, unless the rank has broken it. */
static void errand_start(struct errand *errand)
{
    errand->state = ERRAND_ORDERED;
    if (!errand->order.op)
        errand_settle(errand, true);
    else if (send(errand->endpoint->line.fd, &errand->order, sizeof errand->order,
                  MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        errand_settle(errand, false);
}

static void slots_deal(struct endpoint *endpoint)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++) {
        int pool = slot / POOL_SLOTS;
        for (struct errand *errand;
             !endpoint->slots[slot] && (errand = TAILQ_FIRST(&endpoint->waiting[pool]));) {
            TAILQ_REMOVE(&endpoint->waiting[pool], errand, waiting);
            endpoint->slots[slot] = errand;
            errand->order.slot = (uint8_t)slot;
            errand_start(errand);
        }
    }
}

static void errand_cancel(struct errand *errand)
{
    if (errand->state != ERRAND_ORDERED) {
        errand_free(errand);
        return;
    }
    table_remove(&errand->link->errands, errand->id);
    errand->link = NULL;
}

/* The rank checks each order against its own table of keys. */
static const char *errand_begin(struct link *link, const Ferry__Errand *message)
{
    if (link->errands.count >= LIMIT_LINK_ERRANDS)
        return "more than 32768 errands at once";
    struct endpoint *endpoint = endpoint_find(link->mesh, message->name->rank);
    if (!endpoint || message->step == FERRY__ERRAND__STEP__STORE) {
        outcome_send(link, message->id, false, 0);
        return NULL;
    }
    struct errand *errand = must_alloc(sizeof *errand);
    *errand = (struct errand){
        .link = link,
        .endpoint = endpoint,
        .id = message->id,
        .own = message->own && link_is_local(link),
        .order = {.offset = message->offset, .amount = message->amount, .key = message->name->key},
    };
    if (message->step != FERRY__ERRAND__STEP__RESERVE)
        errand->order.op = message->step == FERRY__ERRAND__STEP__ADD ? ORDER_ADD : ORDER_FETCH;
    must(table_add(&link->errands, errand->id, errand));
    TAILQ_INSERT_TAIL(&endpoint->waiting[errand->own], errand, waiting);
    slots_deal(endpoint);
    return NULL;
}

const char *errands_hear(struct link *link, const Ferry__Errand *message)
{
    struct errand *errand = table_find(&link->errands, message->id);
    if (!errand)
        return message->step == FERRY__ERRAND__STEP__CANCEL ? NULL : errand_begin(link, message);
    struct endpoint *endpoint = errand->endpoint;
    if (message->step == FERRY__ERRAND__STEP__CANCEL) {
        errand_cancel(errand);
    } else if (message->step == FERRY__ERRAND__STEP__STORE && errand->state == ERRAND_HOLDING) {
        errand->order.op = ORDER_STORE;
        errand_start(errand);
    } else {
        return "an errand out of turn";
    }
    slots_deal(endpoint);
    return NULL;
}

/* Taking a packet would close its descriptors here, so one that has any ends the line and stays in it. */
static ssize_t line_receive(int line, struct order *order)
{
    struct msghdr packet = {0};
    if (recvmsg(line, &packet, MSG_PEEK | MSG_DONTWAIT) < 0)
        return -1;
    return packet.msg_flags & MSG_CTRUNC ? 0 : recv(line, order, sizeof *order, MSG_DONTWAIT);
}

void errands_on_line(struct watch *watch, uint32_t events)
{
    (void)events;
    struct endpoint *endpoint = CONTAINER_OF(watch, struct endpoint, line);
    for (int turn = 0; turn < PACKETS_PER_TURN; turn++) {
        struct order order;
        ssize_t size = line_receive(watch->fd, &order);
        if (size == 0 || (size < 0 && errno != EAGAIN))
            worker_watch(endpoint->mesh->net.worker, watch, 0);
        if (size != sizeof order)
            break;
        struct errand *errand = order.slot < BOUNCE_SLOTS ? endpoint->slots[order.slot] : NULL;
        if (errand && errand->state == ERRAND_ORDERED)
            errand_settle(errand, order.done);
    }
    slots_deal(endpoint);
}

void errands_clear_link(struct link *link)
{
    struct errand *errand;
    struct endpoint *endpoint;
    TABLE_EACH (&link->errands, errand)
        errand_cancel(errand);
    table_free(&link->errands);
    TABLE_EACH (&link->mesh->endpoints, endpoint)
        slots_deal(endpoint);
}

/* Those who asked learn that the rank is gone. */
void errands_clear_endpoint(struct endpoint *endpoint)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++)
        if (endpoint->slots[slot])
            errand_free(endpoint->slots[slot]);
    for (int pool = 0; pool < 2; pool++) {
        for (struct errand *errand = TAILQ_FIRST(&endpoint->waiting[pool]), *next; errand; errand = next) {
            next = TAILQ_NEXT(errand, waiting);
            errand_free(errand);
        }
    }
}
