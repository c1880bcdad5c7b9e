/*
 * Sends and receives between nodes. A *courier* serves any number of queues by turns, and none waits for
 * another.
 *
 * Both ends begin with a header, which is their size, and neither ends before it has the other's. So two
 * mailboxes by turns are enough. A small transfer travels with its header. For a large one the receiver
 * *grants* its own buffer if the daemon reaches that, and else slots of its pool, a chunk at a time.
 *
 * A slot is granted only to a sender that is running, and a sender fills one of its own only once it has a
 * grant. So slots always come free again, however many peers share them.
 */
#pragma once

#include "kernels/dependency.h"
#include "kernels/leg.h"
#include "kernels/net/port.h"

/* A grant is a key above the low half of an offset. A high half that is not 0 goes ahead of it. */
#define GRANT_IS_BUFFER (1ull << 63)

#define HEARSAY_MILLISECONDS 250

enum transfer_stage {
    TRANSFER_BEGIN,
    TRANSFER_ANNOUNCE,
    TRANSFER_MEET,
    TRANSFER_STREAM,
    TRANSFER_POST, /* the chunk that has just been copied to a slot */
    TRANSFER_DRAIN,
    TRANSFER_END,
};

struct courier {
    const struct work *works;
    uint32_t first; /* of its ring of transfers, plus one; 0 once all have ended */
    uint32_t last;  /* the one before that, plus one */
    uint32_t count; /* in the ring */
    uint32_t slots; /* a bit for each that it may use, in either direction */
    uint32_t slots_granted;
    uint32_t misses; /* rounds in vain since it last moved */
    struct leg leg;  /* that the executor must copy */
};

/* One visit to a transfer. */
struct errand {
    struct courier *courier;
    const struct port *port;
    struct transfer *transfer;
    const struct work *work;
    struct peer_mailbox *mailbox;
    uint64_t bytes;
    uint32_t peer;
    bool receives;
};

enum errand_outcome { ERRAND_STUCK, ERRAND_MOVED, ERRAND_COPY };

PORTABLE uint32_t work_transfer(const struct work *work)
{
    return 2 * work->signature.root + (work->signature.kind == OPERATION_RECV);
}

PORTABLE struct errand errand_open(struct courier *courier, const struct port *port, uint32_t index)
{
    struct transfer *transfer = &port->transfers[index];
    const struct work *work = &courier->works[transfer->work];
    char *mailbox = port->arena + network_peer_mailbox(&port->layout, index / 2, index & 1);
    struct errand errand = {courier,
                            port,
                            transfer,
                            work,
                            (struct peer_mailbox *)mailbox,
                            transfer->stage > TRANSFER_MEET ? transfer->bytes : work->signature.count,
                            index / 2,
                            (index & 1) != 0};
    return errand;
}

/* The offset, in the peer's arena, of its counterpart of a word of this end's mailbox. */
PORTABLE uint64_t errand_signal(const struct errand *errand, const uint64_t *word)
{
    return network_peer_mailbox(&errand->port->layout, errand->port->topology.rank, !errand->receives) +
           (uint64_t)((const char *)word - (const char *)errand->mailbox);
}

PORTABLE enum errand_outcome errand_copy(const struct errand *errand, const char *from, char *to,
                                         uint64_t bytes)
{
    struct leg leg = {from, to, NULL, 0, (uint32_t)bytes, 0};

    errand->courier->leg = leg;
    return bytes ? ERRAND_COPY : ERRAND_MOVED;
}

PORTABLE bool errand_is_eager(const struct errand *errand)
{
    return errand->bytes <= errand->port->layout.eager_bytes && !errand->work->may_differ;
}

PORTABLE uint32_t errand_eager(const struct errand *errand)
{
    return network_eager(&errand->port->layout, errand->peer, errand->receives, errand->transfer->turn);
}

PORTABLE uint32_t errand_chunk(const struct errand *errand)
{
    return (uint32_t)(errand->transfer->moved / errand->port->layout.slot_bytes);
}

