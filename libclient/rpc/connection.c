/* Any thread may send to a daemon. Only the service thread connects, receives and closes. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "libclient/rpc/exit_wait.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

enum {
    CONNECT_TIMEOUT_MS = 20000, /* for a daemon to start and answer the hello */
    RETRY_MS = 5,
    CHECK_MS = 50,
    RESPAWN_MS = 200,
    GUEST_RESPAWN_MS = 1000, /* leaves it to the daemon's own job, if that still runs */
    BACKOFF_MS = 1000,       /* between attempts while no API call is waiting */
    BACKLOG_REQUESTS = 4096,
    BACKLOG_DESCRIPTORS = 16,
    FRAMES_PER_POLL = 32,
};

/* A request for which the socket had no room. */
struct queued_request {
    struct queued_request *next;
    struct frame_fds fds;
    size_t size;
    uint8_t data[];
};

struct connection home_connection = {.socket = -1};

void connections_reset_in_child(void)
{
    __attribute__((used, unused)) static struct connection inherited;
    for (const struct connection *each = &home_connection; each; each = each->next)
        if (each->socket >= 0)
            close(each->socket);
    if (session.process)
        inherited = home_connection;
    home_connection = (struct connection){.socket = -1};
}

/* A new connection is listed only once it is complete, since another thread may fork. */
struct connection *connection_visit(const char *daemon)
{
    struct connection **at = &home_connection.next;
    size_t count = 1;
    for (; *at && strcmp((*at)->location.name, daemon) != 0; at = &(*at)->next)
        count++;
    if (count == LIMIT_PROCESS_DAEMONS || !location_is_sibling(home_connection.location.name, daemon)) {
        errno = count == LIMIT_PROCESS_DAEMONS ? EUSERS : EINVAL;
        return NULL;
    }
    if (!*at) {
        struct connection *made = malloc(sizeof *made);
        if (!made)
            return NULL;
        *made = (struct connection){.socket = -1,
                                    .location = home_connection.location,
                                    .respawn_at = monotonic_ms() + GUEST_RESPAWN_MS};
        snprintf(made->location.name, sizeof made->location.name, "%s", daemon);
        __atomic_store_n(at, made, __ATOMIC_RELEASE);
    }
    (*at)->guests++;
    (*at)->retry_at = 0;
    return *at;
}

static struct connection *connection_of(const struct member *member)
{
    return member ? member->connection : &home_connection;
}

/* Waiting. */

static void other_version_warn(const struct connection *connection)
{
    static bool warned;
    char other[PATH_MAX];
    if (connection->location.kind != LOCATION_DEFAULT || warned || !location_find_other_version(other))
        return;
    warned = true;
    log_always(
        "the system daemon at %s does not speak this library's protocol, version %d, so the job uses a "
        "private daemon. Ferry's guide/cluster.md says how to run system daemons of both versions.",
        other, PROTOCOL_VERSION);
}

/* Once a rank has joined, keep the daemon's location, even if the system socket is briefly missing. */
ncclResult_t session_connect(const struct member *member, uint64_t *failures)
{
    struct connection *connection = connection_of(member);
    char reason[LOCATION_ERROR_BYTES];
    *failures = session.failures;
    if (connection->connected)
        return ncclSuccess;
    if ((!session.members.count && location_find(&connection->location, reason) != 0) ||
        (connection->location.kind != LOCATION_SYSTEM && location_make(&connection->location, reason) != 0))
        return error_set(ncclSystemError, "%s", reason);
    other_version_warn(connection);
    spawn_save_environment();
    process_prepare();
    TRY(session_start());
    connection->wanted = true;
    connection->retry_at = 0;
    session_wake();
    return ncclSuccess;
}

ncclResult_t session_wait_until(const struct member *member, uint64_t failures, int64_t until)
{
    const struct connection *connection = connection_of(member);
    if (member && member->cancelled)
        return error_set(ncclInvalidUsage, "the communicator was aborted while rank %u waited", member->rank);
    if (member)
        TRY(liveness_check_setup(member));
    if (connection->failed_at > failures && (errno = connection->failure_errno) == EMFILE)
        return error_from_errno("cannot reach the daemon");
    if (connection->failed_at > failures)
        return error_set(ncclSystemError, "%s", connection->failure);
    if (member && member->check) {
        TRY(member->check(member->check_context));
        if (until > monotonic_ms() + CHECK_MS)
            until = monotonic_ms() + CHECK_MS;
    }
    if (until == NEVER)
        pthread_cond_wait(&session.changed, &session.lock);
    else
        pthread_cond_clockwait(&session.changed, &session.lock, CLOCK_MONOTONIC,
                               &(struct timespec){until / 1000, until % 1000 * 1000000});
    return ncclSuccess;
}

