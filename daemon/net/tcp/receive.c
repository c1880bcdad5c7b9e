/* Validates a peer's frames, and receives their payloads into the ranks' memory. */
#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "daemon/net/cpu_rma.h"
#include "daemon/net/tcp/tcp.h"

enum {
    BYTES_PER_POLL = 512 << 10,
    /* An ack waits this long for an outgoing frame to carry it. */
    ACK_DELAY_NS = 10000,
};

static const char *frame_check(const struct tcp_link *link, const struct tcp_frame *frame)
{
    bool has_payload = frame->op == FRAME_WRITE || frame->op == FRAME_READ_RESPONSE;
    if (frame->op < FRAME_ACK || frame->op > FRAME_READ_RESPONSE || frame->size > TRANSFER_MAX_BYTES ||
        frame->signal_op > SIGNAL_SET ||
        (frame->signal_op && frame->op != FRAME_WRITE && frame->op != FRAME_VALUE))
        return "a frame of a bad kind or size (at most 4 MiB)";
    if (frame->striped && (!has_payload || !frame->size || !link->stripe_count))
        return "stripes where there can be none";
    if (frame->landed < link->writes_landed || frame->landed > link->writes_sent)
        return "an acknowledgement for what was not sent";
    return NULL;
}

static const char *read_serve(struct tcp_link *link, const struct tcp_frame *frame)
{
    void *hold;
    if (link->responses_out >= TCP_MAX_READS)
        return "more than 1024 reads at once";
    char *bytes = link->net->events->access(link->net, frame->export_id, frame->offset, frame->size, &hold);
    if (!bytes)
        return "a read of memory that was not exported to it";
    link->responses_out++;
    link->recent_losses = 0;
    tcp_respond(link, bytes, frame->size, hold);
    return NULL;
}

static const char *frame_begin(struct tcp_link *link)
{
    const struct tcp_frame *frame = &link->frame;
    const struct tx_frame *read = STAILQ_FIRST(&link->reads);
    const char *reason = frame_check(link, frame);
    if (reason)
        return reason;
    link->writes_landed = frame->landed;
    if (frame->op == FRAME_ACK || frame->op == FRAME_READ)
        return frame->op == FRAME_READ ? read_serve(link, frame) : NULL;

    char *bytes = NULL;
    if (frame->op == FRAME_READ_RESPONSE) {
        if (!read || read->frame.size != frame->size)
            return "a response to no read";
        bytes = read->transfer->local;
    } else if (frame->op == FRAME_VALUE) {
        void *word = link->net->events->access(link->net, frame->export_id, frame->offset, frame->size, NULL);
        if (!cpu_write_value(word, frame->value, frame->size,
                             CPU_MARK(link->net, frame->export_id, frame->mark_offset,
                                      frame->signal_op ? 0 : frame->mark_value)))
            return "a value for a word that was not exported to it";
    } else if (frame->size) {
        bytes =
            link->net->events->access(link->net, frame->export_id, frame->offset, frame->size, &link->hold);
        if (!bytes)
            return "a write to memory that was not exported to it";
    }
    link->payload = (struct stripe_io){bytes, bytes && !frame->striped ? frame->size : 0};
    link->in_payload = true;
    if (frame->striped)
        stripes_post(link, false, bytes, frame->size);
    return NULL;
}

static const char *frame_end(struct tcp_link *link)
{
    const struct tcp_frame *frame = &link->frame;
    link->in_payload = false;
    link->net->events->release(link->hold);
    link->hold = NULL;
    if (frame->op == FRAME_READ_RESPONSE) {
        tcp_read_done(link);
        return NULL;
    }
    if (frame->signal_op &&
        !cpu_signal_at(link->net, frame->signal_op, frame->signal_export_id, frame->signal_offset,
                       frame->signal_value, frame->mark_offset, frame->mark_value))
        return "a signal for a word that was not exported to it";
    link->recent_losses = 0;
    if (link->landed++ == link->landed_acked)
        link->ack_due = worker_now(link->net->comm->worker) + ACK_DELAY_NS;
    return NULL;
}

static void payload_advance(struct tcp_link *link, size_t size)
{
    if (!size)
        return;
    link->payload.at += size;
    link->payload.left -= size;
}

const char *tcp_parse(struct tcp_link *link)
{
    const char *reason = NULL;
    while (!reason) {
        if (link->in_payload) {
            size_t size = MIN(link->payload.left, link->end - link->start);
            if (size)
                memcpy(link->payload.at, link->input + link->start, size);
            payload_advance(link, size);
            link->start += size;
            if (link->payload.left || (link->frame.striped && !tcp_has_stripes_in(link)))
                break;
            reason = frame_end(link);
        } else if (link->end - link->start >= sizeof link->frame) {
            memcpy(&link->frame, link->input + link->start, sizeof link->frame);
            link->start += sizeof link->frame;
            reason = frame_begin(link);
        } else {
            break;
        }
    }
    return reason;
}

/* Returns how many bytes it read, and sets *drained if the socket is empty. */
static size_t stream_read(struct tcp_link *link, bool *drained)
{
    memmove(link->input, link->input + link->start, link->end - link->start);
    link->end -= link->start;
    link->start = 0;
    struct iovec vectors[2] = {{link->payload.at, link->payload.left},
                               {link->input + link->end, sizeof link->input - link->end}};
    ssize_t size =
        recvmsg(link->stream.fd, &(struct msghdr){.msg_iov = vectors, .msg_iovlen = 2}, MSG_DONTWAIT);
    *drained = size != (ssize_t)(vectors[0].iov_len + vectors[1].iov_len);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        link->lost = size ? errno : ECONNRESET;
    if (size <= 0)
        return 0;
    size_t direct = MIN((size_t)size, link->payload.left);
    payload_advance(link, direct);
    link->end += (size_t)size - direct;
    return (size_t)size;
}

void tcp_receive(struct tcp_link *link)
{
    bool drained = false;
    for (size_t total = 0; !link->failed; total += stream_read(link, &drained)) {
        const char *reason = tcp_parse(link);
        if (reason)
            tcp_fail(link, "it sent", reason);
        if (reason || drained || total >= BYTES_PER_POLL || tcp_awaits_stripes(link))
            return;
    }
}
