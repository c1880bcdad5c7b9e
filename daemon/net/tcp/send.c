/* Turns transfers into frames, and sends all queued frames with one system call. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "daemon/base/daemon.h"
#include "daemon/net/tcp/tcp.h"

enum { MAX_VECTORS = 128, BYTES_PER_POLL = 512 << 10 };

/* Each thread's part should be worth a system call, so smaller payloads take fewer stripes, in rotation.
 * Waking a thread at each end takes longer than sending one such part that has nothing behind it. */
static void stripes_choose(struct tcp_link *link, struct tcp_frame *frame, bool is_alone)
{
    struct tcp_comm *comm = link->comm;
    uint32_t count = MIN(frame->size / comm->stripe_bytes, link->stripe_count);
    if (count == 1 && frame->size < 2ul * comm->stripe_bytes && is_alone &&
        stripe_stream_sleeps(&link->stripes[comm->next_stripe % link->stripe_count]->out))
        return;
    for (uint32_t i = 0; i < count; i++)
        if (stripe_stream_unfinished(&link->stripes[(comm->next_stripe + i) % link->stripe_count]->out) ==
            STRIPE_RING_SIZE)
            return;
    frame->stripes = (uint8_t)count;
    frame->first_stripe = count ? comm->next_stripe % link->stripe_count : 0;
    comm->next_stripe += count;
}

static struct tx_frame *tx_add(struct tcp_link *link, struct tcp_frame frame, char *bytes,
                               struct net_transfer *transfer)
{
    struct tx_frame *tx = STAILQ_FIRST(&link->spare);
    if (tx)
        STAILQ_REMOVE_HEAD(&link->spare, entry);
    else
        tx = must_alloc(sizeof *tx);
    *tx = (struct tx_frame){.frame = frame, .bytes = bytes, .transfer = transfer};
    if (bytes)
        stripes_choose(link, &tx->frame, transfer && !transfer->next && STAILQ_EMPTY(&link->unsent));
    if (tx->frame.stripes)
        stripes_post(link, true, &tx->frame, bytes, &tx->ios, transfer && transfer->from_pool);
    STAILQ_INSERT_TAIL(&link->unsent, tx, entry);
    return tx;
}

static void tx_recycle(struct tcp_link *link, struct tx_list *from)
{
    struct tx_frame *tx = STAILQ_FIRST(from);
    STAILQ_REMOVE_HEAD(from, entry);
    if (tx->transfer) {
        link->net->events->done(tx->transfer);
        link->recent_losses = 0;
    }
    link->net->events->release(tx->hold);
    tx->hold = NULL;
    STAILQ_INSERT_HEAD(&link->spare, tx, entry);
}

void tx_list_free(struct tcp_link *link, struct tx_list *list)
{
    for (struct tx_frame *tx = STAILQ_FIRST(list), *next; tx; tx = next) {
        next = STAILQ_NEXT(tx, entry);
        link->net->events->release(tx->hold);
        free(tx);
    }
}

static void transfer_pack(struct tcp_link *link, struct net_transfer *transfer)
{
    static const uint8_t ops[] = {
        [TRANSFER_WRITE] = FRAME_WRITE, [TRANSFER_VALUE] = FRAME_VALUE, [TRANSFER_READ] = FRAME_READ};
    struct tcp_frame frame = {.op = ops[transfer->kind],
                              .signal_op = transfer->signal_op,
                              .relaxed = transfer->relaxed,
                              .delays_ack = transfer->delays_ack,
                              .size = transfer->size,
                              .export_id = transfer->remote.export_id,
                              .offset = transfer->remote.offset,
                              .signal_export_id = transfer->signal.export_id,
                              .signal_offset = transfer->signal.offset,
                              .signal_value = transfer->signal_value,
                              .value = transfer->kind == TRANSFER_VALUE ? transfer->value : 0,
                              .mark_offset = transfer->mark.offset,
                              .mark_value = transfer->mark_value};
    tx_add(link, frame, frame.op == FRAME_WRITE ? transfer->local : NULL, transfer);
    link->reads_out += frame.op == FRAME_READ;
}

void tcp_respond(struct tcp_link *link, char *bytes, uint32_t size, void *hold)
{
    tx_add(link, (struct tcp_frame){.op = FRAME_READ_RESPONSE, .size = size}, bytes, NULL)->hold = hold;
}

void tcp_read_done(struct tcp_link *link)
{
    tx_recycle(link, &link->reads);
    link->reads_out--;
}

static size_t tx_inline_bytes(const struct tx_frame *tx)
{
    return tx->bytes && !tx->frame.stripes ? tx->frame.size : 0;
}

static void vector_add(struct msghdr *message, void *bytes, size_t size, size_t *skip)
{
    if (size > *skip)
        message->msg_iov[message->msg_iovlen++] = (struct iovec){(char *)bytes + *skip, size - *skip};
    *skip -= size < *skip ? size : *skip;
}

/* Only striped read responses stay queued, so a peer that stalls its stripes cannot pile up others. */
static struct tx_list *tx_next_list(struct tcp_link *link, struct tx_frame *tx)
{
    enum frame_op op = tx->frame.op;
    if (op == FRAME_READ)
        return &link->reads;
    if (op != FRAME_ACK && op != FRAME_READ_RESPONSE)
        return &link->writes;
    if (tx->frame.stripes)
        return &link->responses;
    link->net->events->release(tx->hold);
    tx->hold = NULL;
    return &link->spare;
}

