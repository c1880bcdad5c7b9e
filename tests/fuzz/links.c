/* What other nodes say on data links: messages on the wire, frames on the stream, and bytes on the stripes.
 */
#include <sys/param.h>

#include "daemon/gin/mesh.h"
#include "daemon/net/tcp.h"
#include "tests/fuzz/nodes.h"

enum { MOST_PAYLOAD = 1 << 17 };

static struct peer *stream_find(uint32_t index, uint32_t tag)
{
    return peer_find(FERRY__GREETING__PURPOSE__STREAM, index, tag);
}

#define SEND(index, which, field, value)                                                                     \
    peer_send(stream_find(index, TAG_WIRE), &LINK_MESSAGE(which, field, value)->base)

/* The wire. */

/* Any key is lent, in two pieces. Every fourth must be served. */
static void loan_send(uint32_t index, Ferry__KeyName *name)
{
    Ferry__LoanPiece *pieces[] = {MESSAGE(LoanPiece, loan_piece, .size = 40),
                                  MESSAGE(LoanPiece, loan_piece, .size = BOUNCE_BYTES)};
    SEND(index, LOAN, loan,
         MESSAGE(Loan, loan, .name = name, .loan = name->key,
                 .kind = name->key % 4 == 3 ? MEMORY_SERVED : MEMORY_HOST, .n_pieces = COUNT(pieces),
                 .pieces = pieces));
}

static void outcome_send(uint32_t index, uint64_t id)
{
    SEND(index, OUTCOME, outcome, MESSAGE(Outcome, outcome, .id = id, .done = true));
}

static void hello_send(uint32_t index)
{
    uint32_t hello[] = {TCP_VERSION, tcp_stripes};
    SEND(index, TRANSPORT, transport, BYTES(hello));
}

static void message_hear(struct peer *peer, const Ferry__LinkMessage *message)
{
    reached.link_messages |= (uint64_t)1 << message->body_case % 64;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_LOAN)
        peer->loan = message->loan->loan;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_ERRAND)
        peer->errand = message->errand->id;
    if (nodes.mood == MOOD_SILENT)
        return;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_ASK) {
        Ferry__KeyName name = *message->ask;
        loan_send(peer->node, &name);
    }
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_ERRAND &&
        message->errand->step != FERRY__ERRAND__STEP__CANCEL)
        outcome_send(peer->node, peer->errand);
}

static void wire_hear(struct peer *peer)
{
    for (ProtobufCBinaryData packed; peer_receive(peer, &packed);) {
        Ferry__LinkMessage *message = ferry__link_message__unpack(NULL, packed.len, packed.data);
        CHECK(message);
        message_hear(peer, message);
        ferry__link_message__free_unpacked(message, NULL);
    }
}

/* The stream. */

static void frame_write(uint32_t index, struct frame frame)
{
    static const char payload[MOST_PAYLOAD];
    struct peer *stream = stream_find(index, TAG_TRANSPORT);
    frame.landed = stream ? stream->landed : 0;
    size_t size = frame.op == FRAME_WRITE || frame.op == FRAME_ANSWER ? MIN(frame.size, MOST_PAYLOAD) : 0;
    size_t each = frame.striped && tcp_stripes ? roundup(howmany(size, tcp_stripes), 4096) : 0;
    script_scribble(&frame, sizeof frame);
    peer_write(stream, &frame, sizeof frame);
    peer_write(stream, payload, each ? 0 : size);
    for (uint32_t stripe = 0; each && stripe * each < size; stripe++)
        peer_write(stream_find(index, TAG_TRANSPORT + 1 + stripe), payload, MIN(each, size - stripe * each));
}

static void frame_hear(struct peer *peer, const struct frame *frame)
{
    CHECK(frame->op >= FRAME_RECEIPT && frame->op <= FRAME_ANSWER);
    reached.frames |= 1u << frame->op;
    peer->skip = (frame->op == FRAME_WRITE || frame->op == FRAME_ANSWER) && !frame->striped ? frame->size : 0;
    peer->landed += frame->op == FRAME_WRITE || frame->op == FRAME_VALUE;
    if (nodes.mood != MOOD_SILENT && frame->op == FRAME_READ)
        frame_write(peer->node, (struct frame){FRAME_ANSWER, .striped = tcp_stripes && frame->size >= 256,
                                               .size = frame->size});
}

