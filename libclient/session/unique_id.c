/* Makes, derives and checks the ids of communicators. */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/error.h"
#include "libclient/session/session.h"

#define ID_MAGIC {'F', 'e', 'r', 'r', 'y', 'I', 'D'}

enum { ID_VERSION = 1 };

static_assert(sizeof(struct unique_id) == sizeof(ncclUniqueId), "the layout is shared between releases");

struct invitation {
    struct unique_id *fields;
    bool answered, misused;
    char failure[2 * LIMIT_REASON_BYTES];
};

Ferry__Wishes wishes_read(void)
{
    Ferry__Wishes wishes = FERRY__WISHES__INIT;
    wishes.interfaces = (char *)setting_text(SETTING_NCCL_SOCKET_IFNAME);
    wishes.family = (uint32_t)setting_int(SETTING_NCCL_SOCKET_FAMILY);
    wishes.first_port = (uint32_t)(setting_int(SETTING_FERRY_PORT_RANGE) >> 16);
    wishes.last_port = (uint16_t)setting_int(SETTING_FERRY_PORT_RANGE);
    wishes.connect_timeout = (uint32_t)setting_int(SETTING_FERRY_CONNECT_TIMEOUT);
    wishes.peer_timeout = (uint32_t)setting_int(SETTING_FERRY_PEER_TIMEOUT);
    return wishes;
}

void unique_id_note_invited(const Ferry__Invited *invited)
{
    struct invitation *invitation = table_find(&session.invitations, invited->comm);
    if (!invitation)
        return;
    if (invited->address.len == sizeof(struct address))
        memcpy(&invitation->fields->address, invited->address.data, sizeof(struct address));
    snprintf(invitation->failure, sizeof invitation->failure, "%s", invited->failure ? invited->failure : "");
    invitation->misused = invited->misused;
    invitation->answered = true;
    pthread_cond_broadcast(&session.changed);
}

static bool invite_send(struct unique_id *fields)
{
    Ferry__Wishes wishes = wishes_read();
    Ferry__Invite invite = FERRY__INVITE__INIT;
    invite.comm = fields->comm;
    invite.secret = (ProtobufCBinaryData){sizeof fields->secret, fields->secret};
    invite.wishes = &wishes;
    return session_send(REQUEST(INVITE, invite, &invite), NULL, 0);
}

/* Asks each daemon that greets meanwhile. */
static ncclResult_t invitation_await(struct invitation *invitation)
{
    uint64_t mark, asked = 0;
    TRY(session_want(&mark));
    while (!invitation->answered) {
        if (!session.connected)
            TRY(session_want(&(uint64_t){0}));
        if (session.connected && asked != session.epoch && !invite_send(invitation->fields))
            return error_from_errno("cannot ask the daemon for its address");
        asked = session.epoch;
        TRY(session_wait(NULL, mark));
    }
    session.kept = true;
    invitation->fields->node = session.node;
    return ncclSuccess;
}

/* An id without an address still serves a job on one node. */
static ncclResult_t root_learn(struct unique_id *fields)
{
    struct invitation invitation = {.fields = fields};
    if (!table_add(&session.invitations, fields->comm, &invitation))
        return error_from_errno("cannot allocate a unique id");
    ncclResult_t result = invitation_await(&invitation);
    table_remove(&session.invitations, fields->comm);
    TRY(result);
    if (invitation.misused)
        return error_set(ncclInvalidUsage, "%s", invitation.failure);
    if (*invitation.failure)
        log_warn("this unique id admits only ranks of this node: %s", invitation.failure);
    return ncclSuccess;
}

ncclResult_t unique_id_make(ncclUniqueId *id)
{
    struct unique_id fields = {.magic = ID_MAGIC, .version = ID_VERSION};
    if (getrandom(&fields.comm, sizeof fields.comm, 0) != sizeof fields.comm ||
        getrandom(fields.secret, sizeof fields.secret, 0) != sizeof fields.secret)
        return error_from_errno("cannot get random bytes");
    session_prepare();
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = root_learn(&fields);
    pthread_mutex_unlock(&session.lock);
    if (result == ncclSuccess)
        memcpy(id, &fields, sizeof *id);
    return result;
}

ncclResult_t unique_id_read(const ncclUniqueId *id, struct unique_id *fields)
{
    static const char magic[] = ID_MAGIC;
    memcpy(fields, id, sizeof *fields);
    if (memcmp(fields->magic, magic, sizeof magic) != 0)
        return error_set(ncclInvalidArgument,
                         "the unique id was not made by Ferry's ncclGetUniqueId: it is another "
                         "library's, or was not filled in; every rank must load Ferry");
    if (fields->version != ID_VERSION)
        return error_set(ncclInvalidArgument,
                         "the unique id has version %d, and this release of Ferry reads %d", fields->version,
                         ID_VERSION);
    return ncclSuccess;
}

/* The parent's id may have been logged, so a child's secret is the key that only the parent's ranks were
 * given. */
void member_child_id(const struct member *parent, uint64_t serial, int colour, int leader, ncclUniqueId *id)
{
    const struct site *root = &parent->sites[parent->peers[leader].node];
    struct unique_id fields = parent->id;
    fields.node = root->identity;
    fields.address = root->address;
    fields.ancestor = fields.ancestor ? fields.ancestor : parent->id.comm;
    fields.comm = hash_word(hash_word(hash_word(0, parent->id.comm), serial), (uint32_t)colour);
    memcpy(fields.secret, parent->key, sizeof fields.secret);
    memcpy(id, &fields, sizeof *id);
}
