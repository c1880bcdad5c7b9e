/* Opens and closes a member's network, sends its requests to the daemon, and handles the daemon's loss. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc/bounce.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings_table.h"
#include "ipc/status_departure.h"
#include "libclient/rpc/exit_wait.h"
#include "libclient/rpc/network_state.h"
#include "libclient/runtime/error.h"

enum {
    LEAST_DRAIN_MS = 10000,
    ABORT_DRAIN_MS = 100,
    WINDOWS_MS = 500, /* how long an abort waits for a stopped daemon to release the windows */
    TEARDOWN_MS = 500,
    SLEEP_US = 100,
};

bool network_send(const struct member *member, Ferry__NetworkCall *call, int fd)
{
    call->member_id = member->number;
    return connection_send(member->connection, REQUEST(NETWORK, network, call), &fd, fd >= 0);
}

ncclResult_t network_wait_ready(const struct member *member, bool opening)
{
    uint64_t failures;
    TRY(session_connect(member, &failures));
    for (;;) {
        if (member->state != MEMBER_JOINED || opening == (member->network != NULL))
            return error_set(ncclInternalError, "the network of rank %u is %s", member->rank,
                             member->network ? "open already" : "not open");
        if (member->network && member->network->lost)
            return error_set(ncclRemoteError, "rank %u lost its daemon, and with it the network",
                             member->rank);
        if (member->connection->connected)
            return ncclSuccess;
        TRY(session_wait(member, failures));
    }
}

static bool reply_expect(const struct member *member, Ferry__NetworkCall *call, int fd, struct reply *reply)
{
    *reply = (struct reply){.next = session.replies, .call = call->call = ++session.calls};
    session.replies = reply;
    return network_send(member, call, fd);
}

static void reply_forget(const struct reply *reply)
{
    struct reply **at = &session.replies;
    while (*at != reply)
        at = &(*at)->next;
    *at = reply->next;
}

static bool reply_is_pending(const struct member *member, const struct reply *reply, uint64_t epoch)
{
    return !reply->arrived && member->connection->connected && member->connection->epoch == epoch;
}

ncclResult_t network_request(struct member *member, Ferry__NetworkCall *call, int fd, const char *action,
                             struct reply *reply)
{
    uint64_t epoch = member->connection->epoch, failures;
    TRY(session_connect(member, &failures));
    ncclResult_t result =
        reply_expect(member, call, fd, reply) ? ncclSuccess : error_from_errno("cannot %s", action);
    while (result == ncclSuccess && reply_is_pending(member, reply, epoch))
        result = session_wait(member, failures);
    reply_forget(reply);
    call->call = 0;
    reply->arrived = reply->arrived && member->connection->epoch == epoch;
    return reply->refused ? error_set(ncclSystemError, "cannot %s: %s", action, reply->text) : result;
}

void network_fail(struct member *member)
{
    uint64_t word = FAILURE_WORD(FAILURE_DAEMON_LOST, member->rank);
    if (!member->network)
        return;
    member->network->lost = true;
    status_set_error(member->status, word);
    queues_fail(member->network, word);
}

static void info_read(const Ferry__NicReport *nic, struct network_info *info)
{
    info->transport = nic->transport;
    info->between_nodes = nic->capabilities & TRANSPORT_CAP_REMOTE;
    info->rdma = nic->capabilities & TRANSPORT_CAP_RDMA;
    info->reaches_gpu = nic->reaches_gpu;
    info->gpu_path = MIN(nic->gpu_path, PATH_LEVEL_ANY);
    info->megabits = nic->megabits;
    snprintf(info->nic, sizeof info->nic, "%s", nic->name);
    snprintf(info->provider, sizeof info->provider, "%s", nic->provider);
}