static void stream_hear(struct peer *peer)
{
    for (struct frame frame;; frame_hear(peer, &frame)) {
        size_t skipped = MIN(peer->skip, evbuffer_get_length(peer->input));
        evbuffer_drain(peer->input, skipped);
        peer->skip -= skipped;
        if (evbuffer_get_length(peer->input) < sizeof frame)
            break;
        evbuffer_remove(peer->input, &frame, sizeof frame);
    }
    if (nodes.mood != MOOD_SILENT && !peer->skip && peer->told != peer->landed) {
        peer->told = peer->landed;
        frame_write(peer->node, (struct frame){.op = FRAME_RECEIPT});
    }
}

void link_bytes_hear(struct peer *peer)
{
    if (peer->tag == TAG_WIRE)
        wire_hear(peer);
    else if (peer->tag == TAG_TRANSPORT)
        stream_hear(peer);
    else
        evbuffer_drain(peer->input, evbuffer_get_length(peer->input));
}

/* The node with the lower number dials the streams. */
void node_link(uint32_t index)
{
    bool paused = script_pause(true);
    if (!stream_find(index, TAG_WIRE))
        peer_call(FERRY__GREETING__PURPOSE__STREAM, index, TAG_WIRE);
    for (uint32_t stream = 0; index < nodes.own && stream <= tcp_stripes; stream++)
        peer_call(FERRY__GREETING__PURPOSE__STREAM, index, TAG_TRANSPORT + stream);
    world_settle();
    if (index < nodes.own)
        hello_send(index);
    world_settle();
    script_pause(paused);
}

/* Steps. */

void node_connect(void)
{
    node_link(node_pick());
}

static Ferry__KeyName name_pick(uint32_t index)
{
    static const uint32_t keys[] = {16, 17, 18, 19, 20, KEY_ARENA, KEY_BOUNCE, 21};
    uint32_t rank = index * NODE_RANKS + script_below(NODE_RANKS);
    return *MESSAGE(KeyName, key_name, .rank = rank, .key = keys[script_below(COUNT(keys))]);
}

void node_ask(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(nodes.own);
    SEND(index, ASK, ask, &name);
}

void node_lend(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(index);
    loan_send(index, &name);
}

void node_revoke(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(index);
    SEND(index, REVOKE, revoke, &name);
}

/* Counted from the latest. */
static uint64_t loan_pick(uint32_t index)
{
    const struct peer *wire = stream_find(index, TAG_WIRE);
    return ((wire ? wire->loan : 0) + script_below(16)) % 16;
}

void node_release(void)
{
    uint32_t index = node_pick();
    uint64_t loan = loan_pick(index);
    SEND(index, RELEASED, released, loan);
}

void node_gone(void)
{
    uint32_t index = node_pick(), rank = index * NODE_RANKS + script_below(NODE_RANKS);
    uint32_t cause = FAILURE_PEER_ABORTED + script_below(3);
    SEND(index, GONE, gone, MESSAGE(RankGone, rank_gone, .rank = rank, .cause = cause));
}

void node_errand(void)
{
    uint32_t index = node_pick(), step = script_below(5), id = script_below(8);
    Ferry__KeyName name = name_pick(nodes.own);
    SEND(index, ERRAND, errand, MESSAGE(Errand, errand, .id = id, .step = step, .name = &name, .amount = 8));
}

void node_outcome(void)
{
    uint32_t index = node_pick();
    const struct peer *wire = stream_find(index, TAG_WIRE);
    outcome_send(index, wire ? wire->errand : 0);
}

void node_blame(void)
{
    uint32_t index = node_pick();
    uint64_t word = failure_pick(nodes.count * NODE_RANKS);
    Ferry__LinkMessage *blame = LINK_MESSAGE(BLAME, blame, word);
    blame->details = word & 1 ? "ranks disagree" : NULL;
    peer_send(stream_find(index, TAG_WIRE), &blame->base);
}

void node_hello(void)
{
    hello_send(node_pick());
}

void node_frame(void)
{
    uint32_t index = node_pick();
    uint8_t form = script_byte();
    struct frame frame = {
        .op = FRAME_RECEIPT + form % 16 % 5, .signals = form >> 4 & 1, .striped = form >= 0xc0};
    frame.size = (uint32_t)script_number();
    frame.loan = loan_pick(index);
    frame.offset = script_number();
    if (frame.signals) {
        frame.signal_loan = loan_pick(index);
        frame.signal_offset = script_number();
        frame.signal_add = 0x0101010101010101;
    }
    frame_write(index, frame);
}
