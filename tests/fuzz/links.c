/* What other nodes say on data links: messages on the control socket, frames on the stream, and bytes on the
 * stripes.
 */
#include <sys/param.h>

#include "daemon/net/tcp/tcp.h"
#include "daemon/rma/link.h"
#include "tests/fuzz/nodes.h"

enum { MOST_PAYLOAD = 1 << 17 };

static struct peer *stream_find(uint32_t index, uint32_t tag)
{
    return peer_find(FERRY__PEER_HELLO__PURPOSE__DATA, index, tag);
}

#define SEND(index, which, field, value)                                                                     \
    peer_send(stream_find(index, TAG_CONTROL), &LINK_MESSAGE(which, field, value)->base)

/* The control socket. */

/* Any key is exported, in two extents. Every fourth must be bounced. */
static void export_send(uint32_t index, Ferry__KeyName *name)
{
    Ferry__ExportExtent *extents[] = {MESSAGE(ExportExtent, export_extent, .size = 40),
                                      MESSAGE(ExportExtent, export_extent, .size = BOUNCE_BYTES)};
    SEND(index, KEY_EXPORT, key_export,
         MESSAGE(KeyExport, key_export, .name = name, .export_id = name->key,
                 .kind = name->key % 4 == 3 ? MEMORY_BOUNCED : MEMORY_HOST, .n_extents = COUNT(extents),
                 .extents = extents));
}

static void bounce_result_send(uint32_t index, uint64_t id)
{
    SEND(index, BOUNCE_RESULT, bounce_result, MESSAGE(BounceResult, bounce_result, .id = id, .done = true));
}

static void hello_send(uint32_t index)
{
    uint32_t hello[] = {TCP_VERSION, tcp_stripes};
    SEND(index, TRANSPORT, transport, BYTES(hello));
}

static void message_hear(struct peer *peer, const Ferry__LinkMessage *message)
{
    reached.link_messages |= (uint64_t)1 << message->body_case % 64;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_KEY_EXPORT)
        peer->export_id = message->key_export->export_id;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_BOUNCE_REQUEST)
        peer->bounce = message->bounce_request->id;
    if (nodes.mood == MOOD_SILENT)
        return;
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_KEY_LOOKUP) {
        Ferry__KeyName name = *message->key_lookup;
        export_send(peer->node, &name);
    }
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_BOUNCE_REQUEST &&
        message->bounce_request->step != FERRY__BOUNCE_REQUEST__STEP__CANCEL)
        bounce_result_send(peer->node, peer->bounce);
}

static void control_hear(struct peer *peer)
{
    for (ProtobufCBinaryData packed; peer_receive(peer, &packed);) {
        Ferry__LinkMessage *message = ferry__link_message__unpack(NULL, packed.len, packed.data);
        CHECK(message);
        message_hear(peer, message);
        ferry__link_message__free_unpacked(message, NULL);
    }
}

/* The stream. */

static void frame_write(uint32_t index, struct tcp_frame frame)
{
    static const char payload[MOST_PAYLOAD];
    struct peer *stream = stream_find(index, TAG_TRANSPORT);
    frame.landed = stream ? stream->landed : 0;
    size_t size =
        frame.op == FRAME_WRITE || frame.op == FRAME_READ_RESPONSE ? MIN(frame.size, MOST_PAYLOAD) : 0;
    size_t each = frame.stripes ? roundup(howmany(size, frame.stripes), 4096) : 0;
    script_scribble(&frame, sizeof frame);
    peer_write(stream, &frame, sizeof frame);
    peer_write(stream, payload, each ? 0 : size);
    for (uint32_t stripe = 0; each && stripe * each < size; stripe++)
        peer_write(stream_find(index, TAG_TRANSPORT + 1 + stripe), payload, MIN(each, size - stripe * each));
}

static void frame_hear(struct peer *peer, const struct tcp_frame *frame)
{
    CHECK(frame->op >= FRAME_ACK && frame->op <= FRAME_READ_RESPONSE);
    reached.frames |= 1u << frame->op;
    peer->skip =
        (frame->op == FRAME_WRITE || frame->op == FRAME_READ_RESPONSE) && !frame->stripes ? frame->size : 0;
    peer->landed += frame->op == FRAME_WRITE || frame->op == FRAME_VALUE;
    if (nodes.mood != MOOD_SILENT && frame->op == FRAME_READ)
        frame_write(peer->node,
                    (struct tcp_frame){FRAME_READ_RESPONSE, .stripes = frame->size >= 256 ? tcp_stripes : 0,
                                       .size = frame->size});
}