ncclResult_t session_wait(const struct member *member, uint64_t failures)
{
    return session_wait_until(member, failures, NEVER);
}

/* Sending. */

static void queued_request_free(struct queued_request *queued)
{
    frame_fds_close(&queued->fds);
    free(queued);
}

static bool outbox_push(struct connection *connection, const Ferry__Request *request, const int *fds,
                        size_t fd_count)
{
    struct queued_request *queued = calloc(1, sizeof *queued + ferry__request__get_packed_size(request));
    if (!queued)
        return false;
    queued->size = ferry__request__pack(request, queued->data);
    for (; queued->fds.count < fd_count; queued->fds.count++) {
        if ((queued->fds.list[queued->fds.count] = fcntl(fds[queued->fds.count], F_DUPFD_CLOEXEC, 0)) < 0) {
            queued_request_free(queued);
            return false;
        }
    }
    *(connection->first ? &connection->last->next : &connection->first) = queued;
    connection->last = queued;
    connection->queued_fds += fd_count;
    if (connection->queued_count++ == 0)
        session_wake();
    return true;
}

static void outbox_pop(struct connection *connection)
{
    struct queued_request *queued = connection->first;
    connection->first = queued->next;
    connection->queued_count--;
    connection->queued_fds -= queued->fds.count;
    queued_request_free(queued);
}

/* Returns 0, or the negative errno that keeps the first queued request from being sent. */
static int outbox_flush(struct connection *connection)
{
    bool was_backlogged = connection_is_backlogged(connection);
    int result = 0;
    for (int turn = 0; connection->first && !result; turn++) {
        const struct queued_request *queued = connection->first;
        result = turn == 4 * FRAMES_PER_POLL
                     ? -EAGAIN
                     : frame_send_packed(connection->socket, queued->data, queued->size, queued->fds.list,
                                         queued->fds.count);
        if (!result)
            outbox_pop(connection);
    }
    if (was_backlogged && !connection_is_backlogged(connection))
        pthread_cond_broadcast(&session.changed);
    return result;
}

bool connection_is_backlogged(const struct connection *connection)
{
    return connection->queued_count >= BACKLOG_REQUESTS || connection->queued_fds >= BACKLOG_DESCRIPTORS;
}

/* A sender may notice the disconnect first. The service thread still drains the socket and closes it. */
bool connection_send(struct connection *connection, const Ferry__Request *request, const int *fds,
                     size_t fd_count)
{
    if (!connection->connected)
        return true;
    int result = connection->first ? -EAGAIN : frame_send(connection->socket, &request->base, fds, fd_count);
    if (result == -EPIPE || result == -ECONNRESET)
        connection->connected = false;
    return !result || !connection->connected || outbox_push(connection, request, fds, fd_count);
}

/* Connecting. */

static void connection_close(struct connection *connection)
{
    int socket = connection->socket;
    connection->socket = -1; /* first, so that a child forked now does not close a reused descriptor */
    if (socket >= 0)
        close(socket);
    while (connection->first)
        outbox_pop(connection);
    allgather_discard_partial(connection);
    networks_on_disconnect(connection);
    members_on_disconnect(connection);
    connection->connected = false;
    connection->unacked_fds = 0;
    table_free(&connection->segments);
    connection->retry_at = monotonic_ms() + RETRY_MS;
    if (connection != &home_connection)
        connection->respawn_at = monotonic_ms() + GUEST_RESPAWN_MS;
}

static void connect_give_up(struct connection *connection, int error)
{
    connection_close(connection);
    memcpy(connection->failure, connection->reason, sizeof connection->failure);
    connection->failure_errno = error;
    connection->failed_at = ++session.failures;
    connection->connecting = (struct stopwatch){0};
    connection->retry_at = monotonic_ms() + BACKOFF_MS;
    connection->wanted = false;
    pthread_cond_broadcast(&session.changed);
}

