/* Both ends of the handshake. Each reads exactly its frames, so that later data stays in the socket. */
#include "daemon/peer/handshake.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/secret.h"
#include "daemon/base/tcp_options.h"
#include "daemon/base/timeout.h"
#include "ipc/log.h"

enum {
    AUTH_TIMEOUT_MS = 5000, /* for an incoming connection to authenticate */
    PARK_MS = 250,
    FIRST_RETRY_MS = 5,
    LAST_RETRY_MS = 250,
    RESTART_RETRY_MS = 40, /* a job waits */
    FRAME_BYTES = PEER_HEADER_BYTES + PEER_HANDSHAKE_BYTES,
};

static_assert(2 * FRAME_BYTES <= HMAC_MAX_BYTES, "the HMAC covers two frames");

enum stage { STAGE_BACKOFF, STAGE_CONNECTING, STAGE_HELLO, STAGE_PARKED, STAGE_CHALLENGE, STAGE_AUTH };

struct handshake {
    enum stage stage; /* what it waits for */
    int socket;
    struct account account; /* stays charged between retries; the daemon's own for an incoming connection */
    struct event *step;
    struct timeout *deadline;
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    uint8_t frame[FRAME_BYTES], transcript[2 * FRAME_BYTES];
    size_t received, transcribed;

    /* Only for the connector. */
    void (*done)(void *context, const struct connect_result *result);
    void *context;
    struct connect_request request;
    uint32_t path, paths;
    int timeout_ms, backoff_ms;
    uint64_t started;
    bool awaits_restart;
    char why[LIMIT_REASON_BYTES];

    /* Only for the acceptor. */
    TAILQ_ENTRY(handshake) link;
    Ferry__PeerHello *hello;
};

struct peer_events peer_events;
struct peer_stats peer_stats;

static TAILQ_HEAD(, handshake) pending = TAILQ_HEAD_INITIALIZER(pending);
static size_t pending_count;

const char *peer_socket_charge(struct account *account)
{
    if (account->used[RESOURCE_DESCRIPTORS])
        return NULL;
    const char *refusal = account_charge(account, RESOURCE_DESCRIPTORS, 1);
    peer_stats.open += !refusal;
    return refusal;
}

void peer_socket_refund(struct account *account)
{
    peer_stats.open -= account->used[RESOURCE_DESCRIPTORS];
    account_close(account);
}

/* Both ends. */

static void on_step(int socket, short what, void *argument);
static void on_deadline(void *argument);

static struct handshake *handshake_new(int timeout_ms)
{
    struct handshake *handshake = must_alloc(sizeof *handshake);
    handshake->socket = -1;
    handshake->step = must_event(-1, 0, on_step, handshake);
    handshake->deadline = timeout_new(on_deadline, handshake);
    timeout_start(handshake->deadline, timeout_ms);
    return handshake;
}

/* Waits for `events` on the socket, for `milliseconds`, or for whichever comes first. */
static void stage_enter(struct handshake *handshake, enum stage stage, short events, int milliseconds)
{
    handshake->stage = stage;
    event_del(handshake->step);
    event_assign(handshake->step, node.events, events ? handshake->socket : -1, events, on_step, handshake);
    if (events && !milliseconds)
        must(event_add(handshake->step, NULL) == 0);
    else
        event_arm(handshake->step, milliseconds);
}