static void stream_hear(struct peer *peer)
{
    for (struct tcp_frame frame;; frame_hear(peer, &frame)) {
        size_t skipped = MIN(peer->skip, evbuffer_get_length(peer->input));
        evbuffer_drain(peer->input, skipped);
        peer->skip -= skipped;
        if (evbuffer_get_length(peer->input) < sizeof frame)
            break;
        evbuffer_remove(peer->input, &frame, sizeof frame);
    }
    if (nodes.mood != MOOD_SILENT && !peer->skip && peer->told != peer->landed) {
        peer->told = peer->landed;
        frame_write(peer->node, (struct tcp_frame){.op = FRAME_ACK});
    }
}

void link_bytes_hear(struct peer *peer)
{
    if (peer->tag == TAG_CONTROL)
        control_hear(peer);
    else if (peer->tag == TAG_TRANSPORT)
        stream_hear(peer);
    else
        evbuffer_drain(peer->input, evbuffer_get_length(peer->input));
}

/* The node with the lower number dials the streams. */
void node_link(uint32_t index)
{
    bool paused = script_pause(true);
    if (!stream_find(index, TAG_CONTROL))
        peer_call(FERRY__PEER_HELLO__PURPOSE__DATA, index, TAG_CONTROL);
    for (uint32_t stream = 0; index < nodes.own && stream <= tcp_stripes; stream++)
        peer_call(FERRY__PEER_HELLO__PURPOSE__DATA, index, TAG_TRANSPORT + stream);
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

void node_lookup(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(nodes.own);
    SEND(index, KEY_LOOKUP, key_lookup, &name);
}

void node_export(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(index);
    export_send(index, &name);
}

void node_invalidate(void)
{
    uint32_t index = node_pick();
    Ferry__KeyName name = name_pick(index);
    SEND(index, KEY_INVALIDATE, key_invalidate, &name);
}

/* Counted from the latest. */
static uint64_t export_id_pick(uint32_t index)
{
    const struct peer *control = stream_find(index, TAG_CONTROL);
    return ((control ? control->export_id : 0) + script_below(16)) % 16;
}

void node_release(void)
{
    uint32_t index = node_pick();
    uint64_t export_id = export_id_pick(index);
    SEND(index, RELEASED, released, export_id);
}

void node_gone(void)
{
    uint32_t index = node_pick(), rank = index * NODE_RANKS + script_below(NODE_RANKS);
    uint32_t cause = FAILURE_PEER_ABORTED + script_below(3);
    SEND(index, GONE, gone, MESSAGE(RankGone, rank_gone, .rank = rank, .cause = cause));
}

void node_bounce_request(void)
{
    uint32_t index = node_pick(), step = script_below(5), id = script_below(8);
    Ferry__KeyName name = name_pick(nodes.own);
    SEND(index, BOUNCE_REQUEST, bounce_request,
         MESSAGE(BounceRequest, bounce_request, .id = id, .step = step, .name = &name, .amount = 8));
}

void node_bounce_result(void)
{
    uint32_t index = node_pick();
    const struct peer *control = stream_find(index, TAG_CONTROL);
    bounce_result_send(index, control ? control->bounce : 0);
}

void node_error_cause(void)
{
    uint32_t index = node_pick();
    uint64_t word = failure_pick(nodes.count * NODE_RANKS);
    Ferry__LinkMessage *cause = LINK_MESSAGE(ERROR_CAUSE, error_cause, word);
    cause->details = word & 1 ? "ranks disagree" : NULL;
    peer_send(stream_find(index, TAG_CONTROL), &cause->base);
}

void node_hello(void)
{
    hello_send(node_pick());
}

void node_frame(void)
{
    uint32_t index = node_pick();
    uint8_t form = script_byte();
    struct tcp_frame frame = {.op = FRAME_ACK + form % 16 % 5,
                              .signal_op = form >> 4 & 1 ? SIGNAL_ADD + (form >> 5 & 1) : SIGNAL_NONE,
                              .stripes = form >= 0xc0 ? MAX(tcp_stripes, 1) : 0,
                              .relaxed = form >= 0xe0};
    frame.size = (uint32_t)script_number();
    frame.export_id = export_id_pick(index);
    frame.offset = script_number();
    if (frame.signal_op) {
        frame.signal_export_id = export_id_pick(index);
        frame.signal_offset = script_number();
        frame.signal_value = 0x0101010101010101;
    }
    frame_write(index, frame);
}