/* A refusal without a call number means that a restarted daemon rejected network_announce(). */
void network_on_reply(const Ferry__NetworkReply *message)
{
    struct member *member = table_find(&session.members, message->member_id);
    if (!message->call && member && member->network && !member->network->lost) {
        log_warn("the new daemon refused the network of rank %u: %s", member->rank, message->failure);
        network_fail(member);
    }
    struct reply *reply = session.replies;
    while (reply && reply->call != message->call)
        reply = reply->next;
    if (!reply)
        return;
    reply->arrived = true;
    reply->refused = message->failure;
    reply->transports = message->transports;
    reply->lack = (int)message->lack;
    if (message->failure || message->remark)
        snprintf(reply->text, sizeof reply->text, "%s",
                 message->failure ? message->failure : message->remark);
    if (message->nic)
        info_read(message->nic, &reply->info);
    pthread_cond_broadcast(&session.changed);
}

/* The doorbell socket, which also brings the daemon's bounce requests. */

static void doorbell_unwatch(const struct network *network)
{
    epoll_ctl(session.doorbells, EPOLL_CTL_DEL, network->doorbell, NULL);
}

/* Returns the daemon's end, or -1. Queues ring without the lock, so a new socket keeps the old number. */
static int doorbell_open(const struct member *member, struct network *network)
{
    int pair[2];
    if (session.doorbells < 0 && (session.doorbells = epoll_create1(EPOLL_CLOEXEC)) >= 0)
        session_wake();
    if (session.doorbells < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0)
        return -1;
    if (network->doorbell < 0) {
        network->doorbell = pair[0];
    } else {
        doorbell_unwatch(network);
        dup3(pair[0], network->doorbell, O_CLOEXEC);
        close(pair[0]);
    }
    if (epoll_ctl(session.doorbells, EPOLL_CTL_ADD, network->doorbell,
                  &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = member->number}}) == 0)
        return pair[1];
    close(pair[1]);
    return -1;
}

static void doorbell_close(struct network *network)
{
    if (network->doorbell < 0)
        return;
    doorbell_unwatch(network);
    close(network->doorbell);
}

/* Events are edges, so that a line whose daemon has gone is quiet. One that had a request is armed again. */
static void doorbell_serve(uint64_t number)
{
    const struct member *member = table_find(&session.members, number);
    struct network *network = member ? member->network : NULL;
    struct bounce_cmd cmd;
    /* NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait. */
    if (!network || recv(network->doorbell, &cmd, sizeof cmd, MSG_DONTWAIT) != sizeof cmd)
        return;
    cmd.done = network->handlers && network->handlers->bounce(network, &cmd);
    send(network->doorbell, &cmd, sizeof cmd, MSG_DONTWAIT | MSG_NOSIGNAL);
    epoll_ctl(session.doorbells, EPOLL_CTL_MOD, network->doorbell,
              &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = number}});
}

void networks_serve(void)
{
    struct epoll_event events[16];
    pthread_mutex_lock(&session.lock);
    int count = epoll_wait(session.doorbells, events, 16, 0);
    for (int i = 0; i < count; i++)
        doorbell_serve(events[i].data.u64);
    pthread_mutex_unlock(&session.lock);
}

/* Opening. */

struct nic_options {
    Ferry__NicOptions message;
    char *list[SETTING_COUNT];
    char texts[8192];
};

static void nic_options_make(const struct member *member, struct nic_options *options)
{
    ferry__nic_options__init(&options->message);
    options->message.traffic_class = member->traffic_class - 1;
    options->message.has_gdr_level = setting_is_set(SETTING_NCCL_NET_GDR_LEVEL);
    options->message.gdr_level = (uint32_t)setting_int(SETTING_NCCL_NET_GDR_LEVEL);
    options->message.settings = options->list;
    char *at = options->texts;
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        const char *name = setting_rows[setting].name;
        if (!setting_rows[setting].of_transport || !setting_is_set(setting) ||
            at + LIMIT_SETTING_BYTES >= options->texts + sizeof options->texts)
            continue;
        /* Keep an overlong value overlong, so that the daemon refuses it. A truncated list would name other
         * NICs. */
        snprintf(at, LIMIT_SETTING_BYTES + 1, "%s=%s", name, setting_text(setting));
        options->list[options->message.n_settings++] = at;
        at += strlen(at) + 1;
    }
}