static void socket_adopt(struct handshake *handshake, int socket)
{
    handshake->socket = socket;
    handshake->received = handshake->transcribed = 0;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static int socket_release(struct handshake *handshake)
{
    int socket = handshake->socket;
    event_del(handshake->step);
    socket_end_probes(socket);
    handshake->socket = -1;
    peer_socket_refund(&handshake->account);
    return socket;
}

static void socket_close(struct handshake *handshake)
{
    event_del(handshake->step);
    if (handshake->socket >= 0)
        close(handshake->socket);
    handshake->socket = -1;
}

void handshake_cancel(struct handshake *handshake)
{
    if (!handshake)
        return;
    if (!handshake->done) {
        TAILQ_REMOVE(&pending, handshake, link);
        pending_count--;
    }
    socket_close(handshake);
    peer_socket_refund(&handshake->account);
    event_free(handshake->step);
    timeout_free(handshake->deadline);
    peer_msg_free(handshake->hello);
    free(handshake);
}

static void transcript_add(struct handshake *handshake, const ProtobufCMessageDescriptor *type,
                           const uint8_t *frame, size_t size)
{
    if (type == &ferry__auth__descriptor)
        return;
    memcpy(handshake->transcript + handshake->transcribed, frame, size);
    handshake->transcribed += size;
}

/* A new socket has room for these few bytes. If it has failed, the next read says so. */
static void message_send(struct handshake *handshake, const ProtobufCMessage *message)
{
    uint8_t frame[FRAME_BYTES];
    size_t size = peer_msg_pack(message, frame);
    transcript_add(handshake, message->descriptor, frame, size);
    send(handshake->socket, frame, size, MSG_NOSIGNAL);
}

/* Returns 0, or -EAGAIN, -EPIPE or -EBADMSG. */
static int message_receive(struct handshake *handshake, const ProtobufCMessageDescriptor *type,
                           void **message)
{
    for (;;) {
        size_t body = handshake->received < PEER_HEADER_BYTES ? 0 : peer_msg_size(handshake->frame);
        if (body > PEER_HANDSHAKE_BYTES)
            return -EBADMSG;
        size_t missing = PEER_HEADER_BYTES + body - handshake->received;
        if (!missing)
            break;
        ssize_t got = recv(handshake->socket, handshake->frame + handshake->received, missing, 0);
        if (got <= 0)
            return got < 0 && errno == EAGAIN ? -EAGAIN : -EPIPE;
        handshake->received += (size_t)got;
    }
    transcript_add(handshake, type, handshake->frame, handshake->received);
    *message =
        peer_msg_parse(type, handshake->frame + PEER_HEADER_BYTES, handshake->received - PEER_HEADER_BYTES);
    handshake->received = 0;
    return *message ? 0 : -EBADMSG;
}

static void auth_send(struct handshake *handshake, enum label role)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    secret_hmac(handshake->secret, role, handshake->transcript, handshake->transcribed, digest);
    Ferry__Auth auth = FERRY__AUTH__INIT;
    auth.digest = (ProtobufCBinaryData){sizeof digest, digest};
    message_send(handshake, &auth.base);
}

static bool auth_is_valid(const struct handshake *handshake, enum label role, const Ferry__Auth *auth)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    secret_hmac(handshake->secret, role, handshake->transcript, handshake->transcribed, digest);
    return secrets_equal(digest, auth->digest.data);
}

/* The connector. */

static void connector_end(struct handshake *connector, struct connect_result result)
{
    connector->done(connector->context, &result);
    handshake_cancel(connector);
}

static void connector_fail(struct handshake *connector, bool retry, const char *why)
{
    if (!retry) {
        connector_end(connector, (struct connect_result){.socket = -1, .why = why});
        return;
    }
    if (!connector->path)
        snprintf(connector->why, sizeof connector->why, "%s", why);
    socket_close(connector);
    stage_enter(connector, STAGE_BACKOFF, 0, connector->backoff_ms);
    connector->backoff_ms = MIN(2 * connector->backoff_ms, LAST_RETRY_MS);
}

/* The daemon was not reached. An alternate may lead to another host, so what happens there proves nothing. */
static void connector_miss(struct handshake *connector, bool retry, const char *why)
{
    if (!retry && !connector->path) {
        connector_fail(connector, false, why);
        return;
    }
    connector_fail(connector, true, why);
    connector->path = (connector->path + 1) % connector->paths;
    if (connector->path != connector->request.first_path)
        stage_enter(connector, STAGE_BACKOFF, 0, 0);
}

/* The node answers, but without the communicator's daemon. That is no reason to take another path. */
static void connector_await_restart(struct handshake *connector, const char *why)
{
    if (!connector->awaits_restart)
        timeout_start(connector->deadline,
                      MIN(connector->request.timeout_ms, connector->request.config.restart_ms));
    connector->awaits_restart = true;
    connector->backoff_ms = MIN(connector->backoff_ms, RESTART_RETRY_MS);
    connector_fail(connector, true, why);
}

