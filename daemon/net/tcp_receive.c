/* Checks a peer's frames and lands their bytes. */
#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "daemon/net/landing.h"
#include "daemon/net/tcp.h"

enum {
    BYTES_PER_TURN = 512 << 10,
    /* A receipt waits this long for a frame to ride on. */
    RECEIPT_DELAY_NS = 10000,
};

static const char *frame_judge(const struct tcp_link *link, const struct frame *frame)
{
    bool carries = frame->op == FRAME_WRITE || frame->op == FRAME_ANSWER;
    if (frame->op < FRAME_RECEIPT || frame->op > FRAME_ANSWER || frame->size > TRANSFER_MOST_BYTES ||
        (frame->signals && frame->op != FRAME_WRITE && frame->op != FRAME_VALUE))
        return "a frame of a bad kind or size (at most 4 MiB)";
    if (frame->striped && (!carries || !frame->size || !link->stripe_count))
        return "stripes where there can be none";
    if (frame->landed < link->writes_landed || frame->landed > link->writes_sent)
        return "a receipt for what was not sent";
    return NULL;
}

static const char *read_serve(struct tcp_link *link, const struct frame *frame)
{
    struct memory *hold;
    if (link->answers_out >= TCP_MOST_READS)
        return "more than 1024 reads at once";
    char *bytes = link_reach(link->net, frame->loan, frame->offset, frame->size, &hold);
    if (!bytes)
        return "a read of memory that was not lent to it";
    link->answers_out++;
    tcp_answer(link, bytes, frame->size, hold);
    return NULL;
}

static const char *frame_begin(struct tcp_link *link)
{
    const struct frame *frame = &link->frame;
    const struct parcel *read = STAILQ_FIRST(&link->reads);
    const char *fault = frame_judge(link, frame);
    if (fault)
        return fault;
    link->writes_landed = frame->landed;
    if (frame->op == FRAME_RECEIPT || frame->op == FRAME_READ)
        return frame->op == FRAME_READ ? read_serve(link, frame) : NULL;

    char *bytes = NULL;
    if (frame->op == FRAME_ANSWER) {
        if (!read || read->frame.size != frame->size)
            return "an answer to no read";
        bytes = read->transfer->near;
    } else if (frame->op == FRAME_VALUE) {
        if (!value_land(link_reach(link->net, frame->loan, frame->offset, frame->size, NULL), frame->value,
                        frame->size))
            return "a value for a word that was not lent to it";
    } else if (frame->size &&
               !(bytes = link_reach(link->net, frame->loan, frame->offset, frame->size, &link->hold))) {
        return "a write to memory that was not lent to it";
    }
    link->rest = (struct haul){bytes, bytes && !frame->striped ? frame->size : 0};
    link->landing = true;
    if (frame->striped)
        stripes_post(link, false, bytes, frame->size);
    return NULL;
}

static const char *frame_end(struct tcp_link *link)
{
    const struct frame *frame = &link->frame;
    link->landing = false;
    link_unreach(link->hold);
    link->hold = NULL;
    if (frame->op == FRAME_ANSWER) {
        tcp_read_done(link);
        return NULL;
    }
    if (frame->signals &&
        !signal_land(link_reach(link->net, frame->signal_loan, frame->signal_offset, 8, NULL),
                     frame->signal_add))
        return "a signal for a word that was not lent to it";
    if (link->landed++ == link->landed_told)
        link->receipt_due = worker_now(link->net->mesh->worker) + RECEIPT_DELAY_NS;
    return NULL;
}

static void rest_advance(struct tcp_link *link, size_t size)
{
    if (!size)
        return;
    link->rest.at += size;
    link->rest.left -= size;
}

const char *tcp_hear(struct tcp_link *link)
{
    const char *fault = NULL;
    while (!fault) {
        if (link->landing) {
            size_t size = MIN(link->rest.left, link->end - link->start);
            if (size)
                memcpy(link->rest.at, link->ahead + link->start, size);
            rest_advance(link, size);
            link->start += size;
            if (link->rest.left || (link->frame.striped && !tcp_has_stripes_in(link)))
                break;
            fault = frame_end(link);
        } else if (link->end - link->start >= sizeof link->frame) {
            memcpy(&link->frame, link->ahead + link->start, sizeof link->frame);
            link->start += sizeof link->frame;
            fault = frame_begin(link);
        } else {
            break;
        }
    }
    return fault;
}

/* Returns how many bytes it read, and sets *drained unless more may be there. */
static size_t stream_read(struct tcp_link *link, bool *drained)
{
    memmove(link->ahead, link->ahead + link->start, link->end - link->start);
    link->end -= link->start;
    link->start = 0;
    struct iovec vectors[2] = {{link->rest.at, link->rest.left},
                               {link->ahead + link->end, sizeof link->ahead - link->end}};
    ssize_t size =
        recvmsg(link->stream.fd, &(struct msghdr){.msg_iov = vectors, .msg_iovlen = 2}, MSG_DONTWAIT);
    *drained = size != (ssize_t)(vectors[0].iov_len + vectors[1].iov_len);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        tcp_fail(link, "cannot receive:", size ? strerrordesc_np(errno) : "its daemon closed the connection");
    if (size <= 0)
        return 0;
    size_t direct = MIN((size_t)size, link->rest.left);
    rest_advance(link, direct);
    link->end += (size_t)size - direct;
    return (size_t)size;
}

void tcp_receive(struct tcp_link *link, bool readable)
{
    bool drained = !readable;
    for (size_t total = 0; !link->failed; total += stream_read(link, &drained)) {
        const char *fault = tcp_hear(link);
        if (fault)
            tcp_fail(link, "it sent", fault);
        if (fault || drained || total >= BYTES_PER_TURN || tcp_awaits_stripes(link))
            return;
    }
}
