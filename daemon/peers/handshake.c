/* Both ends of the handshake. Each reads exactly its frames, so that what follows stays in the socket. */
#include "daemon/peers/handshake.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "daemon/base/tcp_options.h"
#include "daemon/daemon.h"
#include "daemon/peers/gate.h"
#include "daemon/peers/proof.h"
#include "daemon/timeout.h"
#include "ipc/log.h"

enum {
    ANSWER_MS = 5000, /* for a caller to prove itself */
    PARK_MS = 250,
    FIRST_RETRY_MS = 5,
    LAST_RETRY_MS = 250,
    FRAME_BYTES = WIRE_HEADER_BYTES + WIRE_HANDSHAKE_BYTES,
};

static_assert(2 * FRAME_BYTES <= PROOF_MOST_BYTES, "a proof covers two frames");

enum stage { STAGE_RESTING, STAGE_CONNECTING, STAGE_GREETING, STAGE_PARKED, STAGE_CHALLENGE, STAGE_PROOF };

struct handshake {
    enum stage stage; /* what it waits for */
    int socket;
    struct account account; /* charged between a caller's tries too; a stranger is the daemon's own */
    struct event *step;
    struct timeout *deadline;
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    uint8_t frame[FRAME_BYTES], transcript[2 * FRAME_BYTES];
    size_t received, transcribed;

    /* The caller's. */
    void (*done)(void *context, const struct outcome *outcome);
    void *context;
    struct summons summons;
    int patience_ms, rest_ms;
    char why[LIMIT_REASON_BYTES];

    /* The answerer's. */
    TAILQ_ENTRY(handshake) link;
    Ferry__Greeting *greeting;
};

struct traffic traffic;

static TAILQ_HEAD(, handshake) strangers = TAILQ_HEAD_INITIALIZER(strangers);
static size_t stranger_count;

const char *traffic_charge(struct account *account)
{
    if (account->used[RESOURCE_DESCRIPTORS])
        return NULL;
    const char *refusal = account_charge(account, RESOURCE_DESCRIPTORS, 1);
    traffic.open += !refusal;
    return refusal;
}

void traffic_refund(struct account *account)
{
    traffic.open -= account->used[RESOURCE_DESCRIPTORS];
    account_close(account);
}

/* What both ends do. */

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

/* Waits for the socket, or with no events for the time. */
static void stage_enter(struct handshake *handshake, enum stage stage, short events, int milliseconds)
{
    handshake->stage = stage;
    event_del(handshake->step);
    event_assign(handshake->step, node.events, events ? handshake->socket : -1, events, on_step, handshake);
    if (events)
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
    traffic_refund(&handshake->account);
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
        TAILQ_REMOVE(&strangers, handshake, link);
        stranger_count--;
    }
    socket_close(handshake);
    traffic_refund(&handshake->account);
    event_free(handshake->step);
    timeout_free(handshake->deadline);
    wire_free(handshake->greeting);
    free(handshake);
}

static void transcript_add(struct handshake *handshake, const ProtobufCMessageDescriptor *type,
                           const uint8_t *frame, size_t size)
{
    if (type == &ferry__proof__descriptor)
        return;
    memcpy(handshake->transcript + handshake->transcribed, frame, size);
    handshake->transcribed += size;
}

/* A new socket has room for these few bytes. If it has failed, the next read says so. */
static void message_send(struct handshake *handshake, const ProtobufCMessage *message)
{
    uint8_t frame[FRAME_BYTES];
    size_t size = wire_pack(message, frame);
    transcript_add(handshake, message->descriptor, frame, size);
    send(handshake->socket, frame, size, MSG_NOSIGNAL);
}