static bool connector_may_see_restart(const struct handshake *connector)
{
    return connector->request.retry == RETRY_FOR_RESTART && !connector->path;
}

/* Only a closed port is a definite failure. Any other error may be an outage, even of the local interface. */
static void connector_note_error(struct handshake *connector, int error)
{
    if (error == ECONNREFUSED && connector_may_see_restart(connector))
        connector_await_restart(connector, strerror(error));
    else
        connector_miss(connector, connector->request.retry != RETRY_NEVER || error != ECONNREFUSED,
                       strerror(error));
}

static int connector_patience_ms(const struct handshake *connector)
{
    if (connector->paths == 1)
        return connector->request.patience_ms;
    if (connector->path)
        return ALTERNATE_PATIENCE_MS;
    return connector->request.patience_ms ? connector->request.patience_ms : PATIENCE_MS;
}

static void connector_connect(struct handshake *connector)
{
    const struct connect_request *request = &connector->request;
    struct sockaddr_storage name;
    socklen_t size = address_to_sockaddr(connector->path ? request->alternates.list[connector->path - 1]
                                                         : request->address,
                                         request->config.interface, &name);
    const char *refusal = peer_socket_charge(&connector->account);
    int fd = refusal ? -1 : socket(name.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) {
        refusal = refusal || errno != EMFILE ? refusal : accounts_out_of_descriptors();
        connector_end(connector, (struct connect_result){.socket = -1,
                                                         .why = refusal ? refusal : strerror(errno),
                                                         .refused = refusal});
        return;
    }
    socket_adopt(connector, fd);
    socket_limit_backoff(fd, connector->request.config.peer_ms);
    socket_start_probes(fd, connector->request.config.peer_ms);
    peer_stats.connects++;
    if (connect(fd, (struct sockaddr *)&name, size) == 0 || errno == EINPROGRESS)
        stage_enter(connector, STAGE_CONNECTING, EV_WRITE, connector_patience_ms(connector));
    else
        connector_note_error(connector, errno);
}

static void connector_send_hello(struct handshake *connector)
{
    const struct connect_request *request = &connector->request;
    int error = 0;
    getsockopt(connector->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) {
        connector_note_error(connector, error);
        return;
    }
    uint8_t nonce[PROTOCOL_SECRET_BYTES];
    secret_random(nonce);
    Ferry__PeerHello hello = FERRY__PEER_HELLO__INIT;
    hello.version = hello.oldest = PEER_VERSION;
    hello.purpose = request->purpose;
    hello.target = request->target;
    hello.alias = request->alias;
    hello.nonce = (ProtobufCBinaryData){sizeof nonce, nonce};
    hello.node = request->node;
    hello.tag = request->tag;
    hello.timeout_ms = (uint32_t)request->config.peer_ms;
    hello.has_started = hello.has_epoch = true;
    hello.started = (uint64_t)node.started;
    hello.epoch = request->epoch;
    message_send(connector, &hello.base);
    stage_enter(connector, STAGE_CHALLENGE, EV_READ | EV_PERSIST, 0);
}

static void connector_rejected(struct handshake *connector, Ferry__Challenge__Reject reject)
{
    static const char unknown[] = "the daemon there does not know the communicator: it was restarted, or its "
                                  "ranks gave up as it formed";
    bool retries = connector->request.retry > RETRY_FOR_RESTART;
    if (reject == FERRY__CHALLENGE__REJECT__UNKNOWN && connector->request.retry == RETRY_FOREVER)
        timeout_start(connector->deadline, connector->request.timeout_ms + PARK_MS + LAST_RETRY_MS);
    if (reject == FERRY__CHALLENGE__REJECT__UNKNOWN && connector->request.retry == RETRY_FOR_RESTART)
        connector_await_restart(connector, unknown);
    else if (reject == FERRY__CHALLENGE__REJECT__UNKNOWN)
        connector_fail(connector, retries, unknown);
    else if (reject == FERRY__CHALLENGE__REJECT__EARLY)
        connector_fail(connector, true, "the communicator has not formed there");
    else
        connector_miss(connector, retries, "another daemon has that address");
}