PORTABLE uint64_t errand_chunk_bytes(const struct errand *errand)
{
    return least(errand->bytes - errand->transfer->moved, errand->port->layout.slot_bytes);
}

PORTABLE enum errand_outcome errand_begin(const struct errand *errand)
{
    struct transfer *transfer = errand->transfer;

    if (errand->work->is_ordered && !work_may_start(errand->courier->works, transfer->work))
        return ERRAND_STUCK;
    transfer->moved = transfer->grant = transfer->until = 0;
    transfer->granted = 0;
    transfer->stage = TRANSFER_ANNOUNCE;
    if (errand->receives || !errand_is_eager(errand))
        return ERRAND_MOVED;
    return errand_copy(errand, errand->work->in, errand->port->arena + errand_eager(errand), errand->bytes);
}

PORTABLE enum errand_outcome errand_announce(const struct errand *errand)
{
    const struct port *port = errand->port;
    uint32_t turn = errand->transfer->turn;
    struct put put = {errand->peer,
                      KEY_ARENA,
                      KEY_ARENA,
                      errand_eager(errand),
                      network_eager(&port->layout, port->topology.rank, true, turn),
                      !errand->receives && errand_is_eager(errand) ? errand->bytes : 0,
                      errand_signal(errand, &errand->mailbox->headers[turn]),
                      errand->bytes + 1};

    if (!port_has_room(port))
        return ERRAND_STUCK;
    port_put(port, &put);
    errand->transfer->stage = TRANSFER_MEET;
    return ERRAND_MOVED;
}

PORTABLE bool errand_disagrees(const struct errand *errand, uint64_t header)
{
    return header != errand->bytes + 1 && !errand->work->may_differ;
}

PORTABLE enum errand_outcome errand_meet(const struct errand *errand)
{
    uint64_t *header = &errand->mailbox->headers[errand->transfer->turn];
    uint64_t theirs = poll_load(header);

    if (!theirs || errand_disagrees(errand, theirs))
        return ERRAND_STUCK;
    port_consume(header);
    errand->transfer->bytes = least(errand->bytes, theirs - 1);
    errand->transfer->stage =
        errand_is_eager(errand) || !errand->transfer->bytes ? TRANSFER_END : TRANSFER_STREAM;
    if (!errand->receives || !errand_is_eager(errand))
        return ERRAND_MOVED;
    return errand_copy(errand, errand->port->arena + errand_eager(errand), errand->work->out, errand->bytes);
}

PORTABLE uint32_t lowest_bit(uint32_t bits)
{
    uint32_t index = 0;
    while (!(bits >> index & 1))
        index++;
    return index;
}

/* Returns whether it granted anything. */
PORTABLE bool errand_grant(const struct errand *errand)
{
    const struct network_layout *layout = &errand->port->layout;
    struct transfer *transfer = errand->transfer;
    uint32_t unused = errand->courier->slots & ~errand->courier->slots_granted;
    uint32_t place = transfer->granted % TRANSFER_WINDOW;
    uint64_t key = errand->work->remote.key, grant;

    if (key ? transfer->granted != 0
            : !unused || transfer->granted - errand_chunk(errand) == TRANSFER_WINDOW ||
                  (uint64_t)transfer->granted * layout->slot_bytes >= errand->bytes)
        return false;
    if (!port_has_room(errand->port))
        return false;
    if (key) {
        grant = GRANT_IS_BUFFER | key << 32 | (uint32_t)errand->work->span;
        if (errand->work->span >> 32)
            port_signal(errand->port, errand->peer, errand_signal(errand, &errand->mailbox->high_offset),
                        errand->work->span >> 32);
    } else {
        uint32_t slot = lowest_bit(unused);
        errand->courier->slots_granted |= 1u << slot;
        transfer->slots[place] = (uint8_t)slot;
        grant = (uint64_t)KEY_POOL << 32 | network_slot(layout, true, slot);
    }
    port_signal(errand->port, errand->peer, errand_signal(errand, &errand->mailbox->chunks[place]), grant);
    transfer->granted++;
    return true;
}

