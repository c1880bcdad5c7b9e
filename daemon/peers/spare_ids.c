/* Calls the root of a spare id as a node that brings no rank, and so receives that id's failure. */
#include "daemon/peers/spare_ids.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/peers/meeting.h"
#include "daemon/peers/proof.h"
#include "daemon/rendezvous.h"

struct spare_id {
    LIST_ENTRY(spare_id) link;
    struct comm *comm;
    struct channel *channel;
    struct summons summons;
    char *maker;
};

/* Any other refusal says that the ranks have met, and another node has withdrawn the id. */
static const char *on_heard(void *owner, Ferry__Dispatch *message)
{
    struct spare_id *spare = owner;
    if (message->body_case != FERRY__DISPATCH__BODY_REFUSAL)
        return "it sent a message out of turn";
    channel_close(spare->channel, true);
    spare->channel = NULL;
    if (message->refusal->kind == FERRY__REFUSAL__KIND__REMOTE)
        rendezvous_fail(spare->comm, message->refusal->kind, must_format("%s", message->refusal->text));
    return NULL;
}

static void on_lost(void *owner, const struct loss *loss)
{
    struct spare_id *spare = owner;
    spare->channel = NULL;
    if (!loss->connected)
        rendezvous_fail(spare->comm, FERRY__REFUSAL__KIND__SYSTEM,
                        root_describe_unreached(&spare->summons, spare->maker, loss));
}

void spare_ids_watch(struct comm *comm, const Ferry__Join *join)
{
    static const struct channel_handlers handlers = {on_heard, on_lost};
    for (size_t at = 0; at < join->n_spares; at++) {
        const Ferry__SpareId *id = join->spares[at];
        struct summons summons = {.purpose = FERRY__GREETING__PURPOSE__MEET,
                                  .address = address_read(id->root),
                                  .callee = id->node,
                                  .alias = alias_of(id->comm, id->secret.data),
                                  .reach = comm->reach,
                                  .timeout_ms = comm->reach.connect_ms,
                                  .insist = INSIST_A_WHILE};
        if (!summons.address.family || !comm->reach.address.family || summons.alias == comm->alias)
            continue;
        memcpy(summons.secret, id->secret.data, sizeof summons.secret);
        struct spare_id *spare = must_alloc(sizeof *spare);
        *spare = (struct spare_id){.comm = comm, .summons = summons, .maker = maker_describe(id->maker)};
        spare->channel = channel_dial(&summons, &handlers, spare);
        LIST_INSERT_HEAD(&comm->spare_ids, spare, link);
    }
}

void spare_ids_withdraw(struct comm *comm)
{
    for (struct spare_id *spare = LIST_FIRST(&comm->spare_ids), *next; spare; spare = next) {
        next = LIST_NEXT(spare, link);
        if (spare->channel)
            channel_send(spare->channel, DISPATCH(WITHDRAW, withdraw, true));
        channel_close(spare->channel, false);
        free(spare->maker);
        free(spare);
    }
    LIST_INIT(&comm->spare_ids);
}
