/* The process's one connection to its daemon. Any thread sends; only the service thread opens, reads and
 * closes. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "libclient/error.h"
#include "libclient/session/session.h"

enum {
    PATIENCE_MS = 20000, /* for a daemon to appear and greet */
    RETRY_MS = 5,
    CHECK_MS = 50,
    RELAUNCH_MS = 200,
    REST_MS = 1000, /* after giving up, when no call waits */
    BEHIND_REQUESTS = 4096,
    BEHIND_DESCRIPTORS = 16,
    FRAMES_PER_TURN = 32,
};

/* A request for which the socket had no room. */
struct parcel {
    struct parcel *next;
    struct frame_fds fds;
    size_t size;
    uint8_t data[];
};

static struct connection {
    int socket;
    struct place place;
    struct stopwatch search; /* the one under way, or zeros */
    int64_t retry_at, launch_at;
    char fault[PLACE_FAULT_BYTES]; /* why the latest try failed */

    uint64_t failures; /* searches given up */
    char failure[PLACE_FAULT_BYTES];
    int failure_errno;

    struct parcel *first, *last;
    size_t parcels, parcel_fds;
    uint32_t unreceipted;
} connection = {.socket = -1};

void session_disown(void)
{
    __attribute__((used, unused)) static struct parcel *inherited;
    if (connection.first)
        inherited = connection.first;
    if (connection.socket >= 0)
        close(connection.socket);
    connection = (struct connection){.socket = -1};
}

/* Waiting. */

static void other_version_warn(void)
{
    static bool warned;
    char other[PATH_MAX];
    if (connection.place.kind != PLACE_DEFAULT || warned || !place_find_other_version(other))
        return;
    warned = true;
    log_always(
        "the system daemon at %s does not speak this library's protocol, version %d, so the job uses a "
        "private daemon. Ferry's guide/cluster.md says how to run system daemons of both versions.",
        other, PROTOCOL_VERSION);
}

/* Ranks that have met stay with their place, even if the system's socket is missing for a moment. */
ncclResult_t session_want(uint64_t *mark)
{
    char fault[PLACE_FAULT_BYTES];
    *mark = connection.failures;
    if (session.connected)
        return ncclSuccess;
    if ((!session.members.count && place_find(&connection.place, fault) != 0) ||
        (connection.place.kind != PLACE_SYSTEM && place_make(&connection.place, fault) != 0))
        return error_set(ncclSystemError, "%s", fault);
    other_version_warn();
    session_launch_prepare();
    TRY(session_start());
    session.wanted = true;
    connection.retry_at = 0;
    session_ring();
    return ncclSuccess;
}