static void hello_send(struct connection *connection)
{
    Ferry__Hello hello = process_hello();
    frame_send(connection->socket, &REQUEST(HELLO, hello, &hello)->base, NULL, 0);
    snprintf(connection->reason, sizeof connection->reason,
             "the daemon at %.512s/%s did not answer within %d s", connection->location.folder,
             location_file(&connection->location, "sock").text, CONNECT_TIMEOUT_MS / 1000);
}

/* Several ranks may each start a daemon; all but the one that gets the lock file exit at once. A start fails
 * if its folder is removed meanwhile, so try twice. */
static int connect_spawn(struct connection *connection)
{
    struct location location = connection->location;
    char reason[LOCATION_ERROR_BYTES];
    int result = -1;
    pthread_mutex_unlock(&session.lock);
    for (int tries = 0; tries < 2 && result; tries++)
        if (!(result = location_make(&location, reason)))
            result = spawn_daemon(&location, reason);
    pthread_mutex_lock(&session.lock);
    if (result)
        memcpy(connection->reason, reason, sizeof reason);
    if (location.kind == LOCATION_DEFAULT && connection->location.kind == LOCATION_DEFAULT)
        memcpy(connection->location.folder, location.folder, sizeof location.folder);
    connection->retry_at = 0;
    connection->respawn_at = monotonic_ms() + RESPAWN_MS;
    return result;
}

static void connect_try(struct connection *connection, int64_t now)
{
    int result = location_connect(&connection->location, connection->reason);
    bool taken = connection->location.kind == LOCATION_DEFAULT && (result == -EPERM || result == -ENOTDIR);
    bool absent = result == -ECONNREFUSED || result == -ENOENT || taken;
    connection->retry_at = now + RETRY_MS;
    if (result >= 0) {
        connection->socket = result;
        hello_send(connection);
    } else if (absent && connection->location.kind != LOCATION_SYSTEM && now >= connection->respawn_at) {
        if ((result = connect_spawn(connection)))
            connect_give_up(connection, -result);
    } else if (!absent && result != -EAGAIN) {
        connect_give_up(connection, -result);
    }
}

static int64_t connect_progress(struct connection *connection)
{
    int64_t now = monotonic_ms();
    if (connection->connecting.read_at && stopwatch_read(&connection->connecting) >= CONNECT_TIMEOUT_MS)
        connect_give_up(connection, ETIMEDOUT);
    if (connection->socket < 0 && !connection->wanted && !session.made_id && !session.members.count) {
        connection->connecting = connection->absence = (struct stopwatch){0};
        return NEVER;
    }
    members_await_daemon(connection);
    if (connection->socket < 0 && now >= connection->retry_at) {
        stopwatch_read(&connection->connecting);
        connect_try(connection, now);
    }
    return connection->socket < 0 ? MIN(connection->retry_at, now + CHECK_MS) : now + CHECK_MS;
}

static int64_t connection_progress(struct connection *connection, struct pollfd *watch)
{
    int64_t due = connection->connected ? NEVER : connect_progress(connection);
    int stalled = outbox_flush(connection);
    *watch =
        (struct pollfd){.fd = connection->socket, .events = stalled == -EAGAIN ? POLLIN | POLLOUT : POLLIN};
    /* ETOOMANYREFS (too many descriptors in flight) has no poll event, so retry on a timer. */
    return stalled && stalled != -EAGAIN ? monotonic_ms() + 1 : due;
}

int64_t connections_progress(struct pollfd watched[static LIMIT_PROCESS_DAEMONS], size_t *count)
{
    int64_t due = connection_progress(&home_connection, &watched[0]);
    *count = 1;
    for (struct connection **at = &home_connection.next, *connection; (connection = *at);) {
        if (connection->guests) {
            int64_t own = connection_progress(connection, &watched[(*count)++]);
            due = MIN(due, own);
            at = &connection->next;
        } else {
            connection_close(connection);
            *at = connection->next;
            free(connection);
        }
    }
    return due;
}

/* Receiving. */

static void on_welcome(struct connection *connection, const Ferry__Welcome *welcome)
{
    log_info(LOG_INIT, "%s the daemon at %s/%s", connection->epoch ? "reconnected to" : "connected to",
             connection->location.folder, location_file(&connection->location, "sock").text);
    connection->connected = true;
    connection->wanted = false;
    connection->epoch = ++session.epochs;
    connection->node = welcome->node;
    if (connection == &home_connection && !table_find(&session.own_nodes, connection->node))
        table_add(&session.own_nodes, connection->node, &session);
    connection->connecting = connection->absence = (struct stopwatch){0};
    connection->respawn_at = 0;
    members_announce(connection);
    members_warn_resumed(connection);
    pthread_cond_broadcast(&session.changed);
}

