/* Creates unique ids, fails joins whose id's creator has exited, and closes unneeded listeners. */
#include "daemon/bootstrap/unique_id.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/lifetime.h"
#include "daemon/base/secret.h"
#include "daemon/base/timeout.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/membership.h"
#include "daemon/peer/message.h"

/* After the last local rank has left, a node that changes parents may still connect to learn that. */
enum { LATE_CONNECT_MS = 2000 };

void id_set_listener(struct comm *comm, struct peer_listener *listener)
{
    peer_listener_release(comm->id_state.listener);
    comm->id_state.listener = listener;
    for (size_t at = 0; at < ADDRESS_ALTERNATES; at++) {
        peer_listener_release(comm->id_state.alternate_listeners[at]);
        comm->id_state.alternate_listeners[at] = NULL;
    }
}

static void creator_detach(struct comm *comm)
{
    if (comm->id_state.creator)
        LIST_REMOVE(comm, id_state.link);
    comm->id_state.creator = NULL;
}

void id_free(struct comm *comm)
{
    creator_detach(comm);
    id_set_listener(comm, NULL);
    timeout_free(comm->id_state.timer);
}

/* A daemon that started after the id was created knows the creator only by the pid in the id. */
static bool creator_is_gone(const struct id_state *id)
{
    return !id->creator && (id->exited || (id->started && process_started(id->pid) != id->started));
}

static void on_timeout(void *argument)
{
    struct comm *comm = argument;
    const struct id_state *id = &comm->id_state;
    if (comm->bootstrap_root && id->other_version_seen)
        bootstrap_fail(
            comm, FERRY__REFUSAL__KIND__USAGE,
            must_format("a daemon that speaks version %u of the network protocol tried to join, and host %s "
                        "speaks version %d; use one release of Ferry on all nodes of a job",
                        id->other_version, node.host, PEER_VERSION));
    else if (comm->bootstrap_root && creator_is_gone(id))
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("the process that made the unique id (host %s, pid %d) has ended, and no "
                                   "rank has joined for %g s (FERRY_CONNECT_TIMEOUT)",
                                   node.host, id->pid, id->timeout_ms / 1e3));
    else if (comm->bootstrap_root || comm->cluster)
        id_update(comm);
    else if (!comm->present && !id->creator)
        id_set_listener(comm, NULL);
}

static void timer_arm(struct comm *comm, int milliseconds)
{
    if (!comm->id_state.timer)
        comm->id_state.timer = timeout_new(on_timeout, comm);
    timeout_start(comm->id_state.timer, milliseconds);
}

/* The root of a failed communicator keeps listening, to tell late ranks why it failed. */
void id_update(struct comm *comm)
{
    const struct id_state *id = &comm->id_state;
    bool nobody_is_late = !comm->is_root || id->withdrawn || (comm->ranks && id->joins >= comm->ranks);
    if (comm->formed)
        creator_detach(comm);
    if (comm->cluster) {
        if (!comm->present)
            timer_arm(comm, LATE_CONNECT_MS);
    } else if (comm->homes && comm->present) {
        return; /* another job's ranks may join a child here */
    } else if (comm->formed || (comm->failure && nobody_is_late)) {
        id_set_listener(comm, NULL);
    } else if (comm->is_root && (!id->creator || id->other_version_seen)) {
        timer_arm(comm, id->timeout_ms);
    }
}

void id_withdraw(struct comm *comm)
{
    comm->id_state.withdrawn = true;
    bootstrap_fail(comm, FERRY__REFUSAL__KIND__USAGE, must_format("%s", id_already_used));
}

void id_note_other_version(struct comm *comm, uint32_t version)
{
    if (comm->id_state.other_version_seen)
        return;
    comm->id_state.other_version_seen = true;
    comm->id_state.other_version = version;
    id_update(comm);
}

void id_note_join(struct comm *comm, const Ferry__Join *join)
{
    struct id_state *id = &comm->id_state;
    id->joins++;
    if (join->options)
        id->timeout_ms = timeout_clamp(join->options->connect_timeout);
    if (join->creator && !id->pid && join->node == node.identity) {
        id->pid = join->creator->pid;
        id->started = join->creator->started;
    }
    id_update(comm);
}

/* Returns NULL, or why the daemon cannot listen. The id then still works for a job on one node. */
static char *id_create(struct client *client, const Ferry__CreateId *create, const uint8_t *secret,
                       struct peer_config *config, bool *bad_settings)
{
    struct peer_listener *listener = NULL;
    char *errmsg = peer_listen(create->options, client->account.uid, (struct address){0}, config, &listener,
                               bad_settings);
    struct comm *comm = *bad_settings ? NULL : comm_get(create->comm, secret, client->account.uid);
    if (!comm || comm->ranks || comm->failure) {
        peer_listener_release(listener);
        return errmsg;
    }
    comm->is_root = true;
    comm->peer_config = *config;
    id_set_listener(comm, listener);
    creator_detach(comm);
    LIST_INSERT_HEAD(&client->ids, comm, id_state.link);
    comm->id_state.creator = client;
    comm->id_state.pid = client->pid;
    comm->id_state.timeout_ms = config->connect_ms;
    return errmsg;
}

const char *ids_serve_create(struct client *client, const Ferry__CreateId *create)
{
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    if (create->secret.len != sizeof secret)
        return "a new id with a bad secret";
    memcpy(secret, create->secret.data, sizeof secret);
    if (create->shared_secret)
        secret_derive(create->secret.data, create->shared_secret, secret);

    struct peer_config config = {0};
    bool bad_settings = false;
    Ferry__IdCreator creator = FERRY__ID_CREATOR__INIT;
    creator.host = node.host;
    creator.pid = client->pid;
    creator.started = client->started;
    Ferry__IdCreated created = FERRY__ID_CREATED__INIT;
    created.comm = create->comm;
    created.failure = create->options ? id_create(client, create, secret, &config, &bad_settings) : NULL;
    created.bad_settings = bad_settings;
    created.address = (ProtobufCBinaryData){sizeof config.address, (uint8_t *)&config.address};
    created.secret = (ProtobufCBinaryData){sizeof secret, secret};
    created.creator = &creator;
    client_reply(client, NOTIFICATION(ID_CREATED, id_created, &created));
    free(created.failure);
    return NULL;
}

/* A launcher may create an id, pass it on and exit, so a normal exit only starts the connect timeout. */
void ids_forget(struct client *client)
{
    for (struct comm *comm; (comm = LIST_FIRST(&client->ids));) {
        creator_detach(comm);
        comm->id_state.exited = client->exiting;
        if (client->exiting && !comm->failure)
            lifetime_extend(comm->id_state.timeout_ms);
        if (client->exiting || comm->failure)
            id_update(comm);
        else
            bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                           must_format("the process that made the unique id (host %s, pid %d) died before "
                                       "all ranks had joined",
                                       node.host, client->pid));
    }
}