static ncclResult_t probe_request(struct member *member, int demand, struct reply *reply)
{
    struct nic_options options;
    nic_options_make(member, &options);
    options.message.has_demand = demand >= 0;
    options.message.demand = (uint32_t)demand;
    do {
        TRY(network_wait_ready(member, true));
        TRY(network_request(member, NETWORK_CALL(PROBE, probe, &options.message), -1, "probe the network",
                            reply));
    } while (!reply->arrived);
    memcpy(member->probe_reason, reply->text, sizeof member->probe_reason);
    member->probe_error = reply->lack;
    return ncclSuccess;
}

ncclResult_t network_probe(struct member *member, int traffic_class, int demand, uint32_t *transports)
{
    struct reply reply;
    TRY(member_check_own(member));
    pthread_mutex_lock(&session.lock);
    member->traffic_class = traffic_class < 0 ? 0 : traffic_class % 65536 + 1;
    ncclResult_t result = probe_request(member, demand, &reply);
    pthread_mutex_unlock(&session.lock);
    if (result == ncclSuccess)
        *transports = reply.transports;
    return result;
}

const char *network_probe_reason(const struct member *member, int *lack)
{
    *lack = member->probe_error;
    return member->probe_reason;
}

static ncclResult_t open_request(struct member *member, struct network *network, uint32_t transports)
{
    struct nic_options options;
    nic_options_make(member, &options);
    Ferry__NetworkOpen open = FERRY__NETWORK_OPEN__INIT;
    open.transports = transports;
    open.options = &options.message;
    for (struct reply reply = {0}; !reply.arrived || !member->connection->connected;
         network->info = reply.info) {
        TRY(network_wait_ready(member, true));
        int doorbell = doorbell_open(member, network);
        if (doorbell < 0)
            return error_from_errno("cannot make a socket for the network's doorbell");
        ncclResult_t result =
            network_request(member, NETWORK_CALL(OPEN, open, &open), doorbell, "open the network", &reply);
        close(doorbell);
        TRY(result);
    }
    return ncclSuccess;
}

ncclResult_t network_open(struct member *member, uint32_t transports, struct network_info *info)
{
    TRY(member_check_own(member));
    struct network *network = calloc(1, sizeof *network);
    if (!network)
        return error_from_errno("cannot allocate a rank's network");
    network->doorbell = -1;
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = open_request(member, network, transports);
    if (result == ncclSuccess) {
        member->network = network;
        if (member->nodes > 1)
            exit_wait_note_network();
        *info = network->info;
    } else {
        doorbell_close(network);
        free(network);
    }
    pthread_mutex_unlock(&session.lock);
    return result;
}

enum path_level network_gpu_path(const struct member *member)
{
    return member->network->info.gpu_path;
}

/* Losing the daemon. */

void networks_on_disconnect(const struct connection *connection)
{
    struct member *member;
    TABLE_EACH (&session.members, member)
        if (member->connection == connection && member->network)
            member->network->lost_at = monotonic_ms();
    pthread_cond_broadcast(&session.changed);
}

void network_announce(struct member *member)
{
    if (!member->network || member->network->lost)
        return;
    struct nic_options options;
    nic_options_make(member, &options);
    Ferry__NetworkOpen open = FERRY__NETWORK_OPEN__INIT;
    open.transports = 1u << member->network->info.transport;
    open.options = &options.message;
    open.resuming = true;
    uint64_t revoked = member->network->revoked;
    int doorbell = doorbell_open(member, member->network);
    if (doorbell < 0 || !network_send(member, NETWORK_CALL(OPEN, open, &open), doorbell) ||
        (revoked && !network_send(member, NETWORK_CALL(REVOKE, revoke, revoked), -1)) ||
        (member->network->handlers && !member->network->handlers->announce(member)) ||
        !network_send(member, NETWORK_CALL(RESUMED, resumed, true), -1) || !queues_announce(member)) {
        log_warn("cannot announce the network of rank %u to the daemon: %m", member->rank);
        network_fail(member);
    }
    if (doorbell >= 0)
        close(doorbell);
}

/* Closing. */

static void sleep_unlocked(void)
{
    pthread_mutex_unlock(&session.lock);
    usleep(SLEEP_US);
    pthread_mutex_lock(&session.lock);
}

