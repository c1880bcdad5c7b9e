/* Makes ids, ends the joins whose id's maker is gone, and stops listening when no daemon has cause to call.
 */
#include "daemon/ids.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/listener.h"
#include "daemon/peers/proof.h"
#include "daemon/peers/wire.h"
#include "daemon/rendezvous.h"
#include "daemon/timeout.h"

/* After this node's last rank has left, another node that is changing hubs may still call to learn of that.
 */
enum { LATE_CALL_MS = 2000 };

void id_keep_door(struct comm *comm, struct door *door)
{
    door_release(comm->id_state.door);
    comm->id_state.door = door;
}

static void maker_detach(struct comm *comm)
{
    if (comm->id_state.maker)
        LIST_REMOVE(comm, id_state.link);
    comm->id_state.maker = NULL;
}

void id_free(struct comm *comm)
{
    maker_detach(comm);
    id_keep_door(comm, NULL);
    timeout_free(comm->id_state.timer);
}

/* A daemon that started after the id was made knows the maker only from the id. */
static bool maker_is_gone(const struct id_state *id)
{
    return !id->maker && (id->exited || (id->started && process_started(id->pid) != id->started));
}

static void on_timeout(void *argument)
{
    struct comm *comm = argument;
    const struct id_state *id = &comm->id_state;
    if (comm->meeting && id->other_version_called)
        rendezvous_fail(
            comm, FERRY__REFUSAL__KIND__USAGE,
            must_format("a daemon that speaks version %u of the network protocol tried to join, and host %s "
                        "speaks version %d; use one release of Ferry on all nodes of a job",
                        id->other_version, node.host, PEER_VERSION));
    else if (comm->meeting && maker_is_gone(id))
        rendezvous_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                        must_format("the process that made the unique id (host %s, pid %d) has ended, and no "
                                    "rank has joined for %g s (FERRY_CONNECT_TIMEOUT)",
                                    node.host, id->pid, id->timeout_ms / 1e3));
    else if (comm->meeting || comm->cluster)
        id_review(comm);
    else if (!comm->present && !id->maker)
        id_keep_door(comm, NULL);
}

static void timer_arm(struct comm *comm, int milliseconds)
{
    if (!comm->id_state.timer)
        comm->id_state.timer = timeout_new(on_timeout, comm);
    timeout_start(comm->id_state.timer, milliseconds);
}

/* The root of a communicator that has failed goes on listening, to tell late ranks why. */
void id_review(struct comm *comm)
{
    const struct id_state *id = &comm->id_state;
    bool nobody_is_late = !comm->is_root || id->withdrawn || (comm->ranks && id->joins >= comm->ranks);
    if (comm->formed)
        maker_detach(comm);
    if (comm->cluster) {
        if (!comm->present)
            timer_arm(comm, LATE_CALL_MS);
    } else if (comm->formed || (comm->failure && nobody_is_late)) {
        id_keep_door(comm, NULL);
    } else if (comm->is_root && (!id->maker || id->other_version_called)) {
        timer_arm(comm, id->timeout_ms);
    }
}

void id_withdraw(struct comm *comm)
{
    comm->id_state.withdrawn = true;
    rendezvous_fail(comm, FERRY__REFUSAL__KIND__USAGE, must_format("%s", id_is_spent));
}

void id_note_other_version(struct comm *comm, uint32_t version)
{
    if (comm->id_state.other_version_called)
        return;
    comm->id_state.other_version_called = true;
    comm->id_state.other_version = version;
    id_review(comm);
}

void id_note_join(struct comm *comm, const Ferry__Join *join)
{
    struct id_state *id = &comm->id_state;
    id->joins++;
    if (join->wishes)
        id->timeout_ms = timeout_read(join->wishes->connect_timeout);
    if (join->maker && !id->pid && join->node == node.identity) {
        id->pid = join->maker->pid;
        id->started = join->maker->started;
    }
    id_review(comm);
}

/* Returns NULL, or why the daemon cannot listen. Such an id still serves a job on one node. */
static char *id_make(struct client *client, const Ferry__Invite *invite, const uint8_t *secret,
                     struct reach *reach, bool *misused)
{
    struct door *door = NULL;
    char *fault = door_open(invite->wishes, client->account.uid, (struct address){0}, reach, &door, misused);
    struct comm *comm = *misused ? NULL : comm_get(invite->comm, secret, client->account.uid);
    if (!comm || comm->ranks || comm->failure) {
        door_release(door);
        return fault;
    }
    comm->is_root = true;
    comm->reach = *reach;
    id_keep_door(comm, door);
    maker_detach(comm);
    LIST_INSERT_HEAD(&client->ids, comm, id_state.link);
    comm->id_state.maker = client;
    comm->id_state.pid = client->pid;
    comm->id_state.timeout_ms = reach->connect_ms;
    return fault;
}

const char *ids_serve_invite(struct client *client, const Ferry__Invite *invite)
{
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    if (invite->secret.len != sizeof secret)
        return "an invitation with a bad secret";
    memcpy(secret, invite->secret.data, sizeof secret);
    if (invite->shared_secret)
        secret_derive(invite->secret.data, invite->shared_secret, secret);

    struct reach reach = {0};
    bool misused = false;
    Ferry__Maker maker = FERRY__MAKER__INIT;
    maker.host = node.host;
    maker.pid = client->pid;
    maker.started = client->started;
    Ferry__Invited invited = FERRY__INVITED__INIT;
    invited.comm = invite->comm;
    invited.failure = invite->wishes ? id_make(client, invite, secret, &reach, &misused) : NULL;
    invited.misused = misused;
    invited.address = (ProtobufCBinaryData){sizeof reach.address, (uint8_t *)&reach.address};
    invited.secret = (ProtobufCBinaryData){sizeof secret, secret};
    invited.maker = &maker;
    client_reply(client, NOTICE(INVITED, invited, &invited));
    free(invited.failure);
    return NULL;
}

/* A launcher may make an id, pass it on and exit, so a normal exit only limits how long the ranks may take.
 */
void ids_forget(struct client *client)
{
    for (struct comm *comm; (comm = LIST_FIRST(&client->ids));) {
        maker_detach(comm);
        comm->id_state.exited = client->exiting;
        if (client->exiting && !comm->failure)
            listener_stay(comm->id_state.timeout_ms);
        if (client->exiting || comm->failure)
            id_review(comm);
        else
            rendezvous_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                            must_format("the process that made the unique id (host %s, pid %d) died before "
                                        "all ranks had joined",
                                        node.host, client->pid));
    }
}