/* Returns 0, or -EAGAIN, -EPIPE or -EBADMSG. */
static int message_receive(struct handshake *handshake, const ProtobufCMessageDescriptor *type,
                           void **message)
{
    for (;;) {
        size_t body = handshake->received < WIRE_HEADER_BYTES ? 0 : wire_size(handshake->frame);
        if (body > WIRE_HANDSHAKE_BYTES)
            return -EBADMSG;
        size_t missing = WIRE_HEADER_BYTES + body - handshake->received;
        if (!missing)
            break;
        ssize_t got = recv(handshake->socket, handshake->frame + handshake->received, missing, 0);
        if (got <= 0)
            return got < 0 && errno == EAGAIN ? -EAGAIN : -EPIPE;
        handshake->received += (size_t)got;
    }
    transcript_add(handshake, type, handshake->frame, handshake->received);
    *message =
        wire_parse(type, handshake->frame + WIRE_HEADER_BYTES, handshake->received - WIRE_HEADER_BYTES);
    handshake->received = 0;
    return *message ? 0 : -EBADMSG;
}

static void proof_send(struct handshake *handshake, enum label role)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    proof_make(handshake->secret, role, handshake->transcript, handshake->transcribed, digest);
    Ferry__Proof proof = FERRY__PROOF__INIT;
    proof.digest = (ProtobufCBinaryData){sizeof digest, digest};
    message_send(handshake, &proof.base);
}

static bool proof_holds(const struct handshake *handshake, enum label role, const Ferry__Proof *proof)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    proof_make(handshake->secret, role, handshake->transcript, handshake->transcribed, digest);
    return secrets_equal(digest, proof->digest.data);
}

/* The caller. */

static void call_end(struct handshake *call, struct outcome outcome)
{
    call->done(call->context, &outcome);
    handshake_cancel(call);
}

static void call_fail(struct handshake *call, bool again, const char *why)
{
    if (!again) {
        call_end(call, (struct outcome){.socket = -1, .why = why});
        return;
    }
    snprintf(call->why, sizeof call->why, "%s", why);
    socket_close(call);
    stage_enter(call, STAGE_RESTING, 0, call->rest_ms);
    call->rest_ms = MIN(2 * call->rest_ms, LAST_RETRY_MS);
}

/* Only a closed port is an answer. Any other error may be an outage, as of this node's own interface. */
static void call_note_error(struct handshake *call, int error)
{
    call_fail(call, call->summons.insist != INSIST_NEVER || error != ECONNREFUSED, strerror(error));
}

static void call_connect(struct handshake *call)
{
    struct sockaddr_storage name;
    socklen_t size = address_name(call->summons.address, call->summons.reach.interface, &name);
    const char *refusal = traffic_charge(&call->account);
    int fd = refusal ? -1 : socket(name.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) {
        refusal = refusal || errno != EMFILE ? refusal : accounts_out_of_descriptors();
        call_end(call, (struct outcome){
                           .socket = -1, .why = refusal ? refusal : strerror(errno), .refused = refusal});
        return;
    }
    socket_adopt(call, fd);
    socket_limit_backoff(fd, call->summons.reach.peer_ms);
    socket_start_probes(fd, call->summons.reach.peer_ms);
    traffic.dialled++;
    if (connect(fd, (struct sockaddr *)&name, size) == 0 || errno == EINPROGRESS)
        stage_enter(call, STAGE_CONNECTING, EV_WRITE, 0);
    else
        call_note_error(call, errno);
}

static void call_greet(struct handshake *call)
{
    const struct summons *summons = &call->summons;
    int error = 0;
    getsockopt(call->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) {
        call_note_error(call, error);
        return;
    }
    uint8_t nonce[PROTOCOL_SECRET_BYTES];
    secret_draw(nonce);
    Ferry__Greeting greeting = FERRY__GREETING__INIT;
    greeting.version = greeting.oldest = PEER_VERSION;
    greeting.purpose = summons->purpose;
    greeting.callee = summons->callee;
    greeting.alias = summons->alias;
    greeting.nonce = (ProtobufCBinaryData){sizeof nonce, nonce};
    greeting.node = summons->node;
    greeting.tag = summons->tag;
    greeting.patience = (uint32_t)summons->reach.peer_ms;
    message_send(call, &greeting.base);
    stage_enter(call, STAGE_CHALLENGE, EV_READ | EV_PERSIST, 0);
}