static void tx_advance(struct tcp_link *link, size_t size)
{
    link->sent_bytes += size;
    for (struct tx_frame *tx; link->sent_bytes && (tx = STAILQ_FIRST(&link->unsent));) {
        link->landed_acked = tx->frame.landed;
        if (link->sent_bytes < sizeof tx->frame + tx_inline_bytes(tx))
            return;
        link->sent_bytes -= sizeof tx->frame + tx_inline_bytes(tx);
        STAILQ_REMOVE_HEAD(&link->unsent, entry);
        struct tx_list *next = tx_next_list(link, tx);
        STAILQ_INSERT_TAIL(next, tx, entry);
        link->writes_sent += next == &link->writes;
        link->responses_out -= tx->frame.op == FRAME_READ_RESPONSE;
    }
}

static size_t tx_gather(struct tcp_link *link, struct msghdr *message)
{
    size_t skip = link->sent_bytes, total = 0;
    for (struct tx_frame *tx = STAILQ_FIRST(&link->unsent); tx && message->msg_iovlen < MAX_VECTORS - 1;
         tx = STAILQ_NEXT(tx, entry)) {
        if (!skip)
            tx->frame.landed = link->landed;
        vector_add(message, &tx->frame, sizeof tx->frame, &skip);
        vector_add(message, tx->bytes, tx_inline_bytes(tx), &skip);
    }
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        if (message->msg_iov[i].iov_len >= BYTES_PER_POLL - total) {
            message->msg_iov[i].iov_len = BYTES_PER_POLL - total;
            message->msg_iovlen = i + 1;
        }
        total += message->msg_iov[i].iov_len;
    }
    return total;
}

bool tcp_send(struct tcp_link *link)
{
    for (; link->backlog && link->reads_out < TCP_MAX_READS; link->backlog = link->backlog->next)
        transfer_pack(link, link->backlog);
    if (!link->backlog)
        link->backlog_end = &link->backlog;
    if (STAILQ_EMPTY(&link->unsent) && link->landed != link->landed_acked &&
        worker_now(link->net->comm->worker) >= link->ack_due)
        tx_add(link, (struct tcp_frame){.op = FRAME_ACK}, NULL, NULL);
    if (STAILQ_EMPTY(&link->unsent) || link->blocked)
        return false;
    struct iovec vectors[MAX_VECTORS];
    struct msghdr message = {.msg_iov = vectors};
    size_t total = tx_gather(link, &message);
    ssize_t size = sendmsg(link->stream.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0 && errno != EAGAIN)
        link->lost = errno;
    link->blocked = size != (ssize_t)total;
    if (size > 0)
        tx_advance(link, (size_t)size);
    return true;
}

/* The peer's ack is not enough: a stripe thread may still be reading the payload. */
static bool first_is_sent(const struct tx_list *list)
{
    const struct tx_frame *tx = STAILQ_FIRST(list);
    return tx && !__atomic_load_n(&tx->ios, __ATOMIC_SEQ_CST);
}

bool tcp_complete(struct tcp_link *link)
{
    bool any = false;
    for (; link->writes_done < link->writes_landed && first_is_sent(&link->writes); any = true) {
        tx_recycle(link, &link->writes);
        link->writes_done++;
    }
    for (; first_is_sent(&link->responses); any = true)
        tx_recycle(link, &link->responses);
    return any;
}

void tcp_drop_responses(struct tcp_link *link)
{
    struct tx_list unsent = STAILQ_HEAD_INITIALIZER(unsent);
    struct tx_frame *tx;
    STAILQ_CONCAT(&unsent, &link->unsent);
    STAILQ_CONCAT(&unsent, &link->responses);
    while ((tx = STAILQ_FIRST(&unsent))) {
        if (!tx->transfer) {
            tx_recycle(link, &unsent);
            continue;
        }
        STAILQ_REMOVE_HEAD(&unsent, entry);
        STAILQ_INSERT_TAIL(&link->unsent, tx, entry);
    }
    STAILQ_FOREACH (tx, &link->writes, entry)
        tx->ios = 0;
    link->responses_out = 0;
}

/* No queue has a write behind an unfinished read, so writes may go first, and a read may be repeated. */
void tcp_rewind(struct tcp_link *link)
{
    struct net_transfer *later = link->backlog, **later_end = link->backlog_end;
    struct tx_frame *tx;
    STAILQ_CONCAT(&link->writes, &link->reads);
    STAILQ_CONCAT(&link->writes, &link->unsent);
    link->backlog_end = &link->backlog;
    STAILQ_FOREACH (tx, &link->writes, entry) {
        *link->backlog_end = tx->transfer;
        link->backlog_end = &tx->transfer->next;
    }
    STAILQ_CONCAT(&link->spare, &link->writes);
    *link->backlog_end = later;
    link->backlog_end = later ? later_end : link->backlog_end;
    link->writes_sent = link->writes_landed;
    link->reads_out = 0;
}