/* A slot is free again at once, since the copy out of it is over before the courier goes on. */
PORTABLE enum errand_outcome errand_receive(const struct errand *errand)
{
    struct transfer *transfer = errand->transfer;
    uint32_t place = errand_chunk(errand) % TRANSFER_WINDOW;
    uint64_t at = transfer->moved, bytes = errand_chunk_bytes(errand);

    if (errand_grant(errand))
        return ERRAND_MOVED;
    if (transfer->granted == errand_chunk(errand) || !poll_load(&errand->mailbox->chunks[place]))
        return ERRAND_STUCK;
    port_consume(&errand->mailbox->chunks[place]);
    transfer->moved += bytes;
    if (errand->work->remote.key || transfer->moved == errand->bytes)
        transfer->stage = TRANSFER_END;
    if (errand->work->remote.key)
        return ERRAND_MOVED;

    uint32_t slot = transfer->slots[place];
    errand->courier->slots_granted &= ~(1u << slot);
    return errand_copy(errand, errand->port->pool + network_slot(&errand->port->layout, true, slot),
                       errand->work->out + at, bytes);
}

/* Puts the next chunk; or all, from buffer to buffer. The receiver's buffer gets one signal, with the last.
 */
PORTABLE enum errand_outcome errand_post(const struct errand *errand)
{
    const struct network_layout *layout = &errand->port->layout;
    struct transfer *transfer = errand->transfer;
    uint32_t key = errand->work->remote.key, slot = transfer->slots[0];
    bool whole = transfer->grant & GRANT_IS_BUFFER;
    uint64_t bytes = key && whole ? errand->bytes : errand_chunk_bytes(errand);
    bool last = transfer->moved + bytes == errand->bytes;
    struct put put = {
        errand->peer,
        key ? key : KEY_POOL,
        (uint32_t)((transfer->grant & ~GRANT_IS_BUFFER) >> 32),
        key ? errand->work->span + transfer->moved : network_slot(layout, false, slot),
        (uint32_t)transfer->grant + (whole ? ((uint64_t)transfer->high_offset << 32) + transfer->moved : 0),
        bytes,
        errand_signal(errand, &errand->mailbox->chunks[whole ? 0 : errand_chunk(errand) % TRANSFER_WINDOW]),
        last || !whole};

    if (!port_has_room(errand->port))
        return ERRAND_STUCK;
    transfer->until = port_put(errand->port, &put);
    if (!key)
        errand->port->counters->slots_free[slot] = transfer->until;
    if (!whole)
        transfer->grant = 0;
    transfer->moved += bytes;
    transfer->stage = last ? TRANSFER_DRAIN : TRANSFER_STREAM;
    return ERRAND_MOVED;
}

/* TRANSFER_SLOTS if there is none. */
PORTABLE uint32_t errand_take_slot(const struct errand *errand)
{
    uint64_t *slots_free = errand->port->counters->slots_free;
    uint64_t completed = poll_load(&errand->port->queue->completed);

    for (uint32_t slot = 0; slot < TRANSFER_SLOTS; slot++) {
        if ((errand->courier->slots >> slot & 1) && slots_free[slot] <= completed) {
            poll_acquire();
            slots_free[slot] = UINT64_MAX;
            return slot;
        }
    }
    return TRANSFER_SLOTS;
}