static void on_refusal(struct connection *connection, const Ferry__Refusal *refusal)
{
    if (refusal->member_id) {
        member_on_refusal(refusal);
        return;
    }
    snprintf(connection->reason, sizeof connection->reason, "the daemon refused this process: %.512s",
             refusal->text);
    connect_give_up(connection, EPROTO);
}

/* Acknowledges the descriptors that the daemon sent, including any that this process had no room for. */
static void fds_acknowledge(struct connection *connection, const Ferry__Notification *message)
{
    if (message->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL)
        connection->unacked_fds += message->allgather_local->descriptors;
    for (size_t i = 0; message->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION &&
                       i < message->import_region->n_segments;
         i++)
        connection->unacked_fds += message->import_region->segments[i]->has_descriptor;
    if (connection->unacked_fds >= PROTOCOL_DESCRIPTOR_WINDOW / 2 &&
        connection_send(connection, REQUEST(FD_ACK, fd_ack, connection->unacked_fds), NULL, 0))
        connection->unacked_fds = 0;
}

static void message_dispatch_locked(struct connection *connection, const Ferry__Notification *message,
                                    struct frame_fds *fds)
{
    fds_acknowledge(connection, message);
    if (message->body_case != FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL &&
        message->body_case != FERRY__NOTIFICATION__BODY_ALLGATHER_GLOBAL)
        allgather_discard_partial(connection);

    if (message->body_case == FERRY__NOTIFICATION__BODY_WELCOME)
        on_welcome(connection, message->welcome);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_REFUSAL)
        on_refusal(connection, message->refusal);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_ID_CREATED)
        unique_id_on_reply(message->id_created);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_MISSING)
        warning_on_missing(message->missing);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_NODE_TABLE)
        rank_table_on_nodes(message->node_table);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_GLOBAL)
        allgather_on_global(connection, message->allgather_global);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_JOINED)
        member_on_joined(message->joined);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_MOVED)
        member_on_moved(message->moved);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_LEFT)
        member_on_left(message->left);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL)
        allgather_on_local(connection, message->allgather_local, fds);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_DONE)
        allgather_on_done(message->allgather_done);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_MAY_EXIT)
        exit_wait_on_done();
    else if (message->body_case == FERRY__NOTIFICATION__BODY_NETWORK)
        network_on_reply(message->network);
}

static void message_dispatch(struct connection *connection, const Ferry__Notification *message,
                             struct frame_fds *fds)
{
    pthread_mutex_lock(&session.lock);
    message_dispatch_locked(connection, message, fds);
    pthread_mutex_unlock(&session.lock);

    if (message->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION)
        member_notify(message->import_region->name->member_id, message, fds);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_WARNING)
        log_always("%s", message->warning);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_UNIMPORT)
        member_notify(message->unimport->member_id, message, fds);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_PRUNE_IMPORTS)
        member_notify(message->prune_imports->member_id, message, fds);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_IMPORT_RESULT)
        member_notify(message->import_result->name->member_id, message, fds);
    else if (message->body_case == FERRY__NOTIFICATION__BODY_REGION_REFUSED)
        member_notify(message->region_refused->name->member_id, message, fds);
}

static void connection_receive(struct connection *connection)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    for (int turn = 0; turn < FRAMES_PER_POLL && connection->socket >= 0; turn++) {
        ProtobufCMessage *message;
        struct frame_fds fds;
        int result =
            frame_receive(connection->socket, &ferry__notification__descriptor, buffer, &message, &fds);
        if (result == -EAGAIN)
            return;
        if (result == 0) {
            message_dispatch(connection, (const Ferry__Notification *)message, &fds);
            frame_free(message, &fds);
        } else {
            pthread_mutex_lock(&session.lock);
            connection_close(connection);
            pthread_mutex_unlock(&session.lock);
        }
    }
}

void connections_receive(const struct pollfd *watched, size_t count)
{
    struct connection *connection = &home_connection;
    for (size_t at = 0; at < count; at++, connection = connection->next)
        if (watched[at].revents & ~POLLOUT)
            connection_receive(connection);
}