static void call_rebuffed(struct handshake *call, Ferry__Challenge__Rebuff rebuff)
{
    bool insists = call->summons.insist != INSIST_NEVER;
    if (rebuff == FERRY__CHALLENGE__REBUFF__UNKNOWN && call->summons.insist == INSIST_ALWAYS)
        timeout_start(call->deadline, call->summons.timeout_ms + PARK_MS + LAST_RETRY_MS);
    if (rebuff == FERRY__CHALLENGE__REBUFF__UNKNOWN)
        call_fail(call, insists,
                  "the daemon there does not know the communicator: it was restarted, or its ranks gave up "
                  "as it formed");
    else if (rebuff == FERRY__CHALLENGE__REBUFF__EARLY)
        call_fail(call, true, "the communicator has not formed there");
    else
        call_fail(call, insists, "another daemon has that address");
}

static void call_challenged(struct handshake *call, const Ferry__Challenge *challenge)
{
    if (challenge->version != PEER_VERSION) {
        char why[LIMIT_REASON_BYTES];
        snprintf(why, sizeof why,
                 "the daemon there speaks version %u of the network protocol, and this one version %d; use "
                 "one release of Ferry on all nodes of a job",
                 challenge->version, PEER_VERSION);
        call_fail(call, false, why);
        return;
    }
    if (challenge->has_rebuff) {
        call_rebuffed(call, challenge->rebuff);
        return;
    }
    call->patience_ms = (int)MIN(challenge->patience, (uint32_t)INT32_MAX);
    call->stage = STAGE_PROOF;
    proof_send(call, LABEL_CALLER);
}

static void call_read(struct handshake *call)
{
    void *message = NULL;
    bool proving = call->stage == STAGE_PROOF;
    int result =
        message_receive(call, proving ? &ferry__proof__descriptor : &ferry__challenge__descriptor, &message);
    if (result == -EPIPE)
        call_fail(call, true, "it closed the connection");
    else if (result == -EBADMSG)
        call_fail(call, false, "what answers there is not Ferry's daemon");
    else if (result == 0 && !proving)
        call_challenged(call, message);
    else if (result == 0 && !proof_holds(call, LABEL_ANSWERER, message))
        call_fail(call, false, "what answers there does not know the communicator's secret");
    else if (result == 0)
        call_end(call, (struct outcome){.socket = socket_release(call), .patience_ms = call->patience_ms});
    wire_free(message);
}

struct handshake *handshake_dial(const struct summons *summons,
                                 void (*done)(void *context, const struct outcome *outcome), void *context)
{
    struct handshake *call = handshake_new(summons->timeout_ms);
    call->account = account_open(summons->reach.uid);
    call->done = done;
    call->context = context;
    call->summons = *summons;
    call->rest_ms = FIRST_RETRY_MS;
    memcpy(call->secret, summons->secret, sizeof call->secret);
    snprintf(call->why, sizeof call->why, "no answer");
    stage_enter(call, STAGE_RESTING, 0, 0);
    return call;
}

/* The answerer. */

static void stranger_drop(struct handshake *stranger, enum drop why)
{
    traffic.dropped[why]++;
    handshake_cancel(stranger);
}

static const uint8_t *stranger_judge(const Ferry__Greeting *greeting, Ferry__Challenge *challenge)
{
    int patience_ms = 0;
    const uint8_t *secret = NULL;
    challenge->version = PEER_VERSION;
    if (greeting->version != PEER_VERSION)
        challenge->rebuff = FERRY__CHALLENGE__REBUFF__VERSION;
    else if (greeting->callee != node.identity)
        challenge->rebuff = FERRY__CHALLENGE__REBUFF__NOT_ME;
    else
        secret = gate_ask(greeting, &patience_ms, &challenge->rebuff);
    challenge->has_rebuff = !secret;
    challenge->patience = (uint32_t)patience_ms;
    return secret;
}