ncclResult_t session_wait_until(const struct member *member, uint64_t mark, int64_t until)
{
    if (member && member->cancelled)
        return error_set(ncclInvalidUsage, "the communicator was aborted while rank %u waited", member->rank);
    if (member)
        TRY(liveness_check_setup(member));
    if (connection.failures != mark && (errno = connection.failure_errno) == EMFILE)
        return error_from_errno("cannot reach the daemon");
    if (connection.failures != mark)
        return error_set(ncclSystemError, "%s", connection.failure);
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

ncclResult_t session_wait(const struct member *member, uint64_t mark)
{
    return session_wait_until(member, mark, NEVER);
}

/* Sending. */

static void parcel_free(struct parcel *parcel)
{
    frame_fds_close(&parcel->fds);
    free(parcel);
}

static bool outbox_push(const Ferry__Request *request, const int *fds, size_t fd_count)
{
    struct parcel *parcel = calloc(1, sizeof *parcel + ferry__request__get_packed_size(request));
    if (!parcel)
        return false;
    parcel->size = ferry__request__pack(request, parcel->data);
    for (; parcel->fds.count < fd_count; parcel->fds.count++) {
        if ((parcel->fds.list[parcel->fds.count] = fcntl(fds[parcel->fds.count], F_DUPFD_CLOEXEC, 0)) < 0) {
            parcel_free(parcel);
            return false;
        }
    }
    *(connection.first ? &connection.last->next : &connection.first) = parcel;
    connection.last = parcel;
    connection.parcel_fds += fd_count;
    if (connection.parcels++ == 0)
        session_ring();
    return true;
}

static void outbox_pop(void)
{
    struct parcel *parcel = connection.first;
    connection.first = parcel->next;
    connection.parcels--;
    connection.parcel_fds -= parcel->fds.count;
    parcel_free(parcel);
}

/* Returns 0, or why the first parcel cannot go yet. */
static int outbox_flush(void)
{
    bool was_behind = session_is_behind();
    int result = 0;
    for (int turn = 0; connection.first && !result; turn++) {
        const struct parcel *parcel = connection.first;
        result = turn == 4 * FRAMES_PER_TURN
                     ? -EAGAIN
                     : frame_send_packed(connection.socket, parcel->data, parcel->size, parcel->fds.list,
                                         parcel->fds.count);
        if (!result)
            outbox_pop();
    }
    if (was_behind && !session_is_behind())
        pthread_cond_broadcast(&session.changed);
    return result;
}

bool session_is_behind(void)
{
    return connection.parcels >= BEHIND_REQUESTS || connection.parcel_fds >= BEHIND_DESCRIPTORS;
}

/* A sender may be the first to find the daemon gone. The service thread still reads to the end, and closes.
 */
bool session_send(const Ferry__Request *request, const int *fds, size_t fd_count)
{
    if (!session.connected)
        return true;
    int result = connection.first ? -EAGAIN : frame_send(connection.socket, &request->base, fds, fd_count);
    if (result == -EPIPE || result == -ECONNRESET)
        session.connected = false;
    return !result || !session.connected || outbox_push(request, fds, fd_count);
}

/* Connecting. */

static void connection_close(void)
{
    int socket = connection.socket;
    connection.socket = -1; /* first, so that a fork meanwhile closes no stranger's descriptor */
    if (socket >= 0)
        close(socket);
    while (connection.first)
        outbox_pop();
    exchange_discard_partial();
    imports_discard_partial();
    networks_note_loss();
    members_note_loss();
    session.connected = false;
    connection.unreceipted = 0;
    connection.retry_at = monotonic_ms() + RETRY_MS;
}

static void search_give_up(int error)
{
    connection_close();
    memcpy(connection.failure, connection.fault, sizeof connection.failure);
    connection.failure_errno = error;
    connection.failures++;
    connection.search = (struct stopwatch){0};
    connection.retry_at = monotonic_ms() + REST_MS;
    session.wanted = false;
    pthread_cond_broadcast(&session.changed);
}

static void hello_send(void)
{
    Ferry__Hello hello = hello_of(session.process);
    frame_send(connection.socket, &REQUEST(HELLO, hello, &hello)->base, NULL, 0);
    snprintf(connection.fault, sizeof connection.fault, "the daemon at %.512s/%s did not answer within %d s",
             connection.place.folder, place_file(&connection.place, "sock").text, PATIENCE_MS / 1000);
}

/*
 * Racing ranks each start a daemon. All but the one that gets the lock exit at once. A start fails if the
 * folder is removed under it, so only a second failure counts.
 */
static int daemon_launch(void)
{
    struct place place = connection.place;
    char fault[PLACE_FAULT_BYTES];
    int result = -1;
    pthread_mutex_unlock(&session.lock);
    for (int tries = 0; tries < 2 && result; tries++)
        if (!(result = place_make(&place, fault)))
            result = session_launch(&place, fault);
    pthread_mutex_lock(&session.lock);
    if (result)
        memcpy(connection.fault, fault, sizeof fault);
    if (place.kind == PLACE_DEFAULT && connection.place.kind == PLACE_DEFAULT)
        memcpy(connection.place.folder, place.folder, sizeof place.folder);
    connection.retry_at = 0;
    connection.launch_at = monotonic_ms() + RELAUNCH_MS;
    return result;
}

static void search_try(int64_t now)
{
    int result = place_connect(&connection.place, connection.fault);
    bool taken = connection.place.kind == PLACE_DEFAULT && (result == -EPERM || result == -ENOTDIR);
    bool absent = result == -ECONNREFUSED || result == -ENOENT || taken;
    connection.retry_at = now + RETRY_MS;
    if (result >= 0) {
        connection.socket = result;
        hello_send();
    } else if (absent && connection.place.kind != PLACE_SYSTEM && now >= connection.launch_at) {
        if ((result = daemon_launch()))
            search_give_up(-result);
    } else if (!absent && result != -EAGAIN) {
        search_give_up(-result);
    }
}

static int64_t search_advance(void)
{
    int64_t now = monotonic_ms();
    if (connection.search.read_at && stopwatch_read(&connection.search) >= PATIENCE_MS)
        search_give_up(ETIMEDOUT);
    if (connection.socket < 0 && !session.wanted && !session.kept && !session.members.count) {
        connection.search = (struct stopwatch){0};
        return NEVER;
    }
    if (connection.socket < 0 && now >= connection.retry_at) {
        stopwatch_read(&connection.search);
        search_try(now);
    }
    return connection.socket < 0 ? connection.retry_at : now + CHECK_MS;
}

int64_t session_advance(struct pollfd *watch)
{
    int64_t due = session.connected ? NEVER : search_advance();
    int stalled = outbox_flush();
    *watch =
        (struct pollfd){.fd = connection.socket, .events = stalled == -EAGAIN ? POLLIN | POLLOUT : POLLIN};
    /* Nothing signals that the kernel will take descriptors again. */
    return stalled && stalled != -EAGAIN ? monotonic_ms() + 1 : due;
}

/* Receiving. */

static void welcome_note(const Ferry__Welcome *welcome)
{
    log_info(LOG_INIT, "%s the daemon at %s/%s", session.epoch ? "reconnected to" : "connected to",
             connection.place.folder, place_file(&connection.place, "sock").text);
    session.connected = true;
    session.wanted = false;
    session.epoch++;
    session.node = welcome->node;
    if (!table_find(&session.own_nodes, session.node))
        table_add(&session.own_nodes, session.node, &session);
    connection.search = (struct stopwatch){0};
    connection.launch_at = 0;
    members_announce();
    pthread_cond_broadcast(&session.changed);
}

static void refusal_note(const Ferry__Refusal *refusal)
{
    if (refusal->rank_id) {
        member_note_refusal(refusal);
        return;
    }
    snprintf(connection.fault, sizeof connection.fault, "the daemon refused this process: %.512s",
             refusal->text);
    search_give_up(EPROTO);
}

/* Counts what was sent, not what arrived: this process may have had no room for all. */
static void receipt_note(const Ferry__Notification *notice)
{
    if (notice->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL)
        connection.unreceipted += notice->allgather_local->descriptors;
    for (size_t i = 0; notice->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION &&
                       i < notice->import_region->n_segments;
         i++)
        connection.unreceipted += notice->import_region->segments[i]->has_descriptor;
    if (connection.unreceipted >= PROTOCOL_DESCRIPTOR_WINDOW / 2 &&
        session_send(REQUEST(FD_ACK, fd_ack, connection.unreceipted), NULL, 0))
        connection.unreceipted = 0;
}

static void notice_dispatch_locked(const Ferry__Notification *notice, struct frame_fds *fds)
{
    receipt_note(notice);
    if (notice->body_case != FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL &&
        notice->body_case != FERRY__NOTIFICATION__BODY_ALLGATHER_GLOBAL)
        exchange_discard_partial();
    if (notice->body_case != FERRY__NOTIFICATION__BODY_IMPORT_REGION)
        imports_discard_partial();

    if (notice->body_case == FERRY__NOTIFICATION__BODY_WELCOME)
        welcome_note(notice->welcome);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_REFUSAL)
        refusal_note(notice->refusal);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_ID_CREATED)
        unique_id_note_invited(notice->id_created);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_MISSING)
        warning_note_missing(notice->missing);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_NODE_TABLE)
        directory_note(notice->node_table);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_GLOBAL)
        exchange_note_gathered(notice->allgather_global);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_JOINED)
        member_note_joined(notice->joined);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_LEFT)
        member_note_left(notice->left);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL)
        exchange_note_shared(notice->allgather_local, fds);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_DONE)
        exchange_note_finished(notice->allgather_done);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_NETWORK)
        network_note_reply(notice->network);
}

