/* Makes, derives and checks the ids of communicators. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

#define ID_MAGIC {'F', 'e', 'r', 'r', 'y', 'I', 'D'}

enum { ID_VERSION = 1, MOST_SECRET_BYTES = 4096 };

static_assert(sizeof(struct unique_id) == sizeof(ncclUniqueId), "the layout is shared between releases");

struct id_request {
    struct unique_id *fields;
    const struct member *member; /* whose abort ends the wait, or NULL */
    const char *shared_secret;
    bool listens;
    bool answered, misused;
    char failure[2 * LIMIT_REASON_BYTES];
};

Ferry__NetOptions net_options_read(void)
{
    Ferry__NetOptions options = FERRY__NET_OPTIONS__INIT;
    options.interfaces = (char *)setting_text(SETTING_NCCL_SOCKET_IFNAME);
    options.family = (uint32_t)setting_int(SETTING_NCCL_SOCKET_FAMILY);
    options.first_port = (uint32_t)(setting_int(SETTING_FERRY_PORT_RANGE) >> 16);
    options.last_port = (uint16_t)setting_int(SETTING_FERRY_PORT_RANGE);
    options.connect_timeout = (uint32_t)setting_int(SETTING_FERRY_CONNECT_TIMEOUT);
    options.peer_timeout = (uint32_t)setting_int(SETTING_FERRY_PEER_TIMEOUT);
    options.has_restart_timeout = true;
    options.restart_timeout = (uint32_t)setting_int(SETTING_FERRY_RESTART_TIMEOUT);
    options.has_preferred_subnet = session.fixed_address.family;
    options.preferred_subnet =
        (ProtobufCBinaryData){sizeof session.fixed_address, (uint8_t *)&session.fixed_address};
    return options;
}

Ferry__IdCreator id_creator_of(struct unique_id *fields)
{
    Ferry__IdCreator creator = FERRY__ID_CREATOR__INIT;
    fields->creator_host[sizeof fields->creator_host - 1] = '\0';
    creator.host = fields->creator_host;
    creator.pid = fields->creator_pid;
    creator.started = fields->creator_started;
    return creator;
}

void unique_id_on_reply(const Ferry__IdCreated *reply)
{
    struct id_request *request = table_find(&session.id_requests, reply->comm);
    if (!request || request->answered)
        return;
    struct unique_id *fields = request->fields;
    if (reply->address.len == sizeof fields->address)
        memcpy(&fields->address, reply->address.data, sizeof fields->address);
    if (reply->secret.len == sizeof fields->secret)
        memcpy(fields->secret, reply->secret.data, sizeof fields->secret);
    fields->node = home_connection.node;
    fields->creator_pid = reply->creator->pid;
    fields->creator_started = reply->creator->started;
    snprintf(fields->creator_host, sizeof fields->creator_host, "%s", reply->creator->host);
    snprintf(request->failure, sizeof request->failure, "%s", reply->failure ? reply->failure : "");
    request->misused = reply->bad_settings;
    request->answered = true;
    pthread_cond_broadcast(&session.changed);
}

static bool id_request_send(const struct id_request *request)
{
    struct unique_id *fields = request->fields;
    Ferry__NetOptions options = net_options_read();
    Ferry__CreateId message = FERRY__CREATE_ID__INIT;
    message.comm = fields->comm;
    message.secret = (ProtobufCBinaryData){sizeof fields->secret, fields->secret};
    message.options = request->listens ? &options : NULL;
    message.shared_secret = (char *)request->shared_secret;
    return connection_send(&home_connection, REQUEST(CREATE_ID, create_id, &message), NULL, 0);
}

/* Repeats the request after each reconnection. */
static ncclResult_t id_request_await(struct id_request *request)
{
    uint64_t failures, asked = 0;
    TRY(session_connect(NULL, &failures));
    while (!request->answered) {
        if (!home_connection.connected)
            TRY(session_connect(NULL, &(uint64_t){0}));
        if (home_connection.connected && asked != home_connection.epoch && !id_request_send(request))
            return error_from_errno("cannot ask the daemon for its address");
        asked = home_connection.epoch;
        TRY(session_wait(request->member, failures));
    }
    session.made_id = true;
    return ncclSuccess;
}