/* Ranks of a child communicator race to its root, as do a communicator's nodes once the first have formed. */
static void stranger_challenge(struct handshake *stranger)
{
    uint8_t nonce[PROTOCOL_SECRET_BYTES];
    Ferry__Challenge challenge = FERRY__CHALLENGE__INIT;
    const uint8_t *secret = stranger_judge(stranger->greeting, &challenge);
    bool early = !secret && challenge.rebuff == FERRY__CHALLENGE__REBUFF__EARLY;
    bool meets = stranger->greeting->purpose == FERRY__GREETING__PURPOSE__MEET;
    if (stranger->stage != STAGE_PARKED &&
        (early || (!secret && meets && challenge.rebuff == FERRY__CHALLENGE__REBUFF__UNKNOWN))) {
        stage_enter(stranger, STAGE_PARKED, 0, PARK_MS);
        return;
    }
    if (stranger->greeting->version != PEER_VERSION)
        gate_note_other_version(stranger->greeting);
    secret_draw(nonce);
    challenge.nonce = (ProtobufCBinaryData){sizeof nonce, nonce};
    message_send(stranger, &challenge.base);
    if (secret) {
        socket_limit_backoff(stranger->socket, (int)challenge.patience);
        memcpy(stranger->secret, secret, sizeof stranger->secret);
        stage_enter(stranger, STAGE_PROOF, EV_READ | EV_PERSIST, 0);
    } else if (early) {
        handshake_cancel(stranger);
    } else {
        stranger_drop(stranger, DROP_UNKNOWN);
    }
}

static void stranger_examine(struct handshake *stranger, Ferry__Proof *proof)
{
    bool proven = proof_holds(stranger, LABEL_CALLER, proof);
    wire_free(proof);
    if (!proven) {
        log_warn("dropping a connection that did not prove its communicator's secret");
        stranger_drop(stranger, DROP_UNPROVEN);
        return;
    }
    proof_send(stranger, LABEL_ANSWERER);
    traffic.admitted++;
    gate_admit(stranger->greeting, socket_release(stranger));
    handshake_cancel(stranger);
}

static void stranger_read(struct handshake *stranger)
{
    void *message;
    bool proving = stranger->stage == STAGE_PROOF;
    int result = message_receive(stranger, proving ? &ferry__proof__descriptor : &ferry__greeting__descriptor,
                                 &message);
    if (result == 0 && proving) {
        stranger_examine(stranger, message);
    } else if (result == 0) {
        stranger->greeting = message;
        stranger_challenge(stranger);
    } else if (result != -EAGAIN) {
        stranger_drop(stranger, result == -EPIPE ? DROP_CUT_SHORT : DROP_MALFORMED);
    }
}

/* The oldest stranger makes room, so that silent ones keep nobody out. A daemon that is dropped calls again.
 */
void handshake_answer(int socket)
{
    if (stranger_count >= MIN(LIMIT_STRANGERS, accounts_descriptor_limit() / 4))
        stranger_drop(TAILQ_FIRST(&strangers), DROP_SILENT);
    struct handshake *stranger = handshake_new(ANSWER_MS);
    TAILQ_INSERT_TAIL(&strangers, stranger, link);
    stranger_count++;
    socket_adopt(stranger, socket);
    stage_enter(stranger, STAGE_GREETING, EV_READ | EV_PERSIST, 0);
    if (traffic_charge(&stranger->account))
        handshake_cancel(stranger);
}

void handshakes_resume(uint64_t alias)
{
    struct handshake *stranger;
    TAILQ_FOREACH (stranger, &strangers, link)
        if (stranger->stage == STAGE_PARKED && stranger->greeting->alias == alias)
            event_arm(stranger->step, 0);
}

static void on_step(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct handshake *handshake = argument;
    if (handshake->stage == STAGE_RESTING)
        call_connect(handshake);
    else if (handshake->stage == STAGE_CONNECTING)
        call_greet(handshake);
    else if (handshake->stage == STAGE_PARKED)
        stranger_challenge(handshake);
    else if (handshake->done)
        call_read(handshake);
    else
        stranger_read(handshake);
}

static void on_deadline(void *argument)
{
    struct handshake *handshake = argument;
    if (handshake->done)
        call_end(handshake, (struct outcome){.socket = -1, .why = handshake->why, .silent = true});
    else
        stranger_drop(handshake, DROP_SILENT);
}
