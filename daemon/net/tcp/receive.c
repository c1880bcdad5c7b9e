/* Validates a peer's frames, and receives their payloads into the ranks' memory. */
#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "daemon/net/cpu_rma.h"
#include "daemon/net/tcp/tcp.h"

enum {
    BYTES_PER_POLL = 512 << 10,
    /* An ack waits this long for an outgoing frame to carry it, or longer if its sender does not wait for it.
     */
    ACK_DELAY_NS = 10000,
    LONG_ACK_DELAY_NS = 100000,
};

static const char *frame_check(const struct tcp_link *link, const struct tcp_frame *frame)
{
    bool has_payload = frame->op == FRAME_WRITE || frame->op == FRAME_READ_RESPONSE;
    if (frame->op < FRAME_ACK || frame->op > FRAME_READ_RESPONSE || frame->size > TRANSFER_MAX_BYTES ||
        frame->signal_op > SIGNAL_SET ||
        (frame->signal_op && frame->op != FRAME_WRITE && frame->op != FRAME_VALUE))
        return "a frame of a bad kind or size (at most 4 MiB)";
    if (frame->stripes > link->stripe_count || (frame->stripes && (!has_payload || !frame->size)))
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

static bool frame_may_begin(const struct tcp_link *link, const struct tcp_frame *frame)
{
    uint32_t ahead = link->landing_end - link->landing_first;
    return !ahead || frame->op == FRAME_ACK ||
           (frame->op == FRAME_WRITE && frame->stripes && frame->relaxed && ahead < TCP_MAX_LANDING);
}

static const char *frame_begin(struct tcp_link *link, const struct tcp_frame *frame)
{
    const struct tx_frame *read = STAILQ_FIRST(&link->reads);
    const char *reason = frame_check(link, frame);
    if (reason)
        return reason;
    link->writes_landed = frame->landed;
    if (frame->op == FRAME_ACK || frame->op == FRAME_READ)
        return frame->op == FRAME_READ ? read_serve(link, frame) : NULL;

    char *bytes = NULL;
    void *hold = NULL;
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
        bytes = link->net->events->access(link->net, frame->export_id, frame->offset, frame->size, &hold);
        if (!bytes)
            return "a write to memory that was not exported to it";
    }
    struct rx_frame *rx = &link->landing[link->landing_end++ % TCP_MAX_LANDING];
    *rx = (struct rx_frame){*frame, hold, 0};
    link->payload = (struct stripe_io){bytes, bytes && !frame->stripes ? frame->size : 0, NULL, false};
    if (frame->stripes)
        stripes_post(link, false, frame, bytes, &rx->ios, false);
    return NULL;
}

static const char *frame_end(struct tcp_link *link)
{
    const struct rx_frame *rx = &link->landing[link->landing_first++ % TCP_MAX_LANDING];
    const struct tcp_frame *frame = &rx->frame;
    link->net->events->release(rx->hold);
    if (frame->op == FRAME_READ_RESPONSE) {
        tcp_read_done(link);
        return NULL;
    }
    if (frame->signal_op &&
        !cpu_signal_at(link->net, frame->signal_op, frame->signal_export_id, frame->signal_offset,
                       frame->signal_value, frame->mark_offset, frame->mark_value))
        return "a signal for a word that was not exported to it";
    link->recent_losses = 0;
    int64_t due =
        worker_now(link->net->comm->worker) + (frame->delays_ack ? LONG_ACK_DELAY_NS : ACK_DELAY_NS);
    link->ack_due = link->landed++ == link->landed_acked ? due : MIN(due, link->ack_due);
    return NULL;
}

static void payload_advance(struct tcp_link *link, size_t size)
{
    if (!size)
        return;
    link->payload.at += size;
    link->payload.left -= size;
}

bool tcp_has_stripes_in(const struct tcp_link *link)
{
    const struct rx_frame *rx = &link->landing[link->landing_first % TCP_MAX_LANDING];
    return link->landing_first != link->landing_end && rx->frame.stripes &&
           !__atomic_load_n(&rx->ios, __ATOMIC_SEQ_CST);
}

/* Returns NULL, or the protocol error. */
static const char *frames_execute(struct tcp_link *link)
{
    const char *reason = NULL;
    link->awaits_stripes = false;
    while (!reason) {
        size_t size = MIN(link->payload.left, link->end - link->start);
        if (size)
            memcpy(link->payload.at, link->input + link->start, size);
        payload_advance(link, size);
        link->start += size;
        if (link->payload.left)
            break;

        const struct rx_frame *oldest = &link->landing[link->landing_first % TCP_MAX_LANDING];
        if (link->landing_first != link->landing_end && !__atomic_load_n(&oldest->ios, __ATOMIC_SEQ_CST)) {
            reason = frame_end(link);
            continue;
        }
        struct tcp_frame frame;
        if (link->end - link->start < sizeof frame)
            break;
        memcpy(&frame, link->input + link->start, sizeof frame);
        if ((link->awaits_stripes = !frame_may_begin(link, &frame)))
            break;
        link->start += sizeof frame;
        reason = frame_begin(link, &frame);
    }
    return reason;
}

void tcp_execute(struct tcp_link *link)
{
    const char *reason = frames_execute(link);
    if (reason)
        tcp_fail(link, "it sent", reason);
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
        tcp_execute(link);
        if (link->failed || drained || total >= BYTES_PER_POLL || link->awaits_stripes)
            return;
    }
}