static void notice_dispatch(const Ferry__Notification *notice, struct frame_fds *fds)
{
    pthread_mutex_lock(&session.lock);
    notice_dispatch_locked(notice, fds);
    pthread_mutex_unlock(&session.lock);

    if (notice->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION)
        imports_note_offer(notice->import_region, fds);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_WARNING)
        log_always("%s", notice->warning);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_UNIMPORT)
        imports_note_drop(notice->unimport);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_PRUNE_IMPORTS)
        imports_note_sweep(notice->prune_imports);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_IMPORT_RESULT)
        imports_note_link(notice->import_result, false);
    else if (notice->body_case == FERRY__NOTIFICATION__BODY_REGION_REFUSED)
        imports_note_link(notice->region_refused, true);
}

void session_receive(void)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    for (int turn = 0; turn < FRAMES_PER_TURN && connection.socket >= 0; turn++) {
        ProtobufCMessage *message;
        struct frame_fds fds;
        int result =
            frame_receive(connection.socket, &ferry__notification__descriptor, buffer, &message, &fds);
        if (result == -EAGAIN)
            return;
        if (result == 0) {
            notice_dispatch((const Ferry__Notification *)message, &fds);
            frame_free(message, &fds);
        } else {
            pthread_mutex_lock(&session.lock);
            connection_close();
            pthread_mutex_unlock(&session.lock);
        }
    }
}