/* Asks the daemon to fill in the id. An id without an address still works on one node. */
static ncclResult_t id_request_run(struct id_request *request)
{
    uint64_t comm = request->fields->comm;
    if (request->shared_secret && strlen(request->shared_secret) > MOST_SECRET_BYTES)
        return error_set(ncclInvalidArgument, "FERRY_COMM_SECRET may have at most %d bytes",
                         MOST_SECRET_BYTES);
    session_prepare();
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = table_add(&session.id_requests, comm, request)
                              ? id_request_await(request)
                              : error_from_errno("cannot allocate a unique id");
    table_remove(&session.id_requests, comm);
    pthread_mutex_unlock(&session.lock);
    TRY(result);
    if (request->misused)
        return error_set(ncclInvalidUsage, "%s", request->failure);
    if (*request->failure)
        log_warn("this unique id admits only ranks of this node: %s", request->failure);
    return ncclSuccess;
}

static ncclResult_t id_randomize(struct unique_id *fields)
{
    *fields = (struct unique_id){.magic = ID_MAGIC, .version = ID_VERSION};
    if (getrandom(&fields->comm, sizeof fields->comm, 0) != sizeof fields->comm ||
        getrandom(fields->secret, sizeof fields->secret, 0) != sizeof fields->secret)
        return error_from_errno("cannot get random bytes");
    return ncclSuccess;
}

static ncclResult_t id_make(bool listens, ncclUniqueId *id)
{
    struct unique_id fields;
    TRY(id_randomize(&fields));
    TRY(id_request_run(&(struct id_request){.fields = &fields, .listens = listens}));
    memcpy(id, &fields, sizeof *id);
    return ncclSuccess;
}

ncclResult_t unique_id_make(ncclUniqueId *id)
{
    return id_make(true, id);
}

ncclResult_t unique_id_make_local(ncclUniqueId *id)
{
    return id_make(false, id);
}

ncclResult_t unique_id_make_fixed(const char *setting, ncclUniqueId *id)
{
    struct unique_id fields = {.magic = ID_MAGIC, .version = ID_VERSION};
    TRY(fixed_id_parse(setting, &fields));
    memcpy(id, &fields, sizeof *id);
    return ncclSuccess;
}

bool unique_id_is_fixed(const struct unique_id *fields)
{
    return !fields->node && !fields->comm && fields->address.family;
}

ncclResult_t unique_id_make_public(struct member *member, struct unique_id *public)
{
    TRY(id_randomize(public));
    struct unique_id own = *public;
    TRY(id_request_run(&(struct id_request){.fields = &own,
                                            .member = member,
                                            .shared_secret = setting_text(SETTING_FERRY_COMM_SECRET),
                                            .listens = true}));
    member->id = own;
    memcpy(own.secret, public->secret, sizeof own.secret);
    *public = own;
    return ncclSuccess;
}

/* The daemon derives the secret, so that jobs need not link libcrypto. */
ncclResult_t unique_id_adopt_public(struct member *member, const struct unique_id *public)
{
    struct unique_id scratch;
    TRY(id_randomize(&scratch));
    memcpy(scratch.secret, public->secret, sizeof scratch.secret);
    TRY(id_request_run(&(struct id_request){
        .fields = &scratch, .member = member, .shared_secret = setting_text(SETTING_FERRY_COMM_SECRET)}));
    member->id = *public;
    memcpy(member->id.secret, scratch.secret, sizeof scratch.secret);
    return ncclSuccess;
}

bool unique_id_is_readable(const struct unique_id *fields)
{
    static const char magic[] = ID_MAGIC;
    return memcmp(fields->magic, magic, sizeof magic) == 0 && fields->version == ID_VERSION;
}

void member_add_spare_id(struct member *member, const ncclUniqueId *id)
{
    assert(member->spare_id_count < PROTOCOL_SPARE_IDS);
    struct unique_id *fields = memcpy(&member->spare_ids[member->spare_id_count], id, sizeof *id);
    member->spare_id_count += unique_id_is_readable(fields) && !unique_id_is_fixed(fields);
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

/* The parent's id may have been logged, so the child's secret is the key that only its ranks have. */
void member_child_id(const struct member *parent, uint64_t serial, int colour, int leader, ncclUniqueId *id)
{
    const struct member_node *root = &parent->node_table[parent->peers[leader].node];
    struct unique_id fields = parent->id;
    fields.node = root->identity;
    fields.address = root->address;
    if (parent->homes && parent->homes[leader].identity) {
        fields.node = parent->homes[leader].identity;
        fields.address = parent->homes[leader].address;
    }
    fields.ancestor = fields.ancestor ? fields.ancestor : parent->id.comm;
    fields.comm = hash_word(hash_word(hash_word(0, parent->id.comm), serial), (uint32_t)colour);
    memcpy(fields.secret, parent->key, sizeof fields.secret);
    memcpy(id, &fields, sizeof *id);
}