PORTABLE enum errand_outcome errand_send(const struct errand *errand)
{
    struct transfer *transfer = errand->transfer;
    uint64_t *word = &errand->mailbox->chunks[errand_chunk(errand) % TRANSFER_WINDOW];

    if (!transfer->grant) {
        if (!(transfer->grant = poll_load(word)))
            return ERRAND_STUCK;
        port_consume(word);
        if (transfer->grant & GRANT_IS_BUFFER) {
            transfer->high_offset = (uint32_t)word_load(&errand->mailbox->high_offset);
            word_store(&errand->mailbox->high_offset, 0);
        }
    }
    if (errand->work->remote.key) {
        transfer->stage = TRANSFER_POST;
        return ERRAND_MOVED;
    }

    uint32_t slot = errand_take_slot(errand);
    if (slot == TRANSFER_SLOTS)
        return ERRAND_STUCK;
    transfer->slots[0] = (uint8_t)slot;
    transfer->stage = TRANSFER_POST;
    return errand_copy(errand, errand->work->in + transfer->moved,
                       errand->port->pool + network_slot(&errand->port->layout, false, slot),
                       errand_chunk_bytes(errand));
}

PORTABLE enum errand_outcome errand_drain(const struct errand *errand)
{
    if (errand->work->remote.key && poll_load(&errand->port->queue->completed) < errand->transfer->until)
        return ERRAND_STUCK;
    errand->transfer->stage = TRANSFER_END;
    return ERRAND_MOVED;
}

PORTABLE enum errand_outcome errand_run(const struct errand *errand)
{
    switch (errand->transfer->stage) {
    case TRANSFER_BEGIN:
        return errand_begin(errand);
    case TRANSFER_ANNOUNCE:
        return errand_announce(errand);
    case TRANSFER_MEET:
        return errand_meet(errand);
    case TRANSFER_STREAM:
        return errand->receives ? errand_receive(errand) : errand_send(errand);
    case TRANSFER_POST:
        return errand_post(errand);
    case TRANSFER_DRAIN:
        return errand_drain(errand);
    default:
        if (errand->work->is_ordered) /* and so not among a kernel's arguments, which are constant */
            work_task_finish((struct work *)errand->courier->works, errand->transfer->work);
        errand->transfer->stage = TRANSFER_BEGIN;
        errand->transfer->turn ^= 1;
        errand->transfer->work++;
        return ERRAND_MOVED;
    }
}

/* Gives courier `index` of `count` its share of the slots, and the queues chained from `first`, a work plus
 * one. */
PORTABLE void courier_start(struct courier *courier, const struct port *port, const struct work *works,
                            uint32_t first, uint32_t index, uint32_t count)
{
    uint32_t share = TRANSFER_SLOTS / count;

    courier->works = works;
    courier->first = first ? work_transfer(&works[first - 1]) + 1 : 0;
    courier->count = courier->slots_granted = courier->misses = 0;
    courier->slots = ~0u >> (TRANSFER_SLOTS - share) << index * share;
    for (uint32_t next = first; next; courier->count++) {
        const struct work *work = &works[next - 1];
        struct transfer *transfer = &port->transfers[work_transfer(work)];
        transfer->work = next - 1;
        transfer->end = work->queue_end;
        transfer->stage = TRANSFER_BEGIN;
        next = work->remote.next;
        transfer->next = next ? work_transfer(&works[next - 1]) + 1 : courier->first;
        courier->last = work_transfer(work) + 1;
    }
}

/* Stays with a transfer for as long as it moves. It needs time after one round of them all in vain. */
PORTABLE enum need courier_advance(struct courier *courier, const struct port *port)
{
    for (uint32_t stuck = 0; stuck < courier->count;) {
        const struct transfer *transfer = &port->transfers[courier->first - 1];
        if (transfer->work == transfer->end) {
            courier->first = port->transfers[courier->last - 1].next = transfer->next;
            courier->count--;
            continue;
        }

        struct errand errand = errand_open(courier, port, courier->first - 1);
        enum errand_outcome outcome = errand_run(&errand);
        if (outcome == ERRAND_STUCK) {
            courier->last = courier->first;
            courier->first = transfer->next;
            stuck++;
            continue;
        }
        courier->misses = 0;
        if (outcome == ERRAND_COPY)
            return NEED_MOVE;
    }
    return courier->count ? NEED_TIME : NEED_NOTHING;
}