static void connector_challenged(struct handshake *connector, const Ferry__Challenge *challenge)
{
    if (challenge->version != PEER_VERSION) {
        char why[LIMIT_REASON_BYTES];
        snprintf(why, sizeof why,
                 "the daemon there speaks version %u of the network protocol, and this one version %d; use "
                 "one release of Ferry on all nodes of a job",
                 challenge->version, PEER_VERSION);
        connector_miss(connector, false, why);
        return;
    }
    if (challenge->has_reject) {
        connector_rejected(connector, challenge->reject);
        return;
    }
    connector->timeout_ms = (int)MIN(challenge->timeout_ms, (uint32_t)INT32_MAX);
    connector->started = challenge->started;
    connector->stage = STAGE_AUTH;
    auth_send(connector, LABEL_CONNECTOR);
}

static void connector_read(struct handshake *connector)
{
    void *message = NULL;
    bool authenticating = connector->stage == STAGE_AUTH;
    int result = message_receive(
        connector, authenticating ? &ferry__auth__descriptor : &ferry__challenge__descriptor, &message);
    if (result == -EPIPE && connector->path)
        connector_miss(connector, true, "it closed the connection");
    else if (result == -EPIPE)
        connector_fail(connector, true, "it closed the connection");
    else if (result == -EBADMSG)
        connector_miss(connector, false, "what answers there is not Ferry's daemon");
    else if (result == 0 && !authenticating)
        connector_challenged(connector, message);
    else if (result == 0 && !auth_is_valid(connector, LABEL_ACCEPTOR, message))
        connector_miss(connector, false, "what answers there does not know the communicator's secret");
    else if (result == 0)
        connector_end(connector, (struct connect_result){.socket = socket_release(connector),
                                                         .timeout_ms = connector->timeout_ms,
                                                         .started = connector->started,
                                                         .path = connector->path});
    peer_msg_free(message);
}

struct handshake *handshake_connect(const struct connect_request *request,
                                    void (*done)(void *context, const struct connect_result *result),
                                    void *context)
{
    struct handshake *connector = handshake_new(request->timeout_ms);
    connector->account = account_open(request->config.uid);
    connector->done = done;
    connector->context = context;
    connector->request = *request;
    connector->paths = 1 + alternates_count(&request->alternates);
    connector->path = connector->request.first_path %= connector->paths;
    connector->backoff_ms = FIRST_RETRY_MS;
    memcpy(connector->secret, request->secret, sizeof connector->secret);
    snprintf(connector->why, sizeof connector->why, "no answer");
    stage_enter(connector, STAGE_BACKOFF, 0, request->delay_ms);
    return connector;
}

/* The acceptor. */

static void acceptor_drop(struct handshake *acceptor, enum drop why)
{
    peer_stats.dropped[why]++;
    handshake_cancel(acceptor);
}

static const uint8_t *acceptor_check(const Ferry__PeerHello *hello, Ferry__Challenge *challenge)
{
    int timeout_ms = 0;
    const uint8_t *secret = NULL;
    challenge->version = PEER_VERSION;
    if (hello->version != PEER_VERSION)
        challenge->reject = FERRY__CHALLENGE__REJECT__VERSION;
    else if (hello->target != node.identity)
        challenge->reject = FERRY__CHALLENGE__REJECT__NOT_ME;
    else
        secret = peer_events.find_secret(hello, &timeout_ms, &challenge->reject);
    challenge->has_reject = !secret;
    challenge->timeout_ms = (uint32_t)timeout_ms;
    challenge->has_started = secret != NULL;
    challenge->started = (uint64_t)node.started;
    return secret;
}