static void drain_await(struct network *network, int64_t milliseconds)
{
    struct stopwatch watch = {0};
    while (!queues_are_drained(network) && stopwatch_read(&watch) < milliseconds)
        sleep_unlocked();
}

/* Revoking may close a link, and the daemon may exit with the job. So first give the last messages of
 * completed operations, and the details of a mismatch, a moment to be delivered. */
static void drain_briefly(struct network *network)
{
    if (!network->drained && network->info.between_nodes)
        drain_await(network, ABORT_DRAIN_MS);
    network->drained = true;
}

/* Sends a request, and waits at most `milliseconds` for the reply. Returns whether it came. */
static bool request_with_timeout(const struct member *member, Ferry__NetworkCall *call, int64_t milliseconds)
{
    struct reply reply;
    struct stopwatch watch = {0};
    uint64_t epoch = member->connection->epoch;
    bool sent = reply_expect(member, call, -1, &reply);
    while (sent && reply_is_pending(member, &reply, epoch) && stopwatch_read(&watch) < milliseconds)
        sleep_unlocked();
    reply_forget(&reply);
    return reply.arrived;
}

/* The kernel may close a dead daemon's socket before its QPs, so the NIC can keep writing for a moment. */
static void teardown_await(const struct member *member, const struct network *network)
{
    int64_t lost_at = member->connection->connected || network->lost ? network->lost_at : monotonic_ms();
    while (network->info.rdma && lost_at && monotonic_ms() < lost_at + TEARDOWN_MS)
        sleep_unlocked();
}

void network_revoke_access(struct member *member, uint64_t word, const char *details, bool waits)
{
    Ferry__NetworkCall *call = NETWORK_CALL(REVOKE, revoke, word);
    call->details = (char *)details;
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    struct network *network = member->network;
    if (network && waits)
        drain_briefly(network);
    if (network && !network->revoked)
        network->revoked = word;
    if (network && !network->lost && !network->access_revoked &&
        request_with_timeout(member, call, waits ? NEVER : 0))
        network->access_revoked = true;
    if (network && waits)
        teardown_await(member, network);
    pthread_mutex_unlock(&session.lock);
}

/* The drain is bounded, since an outage delays WQEs for FERRY_PEER_TIMEOUT, and a stopped peer forever. */
static void drain_fully(struct network *network)
{
    if (!network->drain_timed_out)
        drain_await(network, MAX(setting_int(SETTING_FERRY_PEER_TIMEOUT), LEAST_DRAIN_MS));
    network->drain_timed_out = !queues_are_drained(network);
}

void network_drain(struct member *member)
{
    pthread_mutex_lock(&session.lock);
    if (member->network)
        drain_fully(member->network);
    pthread_mutex_unlock(&session.lock);
}

/* A daemon that is being killed still looks connected, and takes requests. This one changes nothing. */
void network_confirm_daemon(struct member *member)
{
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    const struct connection *connection = member->connection;
    for (;;) {
        member_await_daemon(member->number);
        uint64_t epoch = connection->epoch;
        if (!member->network || member->network->lost || !connection->connected)
            break;
        request_with_timeout(member, NETWORK_CALL(RESUMED, resumed, true),
                             setting_int(SETTING_FERRY_RESTART_TIMEOUT));
        if (connection->connected && connection->epoch == epoch)
            break;
    }
    pthread_mutex_unlock(&session.lock);
}

void network_close(struct member *member, bool aborted)
{
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    struct network *network = member->network;
    if (network) {
        if (aborted)
            drain_briefly(network);
        else
            drain_fully(network);
        if (!aborted)
            member_await_daemon(member->number);
        member->network = NULL;
        if (!network->lost)
            request_with_timeout(member, NETWORK_CALL(CLOSE, close, aborted),
                                 aborted && network->has_windows ? WINDOWS_MS : 0);
        if (aborted && network->has_windows)
            teardown_await(member, network);
        if (network->handlers)
            network->handlers->close(network);
        doorbell_close(network);
        queues_free(network);
        free(network);
    }
    pthread_mutex_unlock(&session.lock);
}
