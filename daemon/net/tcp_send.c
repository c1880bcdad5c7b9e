/* Turns transfers into frames, and sends all that wait with one system call. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/daemon.h"
#include "daemon/net/tcp.h"

enum { MOST_VECTORS = 128, BYTES_PER_TURN = 512 << 10 };

static struct parcel *parcel_add(struct tcp_link *link, struct frame frame, char *bytes)
{
    struct parcel *parcel = STAILQ_FIRST(&link->spare);
    if (parcel)
        STAILQ_REMOVE_HEAD(&link->spare, link);
    else
        parcel = must_alloc(sizeof *parcel);
    *parcel = (struct parcel){.frame = frame, .bytes = bytes};
    if (bytes && link->stripe_count && frame.size >= link->mesh->stripe_bytes &&
        link->stripes[0]->out.posted - stripes_finished(link, true) < LANE_HAULS) {
        parcel->frame.striped = true;
        parcel->hauls = stripes_post(link, true, bytes, frame.size);
    }
    STAILQ_INSERT_TAIL(&link->unsent, parcel, link);
    return parcel;
}

static void parcel_recycle(struct tcp_link *link, struct parcels *from)
{
    struct parcel *parcel = STAILQ_FIRST(from);
    STAILQ_REMOVE_HEAD(from, link);
    if (parcel->transfer)
        transfer_done(parcel->transfer);
    link_unreach(parcel->hold);
    parcel->hold = NULL;
    STAILQ_INSERT_HEAD(&link->spare, parcel, link);
}

void parcels_free(struct parcels *parcels)
{
    for (struct parcel *parcel = STAILQ_FIRST(parcels), *next; parcel; parcel = next) {
        next = STAILQ_NEXT(parcel, link);
        link_unreach(parcel->hold);
        free(parcel);
    }
}

static void transfer_pack(struct tcp_link *link, struct transfer *transfer)
{
    static const uint8_t ops[] = {
        [TRANSFER_WRITE] = FRAME_WRITE, [TRANSFER_VALUE] = FRAME_VALUE, [TRANSFER_READ] = FRAME_READ};
    struct frame frame = {.op = ops[transfer->kind],
                          .signals = transfer->signals,
                          .size = transfer->size,
                          .loan = transfer->far.loan,
                          .offset = transfer->far.offset,
                          .signal_loan = transfer->signal.loan,
                          .signal_offset = transfer->signal.offset,
                          .signal_add = transfer->signal_add,
                          .value = transfer->kind == TRANSFER_VALUE ? transfer->value : 0};
    parcel_add(link, frame, frame.op == FRAME_WRITE ? transfer->near : NULL)->transfer = transfer;
    link->reads_out += frame.op == FRAME_READ;
}

static void backlog_pack(struct tcp_link *link)
{
    for (; link->backlog && link->reads_out < TCP_MOST_READS; link->backlog = link->backlog->next)
        transfer_pack(link, link->backlog);
    if (!link->backlog)
        link->backlog_end = &link->backlog;
}

void tcp_answer(struct tcp_link *link, char *bytes, uint32_t size, struct memory *hold)
{
    parcel_add(link, (struct frame){.op = FRAME_ANSWER, .size = size}, bytes)->hold = hold;
}

void tcp_read_done(struct tcp_link *link)
{
    parcel_recycle(link, &link->reads);
    link->reads_out--;
}

static size_t parcel_bytes(const struct parcel *parcel)
{
    return parcel->bytes && !parcel->frame.striped ? parcel->frame.size : 0;
}

static void vector_add(struct msghdr *message, void *bytes, size_t size, size_t *skip)
{
    if (size > *skip)
        message->msg_iov[message->msg_iovlen++] = (struct iovec){(char *)bytes + *skip, size - *skip};
    *skip -= size < *skip ? size : *skip;
}

/* Only answers that wait for a hauler are kept, so a peer that stops reading its stripes piles up no others.
 */
static struct parcels *parcel_destination(struct tcp_link *link, struct parcel *parcel)
{
    enum frame_op op = parcel->frame.op;
    if (op == FRAME_READ)
        return &link->reads;
    if (op != FRAME_RECEIPT && op != FRAME_ANSWER)
        return &link->writes;
    if (parcel->hauls)
        return &link->answers;
    link_unreach(parcel->hold);
    parcel->hold = NULL;
    return &link->spare;
}

static void parcels_note_sent(struct tcp_link *link, size_t size)
{
    link->sent_bytes += size;
    for (struct parcel *parcel; link->sent_bytes && (parcel = STAILQ_FIRST(&link->unsent));) {
        link->landed_told = parcel->frame.landed;
        if (link->sent_bytes < sizeof parcel->frame + parcel_bytes(parcel))
            return;
        link->sent_bytes -= sizeof parcel->frame + parcel_bytes(parcel);
        STAILQ_REMOVE_HEAD(&link->unsent, link);
        struct parcels *next = parcel_destination(link, parcel);
        STAILQ_INSERT_TAIL(next, parcel, link);
        link->writes_sent += next == &link->writes;
        link->answers_out -= parcel->frame.op == FRAME_ANSWER;
    }
}

static size_t parcels_gather(struct tcp_link *link, struct msghdr *message)
{
    size_t skip = link->sent_bytes, total = 0;
    for (struct parcel *parcel = STAILQ_FIRST(&link->unsent);
         parcel && message->msg_iovlen < MOST_VECTORS - 1; parcel = STAILQ_NEXT(parcel, link)) {
        if (!skip)
            parcel->frame.landed = link->landed;
        vector_add(message, &parcel->frame, sizeof parcel->frame, &skip);
        vector_add(message, parcel->bytes, parcel_bytes(parcel), &skip);
    }
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        if (message->msg_iov[i].iov_len >= BYTES_PER_TURN - total) {
            message->msg_iov[i].iov_len = BYTES_PER_TURN - total;
            message->msg_iovlen = i + 1;
        }
        total += message->msg_iov[i].iov_len;
    }
    return total;
}

bool tcp_send(struct tcp_link *link)
{
    backlog_pack(link);
    if (STAILQ_EMPTY(&link->unsent) && link->landed != link->landed_told &&
        worker_now(link->net->mesh->worker) >= link->receipt_due)
        parcel_add(link, (struct frame){.op = FRAME_RECEIPT}, NULL);
    if (STAILQ_EMPTY(&link->unsent) || link->blocked)
        return false;
    struct iovec vectors[MOST_VECTORS];
    struct msghdr message = {.msg_iov = vectors};
    size_t total = parcels_gather(link, &message);
    ssize_t size = sendmsg(link->stream.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0 && errno != EAGAIN)
        link_fail(link->net, "cannot send: %m");
    link->blocked = size != (ssize_t)total;
    if (size > 0)
        parcels_note_sent(link, (size_t)size);
    return true;
}

/* A peer's word is not enough: a hauler may still be reading the bytes. */
static bool first_is_hauled(const struct tcp_link *link, const struct parcels *parcels)
{
    const struct parcel *parcel = STAILQ_FIRST(parcels);
    return parcel && (!parcel->hauls || parcel->hauls <= stripes_finished(link, true));
}

bool tcp_settle(struct tcp_link *link)
{
    bool any = false;
    for (; link->writes_done < link->writes_landed && first_is_hauled(link, &link->writes); any = true) {
        parcel_recycle(link, &link->writes);
        link->writes_done++;
    }
    for (; first_is_hauled(link, &link->answers); any = true)
        parcel_recycle(link, &link->answers);
    return any;
}