/* A peer that connects before its communicator exists or forms here, as in a split, is parked briefly. */
static void acceptor_challenge(struct handshake *acceptor)
{
    uint8_t nonce[PROTOCOL_SECRET_BYTES];
    Ferry__Challenge challenge = FERRY__CHALLENGE__INIT;
    const uint8_t *secret = acceptor_check(acceptor->hello, &challenge);
    bool early = !secret && challenge.reject == FERRY__CHALLENGE__REJECT__EARLY;
    bool joins = acceptor->hello->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN;
    if (acceptor->stage != STAGE_PARKED &&
        (early || (!secret && joins && challenge.reject == FERRY__CHALLENGE__REJECT__UNKNOWN))) {
        stage_enter(acceptor, STAGE_PARKED, 0, PARK_MS);
        return;
    }
    if (acceptor->hello->version != PEER_VERSION)
        peer_events.wrong_version(acceptor->hello);
    secret_random(nonce);
    challenge.nonce = (ProtobufCBinaryData){sizeof nonce, nonce};
    message_send(acceptor, &challenge.base);
    if (secret) {
        socket_limit_backoff(acceptor->socket, (int)challenge.timeout_ms);
        memcpy(acceptor->secret, secret, sizeof acceptor->secret);
        stage_enter(acceptor, STAGE_AUTH, EV_READ | EV_PERSIST, 0);
    } else if (early) {
        handshake_cancel(acceptor);
    } else {
        acceptor_drop(acceptor, DROP_UNKNOWN);
    }
}

static void acceptor_authenticate(struct handshake *acceptor, Ferry__Auth *auth)
{
    bool authentic = auth_is_valid(acceptor, LABEL_CONNECTOR, auth);
    peer_msg_free(auth);
    if (!authentic) {
        log_warn("dropping a connection that did not prove its communicator's secret");
        acceptor_drop(acceptor, DROP_UNAUTHENTICATED);
        return;
    }
    auth_send(acceptor, LABEL_ACCEPTOR);
    peer_stats.accepts++;
    peer_events.accept(acceptor->hello, socket_release(acceptor));
    handshake_cancel(acceptor);
}

static void acceptor_read(struct handshake *acceptor)
{
    void *message;
    bool authenticating = acceptor->stage == STAGE_AUTH;
    int result = message_receive(
        acceptor, authenticating ? &ferry__auth__descriptor : &ferry__peer_hello__descriptor, &message);
    if (result == 0 && authenticating) {
        acceptor_authenticate(acceptor, message);
    } else if (result == 0) {
        acceptor->hello = message;
        acceptor_challenge(acceptor);
    } else if (result != -EAGAIN) {
        acceptor_drop(acceptor, result == -EPIPE ? DROP_CUT_SHORT : DROP_MALFORMED);
    }
}

/* At the limit, drop the oldest, so that silent connections cannot block others. A real daemon retries. */
void handshake_accept(int socket)
{
    if (pending_count >= MIN(LIMIT_PENDING_CONNECTIONS, accounts_descriptor_limit() / 4))
        acceptor_drop(TAILQ_FIRST(&pending), DROP_SILENT);
    struct handshake *acceptor = handshake_new(AUTH_TIMEOUT_MS);
    TAILQ_INSERT_TAIL(&pending, acceptor, link);
    pending_count++;
    socket_adopt(acceptor, socket);
    stage_enter(acceptor, STAGE_HELLO, EV_READ | EV_PERSIST, 0);
    if (peer_socket_charge(&acceptor->account))
        handshake_cancel(acceptor);
}

void handshakes_resume(uint64_t alias)
{
    struct handshake *acceptor;
    TAILQ_FOREACH (acceptor, &pending, link)
        if (acceptor->stage == STAGE_PARKED && acceptor->hello->alias == alias)
            event_arm(acceptor->step, 0);
}

static void on_step(int socket, short what, void *argument)
{
    (void)socket;
    struct handshake *handshake = argument;
    if (handshake->stage == STAGE_BACKOFF)
        connector_connect(handshake);
    else if (handshake->stage == STAGE_CONNECTING && !(what & EV_WRITE))
        connector_miss(handshake, true, "no answer");
    else if (handshake->stage == STAGE_CONNECTING)
        connector_send_hello(handshake);
    else if (handshake->stage == STAGE_PARKED)
        acceptor_challenge(handshake);
    else if (handshake->done)
        connector_read(handshake);
    else
        acceptor_read(handshake);
}

static void on_deadline(void *argument)
{
    struct handshake *handshake = argument;
    if (handshake->done)
        connector_end(handshake,
                      (struct connect_result){.socket = -1, .why = handshake->why, .silent = true});
    else
        acceptor_drop(handshake, DROP_SILENT);
}
