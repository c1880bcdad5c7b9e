/* Joins and leaves communicators, and announces their ranks again to a new daemon. */
#include "libclient/rpc/member.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "ipc/status_departure.h"
#include "libclient/rpc/network.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

enum { LEAVE_ACK_MS = 300 }; /* in case the daemon is stopped */

void *shared_page_new(const char *name, size_t size, int *fd)
{
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || ftruncate(*fd, (off_t)size) != 0 ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return NULL;
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    return page == MAP_FAILED ? NULL : page;
}

static void status_free(struct member *member)
{
    if (member->status && !member->status_taken)
        munmap(member->status, STATUS_PAGE_BYTES);
    if (member->status_fd >= 0)
        close(member->status_fd);
    member->status = NULL;
    member->status_fd = -1;
}

static void member_destroy(struct member *member)
{
    status_free(member);
    if (member->connection != &home_connection && --member->connection->guests == 0)
        session_wake();
    state_clear(&member->kept_nodes);
    state_clear(&member->kept_result);
    state_clear(&member->kept_departures);
    free(member->homes);
    free(member->peers);
    free(member->node_table);
    free(member);
}

/* Each rank needs several descriptors, and the usual soft limit is only 1024. */
static void descriptor_limit_raise(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

ncclResult_t member_new(struct member **member)
{
    session_prepare();
    descriptor_limit_raise();
    struct member *made = calloc(1, sizeof *made);
    if (!made)
        return error_from_errno("cannot allocate a rank");
    made->forks = session.forks;
    made->connection = &home_connection;
    if (!(made->status = shared_page_new("ferry-status", STATUS_PAGE_BYTES, &made->status_fd))) {
        ncclResult_t result = error_from_errno("cannot make a status page");
        member_destroy(made);
        return result;
    }
    made->status->version = STATUS_PAGE_VERSION;
    *member = made;
    return ncclSuccess;
}

ncclResult_t member_check_own(const struct member *member)
{
    if (member->forks == session.forks)
        return ncclSuccess;
    return error_set(ncclInvalidUsage,
                     "the communicator belongs to the process that this one was forked from");
}

/* Saves which ranks have departed, to tell a restarted daemon. */
static void departures_copy(struct member *member)
{
    uint64_t departed = __atomic_load_n(&member->status->departed, __ATOMIC_ACQUIRE);
    for (uint32_t rank = 0; rank < member->local_ranks; rank++) {
        member->local_peers[rank].departed = departed >> rank & 1;
        if (member->local_peers[rank].departed)
            member->local_peers[rank].departure = member->status->departures[rank];
    }
    state_keep_departures(member);
}

static Ferry__Leave leave_of(const struct member *member)
{
    Ferry__Leave leave = FERRY__LEAVE__INIT;
    leave.member_id = member->number;
    leave.aborted = member->aborted;
    return leave;
}

static Ferry__Join join_of(struct member *member)
{
    Ferry__Join join = FERRY__JOIN__INIT;
    join.member_id = member->number;
    /* A daemon that restarts in a recreated folder has a new identity, so translate this node's old ones. */
    join.node = table_find(&session.own_nodes, member->id.node) ? home_connection.node : member->id.node;
    join.comm = member->id.comm;
    join.secret = (ProtobufCBinaryData){sizeof member->id.secret, member->id.secret};
    join.rank = member->rank;
    join.ranks = member->ranks;
    join.name = member->name;
    join.backend = member->backend;
    join.device = member->device;
    join.bus_id = member->bus_id;
    join.has_job = join.has_derived = join.derived = member->id.ancestor != 0;
    join.job = member->id.ancestor;
    join.has_warning_ms = join.has_deadlock_ms = true;
    join.warning_ms = (uint32_t)setting_int(SETTING_FERRY_WAIT_WARNING);
    join.deadlock_ms = (uint32_t)setting_int(SETTING_FERRY_DEADLOCK_TIMEOUT);
    join.allgathers = member->allgathers;
    return join;
}

static bool join_send(struct member *member)
{
    Ferry__SpareId spares[PROTOCOL_SPARE_IDS], *list[PROTOCOL_SPARE_IDS];
    Ferry__IdCreator creator = id_creator_of(&member->id), spare_creators[PROTOCOL_SPARE_IDS];
    for (size_t at = 0; at < member->spare_id_count; at++) {
        struct unique_id *id = &member->spare_ids[at];
        Ferry__SpareId *spare = list[at] = &spares[at];
        ferry__spare_id__init(spare);
        spare->node = id->node;
        spare->comm = id->comm;
        spare->secret = (ProtobufCBinaryData){sizeof id->secret, id->secret};
        spare->root = (ProtobufCBinaryData){sizeof id->address, (uint8_t *)&id->address};
        spare_creators[at] = id_creator_of(id);
        spare->creator = &spare_creators[at];
    }
    Ferry__NetOptions options = net_options_read();
    Ferry__Join join = join_of(member);
    join.options = &options;
    join.has_root = true;
    join.root = (ProtobufCBinaryData){sizeof member->id.address, (uint8_t *)&member->id.address};
    join.creator = member->id.ancestor ? NULL : &creator;
    join.has_fetched = join.fetched = member->id_is_fetched;
    join.has_guest = join.guest = member->connection != &home_connection;
    join.has_again = join.again = member->multi_node;
    join.n_spares = member->spare_id_count;
    join.spares = list;
    member->id_is_fetched = false;
    return connection_send(member->connection, REQUEST(JOIN, join, &join), &member->status_fd, 1);
}

static bool rejoin_send(struct member *member)
{
    Ferry__Peer peers[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
    for (uint32_t rank = 0; rank < member->local_ranks; rank++) {
        const struct local_peer *known = &member->local_peers[rank];
        const struct member_peer *shown = &member->peers[known->rank];
        Ferry__Peer *peer = list[rank] = &peers[rank];
        ferry__peer__init(peer);
        peer->process = shown->process;
        peer->pid = shown->pid;
        peer->started = known->started;
        peer->host = (char *)shown->host;
        peer->rank = known->rank;
        peer->has_departure = known->departed;
        peer->departure = known->departure;
    }
    Ferry__LocalGroup group = FERRY__LOCAL_GROUP__INIT;
    group.key = (ProtobufCBinaryData){sizeof member->key, member->key};
    group.has_salt = true;
    group.salt = (ProtobufCBinaryData){sizeof member->salt, member->salt};
    group.n_peers = member->local_ranks;
    group.peers = list;
    Ferry__Leave leave = leave_of(member);
    Ferry__Join join = join_of(member);
    join.local_group = &group;
    join.leave = member->state == MEMBER_LEFT ? &leave : NULL;
    Ferry__NetOptions options = net_options_read();
    int fds[] = {member->status_fd, state_offer(member, &join)};
    size_t first = join.leave != NULL, end = 1 + (fds[1] >= 0);
    join.options = fds[1] >= 0 ? &options : NULL;
    bool sent = connection_send(member->connection, REQUEST(JOIN, join, &join), fds + first, end - first);
    if (fds[1] >= 0)
        close(fds[1]);
    return sent;
}

static bool member_announce(struct member *member)
{
    if (member->state == MEMBER_JOINING)
        return member->answered || join_send(member);
    if (member->state != MEMBER_JOINED)
        return member->state != MEMBER_LEFT || rejoin_send(member);
    departures_copy(member);
    if (!rejoin_send(member))
        return false;
    allgather_announce(member);
    if (member->handlers)
        member->handlers->announce(member->context);
    network_announce(member);
    return true;
}

void members_announce(const struct connection *connection)
{
    struct member *member;
    TABLE_EACH (&session.members, member) {
        if (member->connection != connection || member_announce(member))
            continue;
        log_warn("cannot announce rank %u of communicator %s to the daemon: %m", member->rank,
                 member->comm_id);
        if (member->nodes > 1)
            member_lose_daemon(member);
    }
}

void member_fail_call(struct member *member, ncclResult_t call_result, const char *text)
{
    member->call_result = call_result;
    snprintf(member->refusal, sizeof member->refusal, "%s", text);
    member->answered = true;
    pthread_cond_broadcast(&session.changed);
}

/* A join is sent again, and the new daemon sends the whole table of nodes. */
void members_on_disconnect(const struct connection *connection)
{
    struct member *member;
    TABLE_EACH (&session.members, member) {
        if (member->connection != connection)
            continue;
        if (member->handlers)
            member->handlers->disconnected(member->context);
        if (member->state == MEMBER_JOINING && !member->answered) {
            member->nodes = 0;
            state_clear(&member->kept_nodes);
        }
    }
}

void member_on_joined(const Ferry__Joined *joined)
{
    struct member *member = table_find(&session.members, joined->member_id);
    const Ferry__LocalGroup *group = joined->local_group;
    if (!member || member->state != MEMBER_JOINING || member->answered ||
        group->n_peers > LIMIT_LOCAL_RANKS || group->key.len != sizeof member->key ||
        !rank_table_finish(member, group))
        return;
    memcpy(member->key, group->key.data, sizeof member->key);
    if (group->salt.len == sizeof member->salt)
        memcpy(member->salt, group->salt.data, sizeof member->salt);
    member->state = MEMBER_JOINED;
    member->answered = true;
    pthread_cond_broadcast(&session.changed);
}

/* If the other daemon is not connected yet, the join is sent once it is. */
void member_on_moved(const Ferry__Moved *moved)
{
    char text[LIMIT_REASON_BYTES];
    struct member *member = table_find(&session.members, moved->member_id);
    bool moves = member && member->state == MEMBER_JOINING && !member->answered &&
                 member->connection == &home_connection;
    struct connection *connection = moves ? connection_visit(moved->daemon) : NULL;
    if (connection)
        member->connection = connection;
    if (!moves || (connection && join_send(member)))
        return;
    if (errno == EUSERS)
        snprintf(text, sizeof text, "a process may use the daemons of at most %d jobs",
                 LIMIT_PROCESS_DAEMONS);
    else
        snprintf(text, sizeof text, "cannot join at the daemon of another job on this node: %m");
    member_fail_call(member, ncclSystemError, text);
}

void member_on_refusal(const Ferry__Refusal *refusal)
{
    struct member *member = table_find(&session.members, refusal->member_id);
    if (!member || member->state == MEMBER_FAILED || member->state == MEMBER_LEFT)
        return;
    if (member->state == MEMBER_JOINED && !member->item) {
        log_warn("the daemon refused rank %u of communicator %s: %s", member->rank, member->comm_id,
                 refusal->text);
        if (member->nodes > 1)
            member_lose_daemon(member);
        return;
    }
    member_fail_call(member,
                     refusal->kind == FERRY__REFUSAL__KIND__USAGE    ? ncclInvalidUsage
                     : refusal->kind == FERRY__REFUSAL__KIND__REMOTE ? ncclRemoteError
                                                                     : ncclSystemError,
                     refusal->text);
}

void member_on_left(uint64_t number)
{
    const struct member *member = table_find(&session.members, number);
    if (member && member->state == MEMBER_LEFT)
        member_destroy(table_remove(&session.members, number));
    pthread_cond_broadcast(&session.changed);
}

void member_set_handlers(struct member *member, const struct member_handlers *handlers, void *context)
{
    member->handlers = handlers;
    member->context = context;
}

void member_clear_handlers(struct member *member)
{
    pthread_mutex_lock(&session.lock);
    member->handlers = NULL;
    while (member->notifying)
        pthread_cond_wait(&session.changed, &session.lock);
    pthread_mutex_unlock(&session.lock);
}

/* A member without handlers is about to leave, and the daemon then answers its peers for it. */
void member_notify(uint64_t number, const Ferry__Notification *notification, struct frame_fds *fds)
{
    pthread_mutex_lock(&session.lock);
    struct member *member = table_find(&session.members, number);
    const struct member_handlers *handlers = member ? member->handlers : NULL;
    if (handlers) {
        member->notifying = true;
        pthread_mutex_unlock(&session.lock);
        handlers->notify(member->context, notification, fds);
        pthread_mutex_lock(&session.lock);
        member->notifying = false;
        if (!member->handlers)
            pthread_cond_broadcast(&session.changed);
    }
    pthread_mutex_unlock(&session.lock);
}

void member_watch(struct member *member, ncclResult_t (*check)(void *context), void *context)
{
    member->check = check;
    member->check_context = context;
}

/* An aborted rank still joins if the daemon is connected, so that its peers learn of the abort. */
static ncclResult_t join_await(struct member *member)
{
    uint64_t failures;
    if (member->cancelled && !member->connection->connected)
        return session_wait(member, 0);
    TRY(session_connect(member, &failures));
    if (!table_add(&session.members, session.numbers + 1, member))
        return error_from_errno("cannot allocate a rank");
    member->number = ++session.numbers;
    member->state = MEMBER_JOINING;
    if (!join_send(member))
        return error_from_errno("cannot send the daemon a status page");
    while (!member->answered)
        TRY(member_wait(member, failures));
    /* The callback may know the root cause, of which the daemon's error is only a consequence. */
    if (member->call_result == ncclRemoteError && member->check)
        TRY(member->check(member->check_context));
    return member->state == MEMBER_JOINED ? ncclSuccess
                                          : error_set(member->call_result, "%s", member->refusal);
}

static void member_describe(struct member *member, const struct member_info *info)
{
    snprintf(member->comm_id, sizeof member->comm_id, "%016" PRIx64, member->id.comm);
    snprintf(member->name, sizeof member->name, "%s", info->name ? info->name : "");
    snprintf(member->backend, sizeof member->backend, "%s", info->backend ? info->backend : "");
    snprintf(member->bus_id, sizeof member->bus_id, "%s", info->bus_id ? info->bus_id : "");
    member->device = info->device;
}

ncclResult_t member_join(struct member *member, const ncclUniqueId *id, int rank, int nranks,
                         const struct member_info *info)
{
    TRY(member_check_own(member));
    if (rank < 0 || rank >= nranks)
        return error_set(ncclInvalidArgument, "rank is %d, and must be from 0 to nranks - 1; nranks is %d",
                         rank, nranks);
    TRY(unique_id_read(id, &member->id));
    if (!(member->peers = calloc(nranks < LIMIT_RANKS ? (size_t)nranks : LIMIT_RANKS, sizeof *member->peers)))
        return error_from_errno("cannot allocate a rank");
    member->rank = (uint32_t)rank;
    member->ranks = (uint32_t)nranks;
    bool warns = member->warning.call;
    if (!warns)
        member_warning_start(member, "init");
    ncclResult_t result = unique_id_is_fixed(&member->id) ? fixed_id_resolve(member) : ncclSuccess;
    member_describe(member, info ? info : &(struct member_info){.device = -1});

    pthread_mutex_lock(&session.lock);
    if (result == ncclSuccess)
        result = join_await(member);
    member->check = NULL;
    if (result != ncclSuccess && member->state != MEMBER_JOINED)
        member->state = MEMBER_FAILED;
    pthread_mutex_unlock(&session.lock);
    fixed_id_close(member);
    if (!warns)
        member_warning_stop(member);
    return result;
}

void member_cancel(struct member *member)
{
    pthread_mutex_lock(&session.lock);
    member->cancelled = true;
    pthread_cond_broadcast(&session.changed);
    pthread_mutex_unlock(&session.lock);
}

static void member_leave(struct member *member)
{
    Ferry__Leave leave = leave_of(member);
    connection_send(member->connection, REQUEST(LEAVE, leave, &leave), NULL, 0);
    if (member->connection != &home_connection)
        connection_send(&home_connection, REQUEST(GUEST_LEFT, guest_left, member->number), NULL, 0);
    if (member->state == MEMBER_JOINED) {
        liveness_leave(member);
        departures_copy(member);
        status_free(member);
        member->state = MEMBER_LEFT;
    } else {
        member_destroy(table_remove(&session.members, member->number));
    }
}

static bool member_is_connected(uint64_t number)
{
    const struct member *member = table_find(&session.members, number);
    return member && member->connection->connected;
}

/* The daemon acknowledges an abort once no local peer is writing to this rank's windows. */
static void leave_ack_await(uint64_t number)
{
    int64_t until = monotonic_ms() + LEAVE_ACK_MS;
    struct timespec deadline = {until / 1000, until % 1000 * 1000000};
    while (member_is_connected(number) &&
           !pthread_cond_clockwait(&session.changed, &session.lock, CLOCK_MONOTONIC, &deadline))
        ;
}

void member_free(struct member *member, bool aborted)
{
    if (!member)
        return;
    if (!member->number) {
        member_destroy(member);
    } else if (member->forks != session.forks) {
        status_free(member);
    } else {
        network_close(member, aborted);
        pthread_mutex_lock(&session.lock);
        uint64_t number = member->number;
        bool has_local_peers = member->local_ranks > 1;
        bool leaves_nodes = !aborted && member->nodes > 1;
        member->aborted = aborted;
        member_leave(member);
        if ((aborted && has_local_peers) || leaves_nodes)
            leave_ack_await(number);
        /* A daemon that is being killed still takes the request, and the process may exit next. */
        if (leaves_nodes && !member_is_connected(number)) {
            member_await_daemon(number);
            leave_ack_await(number);
        }
        pthread_mutex_unlock(&session.lock);
    }
}

struct status_page *member_status(const struct member *member)
{
    return member->status;
}

struct status_page *member_take_status(struct member *member)
{
    member->status_taken = true;
    return member->status;
}

const struct member_peer *member_peer(const struct member *member, int rank)
{
    return &member->peers[rank];
}

bool member_has_allgathered(const struct member *member)
{
    return member->allgathers > 0;
}

int member_nodes(const struct member *member)
{
    return (int)member->nodes;
}

const char *member_comm_id(const struct member *member)
{
    return member->comm_id;
}