/* Whether the next thing that a transfer needs is something that its peer has yet to send. */
PORTABLE bool errand_awaits_peer(const struct errand *errand)
{
    const struct transfer *transfer = errand->transfer;

    if (transfer->stage == TRANSFER_MEET)
        return !word_load(&errand->mailbox->headers[transfer->turn]);
    return transfer->stage == TRANSFER_STREAM && !transfer->grant &&
           !word_load(&errand->mailbox->chunks[errand_chunk(errand) % TRANSFER_WINDOW]);
}

/* A peer's word of a mismatch has no details. This rank's lanes and other transfers get a moment to find
 * some. */
PORTABLE bool failure_is_hearsay(const volatile struct status_page *status, uint64_t failure)
{
    return FAILURE_CAUSE(failure) == FAILURE_MISMATCH &&
           WAIT_TICKS(status->waits[WAIT_OTHER]) < (uint64_t)status->clock_khz * HEARSAY_MILLISECONDS;
}

PORTABLE void errand_inspect(const struct errand *errand, struct notice *notice)
{
    uint64_t departure = port_departure(errand->port, errand->peer),
             failure = word_load(&errand->mailbox->failure);

    system_fence();
    uint64_t header = word_load(&errand->mailbox->headers[errand->transfer->turn]);
    if (errand->transfer->stage == TRANSFER_MEET && header && errand_disagrees(errand, header)) {
        notice_of_mismatch(notice, errand->port, RANK_OF_JOB | errand->peer);
        notice->own = notice->peer = errand->work->signature;
        notice->peer.count = header - 1;
    } else if ((failure || departure) && errand_awaits_peer(errand) &&
               !failure_is_hearsay(errand->port->status, failure)) {
        notice_of_failure(notice, errand->port, failure ? failure : departure);
    }
}

/* After rounds in vain: fills in `notice` if a transfer cannot end well. */
PORTABLE bool courier_is_lost(struct courier *courier, const struct port *port, struct notice *notice)
{
    uint64_t error = word_load(&port->status->error);

    notice->failure = 0;
    if (error)
        notice_of_status(notice, port, error);
    for (uint32_t left = courier->count, at = courier->first; left && !notice->failure; left--) {
        const struct transfer *transfer = &port->transfers[at - 1];
        if (transfer->work != transfer->end) {
            struct errand errand = errand_open(courier, port, at - 1);
            errand_inspect(&errand, notice);
        }
        at = transfer->next;
    }
    return notice->failure != 0;
}

PORTABLE void courier_show_wait(const struct courier *courier, const struct port *port, struct vigil *vigil,
                                uint64_t now)
{
    const struct transfer *shown = &port->transfers[courier->first - 1];

    for (uint32_t left = courier->count, at = courier->first; left; left--) {
        const struct transfer *transfer = &port->transfers[at - 1];
        if (transfer->work != transfer->end &&
            status_rank_has_failed(port->status, RANK_OF_JOB | (at - 1) / 2))
            shown = transfer;
        at = transfer->next;
    }
    const struct signature *signature = &courier->works[shown->work].signature;
    uint32_t rank = RANK_OF_JOB | signature->root;

    status_show_call(port->status, signature, rank);
    vigil_show(vigil, port->status, WAIT_OTHER, WAIT_WHAT(signature->kind, signature->grouped, rank), now);
}

/* Tells each peer that has a transfer left, once: the word is added to. */
PORTABLE void courier_give_up(struct courier *courier, const struct port *port, const struct notice *notice)
{
    for (; courier->count; courier->count--) {
        struct transfer *transfer = &port->transfers[courier->first - 1];
        if (transfer->work != transfer->end && !transfer->told) {
            struct errand errand = errand_open(courier, port, courier->first - 1);
            if (port_can_tell(port, errand.peer))
                port_signal(port, errand.peer, errand_signal(&errand, &errand.mailbox->failure),
                            notice->failure);
            transfer->told = true;
        }
        courier->first = transfer->next;
    }
}
