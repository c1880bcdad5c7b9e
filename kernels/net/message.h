/*
 * The messages of a collective across nodes, and how its failures spread.
 *
 * Each message has one coming back in the same iteration, even if that is empty. So a partner that has sent
 * its message for a chunk has used up the one before, and two copies of each region need no credits.
 *
 * A message's signal is its sender's call. A rank that waits has sent its own message, so either its partner
 * sees a call that is not its own, or that partner waits at an earlier step. Hence nobody finishes a call
 * that another makes differently. A channel that fails sends a notice to all its partners and to its node.
 *
 * A member that gave up may have reused a buffer while it was read in place. So between its moves and its
 * messages a rank looks for that, since other nodes would take what it sends for a result.
 *
 * In a large call, some regions stand for the caller's buffers, and each rank uses those *directly* that its
 * daemon reaches. The first messages then *grant* the output, or say that there is none to put into. Such a
 * rank also waits for its own puts to land, before it overwrites their source or returns it.
 *
 * A rank that only gives data to a small rooted call runs ahead. Within its node it does so as run_ahead.h
 * says, but never through the send buffer. It *defers* the replies to its messages, which have one chunk and
 * one level: the channel's next operation first takes the replies that are *owed*, and finds any mismatch.
 * Until then, other ranks may finish the call too.
 */
#pragma once

#include "kernels/net/port.h"
#include "kernels/operand.h"

/* Partners are only a few operations apart, so the low bits of its number tell which a signal belongs to. */
#define SIGNAL_OPERATION_SHIFT 61
#define SIGNAL_CHANNELS_SHIFT 55

/* A tree of one level has this many places for partners. Each may owe a reply in either phase. */
#define OWING_PARTNERS 8
#define OWED_WORDS (2 * OWING_PARTNERS)

/* A call in one word, which is never 0. No memory holds a count that would not fit. */
PORTABLE uint64_t message_signal(const struct task_view *view)
{
    const struct work *work = &view->task->work;
    const struct signature *signature = &work->signature;
    uint64_t size = signature_compared_count(signature) * view->port->topology.ranks + signature->root;

    return view->task->counters.operations << SIGNAL_OPERATION_SHIFT |
           least(work->max_channels, 2 * MAX_NETWORK_CHANNELS - 1) << SIGNAL_CHANNELS_SHIFT |
           ((size << 11 | (uint32_t)signature->op << 8 | (uint32_t)signature_compared_type(signature) << 4 |
             signature->kind) &
            ((1ull << SIGNAL_CHANNELS_SHIFT) - 1));
}

PORTABLE void signal_signature(uint64_t signal, uint32_t ranks, struct signature *signature)
{
    uint64_t size = (signal & ((1ull << SIGNAL_CHANNELS_SHIFT) - 1)) >> 11;

    signature->count = size / ranks;
    signature->root = (uint32_t)(size % ranks);
    signature->kind = signal & 15;
    signature->type = signal >> 4 & 15;
    signature->op = signal >> 8 & 7;
}

PORTABLE struct channel_mailbox *channel_mailbox(const struct task_view *view)
{
    return (struct channel_mailbox *)(view->port->arena + network_mailbox(view->task->channel));
}

/* Those of an iteration. */
struct message_range {
    uint32_t first, count;
    bool are_last; /* no later iteration has any */
};

/* A grant goes only with the first chunk. */
PORTABLE bool message_has_chunk(const struct task_view *view, const struct progress *progress,
                                const struct message *message, uint32_t chunk)
{
    return progress_has_chunk(progress, view->task, chunk) & ((chunk == 0) | (message->phase != NET_GRANT));
}

PORTABLE bool message_is_active(const struct task_view *view, const struct progress *progress,
                                const struct message *message)
{
    return message->lag <= progress->iteration &&
           message_has_chunk(view, progress, message, progress->iteration - message->lag);
}

PORTABLE struct message_range messages_active(const struct task_view *view, const struct progress *progress)
{
    const struct message *messages = schedule_messages(view->schedule);
    struct message_range range = {0, 0, false};

    for (uint32_t index = 0; index < view->schedule->message_count; index++) {
        if (messages[index].lag > progress->iteration)
            return range;
        if (message_is_active(view, progress, messages + index))
            range.count++;
        else
            range.first++;
    }
    if (range.count)
        range.are_last = !progress_has_chunk(
            progress, view->task, progress->iteration + 1 - messages[view->schedule->message_count - 1].lag);
    return range;
}

/* The signal words, by partner, of a message's exchange for one chunk. */
PORTABLE struct set_signal *message_words(const struct task_view *view, const struct message *message,
                                          uint32_t chunk)
{
    uint32_t parity = ((view->task->counters.parities >> message->to.exchange) + chunk) & 1;
    return channel_mailbox(view)->signals[message->phase][parity];
}

/* One that may touch a caller's buffer has no padding. */
PORTABLE uint64_t message_bytes(const struct task_view *view, const struct progress *progress,
                                const struct message *message, uint64_t done)
{
    const struct task *task = view->task;
    const struct block_ref from = message->from;
    uint32_t bytes = message->cells * task->work.net_cell;

    if (from.direct)
        bytes = run_bytes(chunk_bytes(progress, part_bytes(task, from.listed ? 0 : task->me), done),
                          from.listed ? 0 : from.cell * task->work.net_cell, bytes);
    return (uint64_t)bytes * (from.wide ? task->work.widening : 1);
}

PORTABLE struct put message_put(const struct task_view *view, const struct progress *progress,
                                const struct message *message)
{
    const struct work *work = &view->task->work;
    const struct port *port = view->port;
    const uint64_t *grants = channel_mailbox(view)->grants;
    uint32_t chunk = progress->iteration - message->lag, place = port->topology.places[message->partner];
    const struct position position = {chunk, 0, (uint64_t)chunk * progress->chunk};
    uint64_t grant = message->to.direct ? word_load(grants + message->partner) : 0;
    struct put put = {port->topology.partners[message->partner],
                      KEY_POOL,
                      KEY_POOL,
                      location_net(view, message->from, position),
                      location_net(view, message->to, position),
                      message_bytes(view, progress, message, position.done),
                      port_offset(port, message_words(view, message, chunk) + place),
                      message_signal(view)};

    if (location_is_direct(view, message->from)) {
        uint64_t own = message->from.direct == BUFFER_IN ? work->net_in : work->net_out;
        put.from_key = NET_ADDRESS_KEY(own);
        put.from = NET_ADDRESS_OFFSET(own) + location_direct(view, message->from, position);
    }
    if (grant) {
        put.to_key = NET_ADDRESS_KEY(grant);
        put.to = NET_ADDRESS_OFFSET(grant) + location_direct(view, message->to, position);
    }
    if (message->phase == NET_GRANT) {
        put.to_key = KEY_ARENA;
        put.from = work->direct & BUFFER_BIT(BUFFER_OUT) ? work->net_out : 0;
        put.to = port_offset(port, grants + place);
        put.bytes = sizeof *grants;
    }
    return put;
}

PORTABLE void message_post(const struct task_view *view, const struct progress *progress,
                           const struct message *message, uint64_t ticket)
{
    const struct put put = message_put(view, progress, message);

    port_write(view->port, &put, message->phase == NET_GRANT ? WQE_PUT_VALUE : WQE_PUT,
               view->task->work.direct ? 0 : WQE_DELAY_ACK, KEY_ARENA, ticket);
}

/*
 * What the queue's `completed` must reach before the task goes on, once it has posted those messages. That
 * ties it to other channels' puts, so it waits only after the last, unless the next move overwrites their
 * source.
 */
PORTABLE uint64_t messages_until(const struct task_view *view, uint64_t ticket, struct message_range range)
{
    const struct work *work = &view->task->work;
    bool overwrites = work->in == work->out && !(view->schedule->exchanges >> NET_DOWN & 1);

    return work->direct && range.count && (range.are_last || overwrites) ? ticket + range.count : 0;
}

/* Where the message that comes back is signalled. Once all have come, the rank passes each to port_consume().
 */
PORTABLE uint64_t *message_reply(const struct task_view *view, const struct progress *progress,
                                 const struct message *message)
{
    return &message_words(view, message, progress->iteration - message->lag)[message->partner].value;
}

/* Notes, in the counters that follow a task, what it is owed. */
PORTABLE void replies_defer(const struct task_view *view, struct channel_counters *counters)
{
    counters->owed = message_signal(view);
    counters->parities &= ~PARITY_OWED_DOWN;
    counters->parities |= view->schedule->exchanges >> NET_DOWN & 1 ? PARITY_OWED_DOWN : 0;
}

/* Where a reply that is owed comes, or NULL. At level 0 each phase is the exchange of the same number. */
PORTABLE uint64_t *owed_word(const struct task_view *view, uint32_t index)
{
    const struct topology *topology = &view->port->topology;
    uint32_t phase = index / OWING_PARTNERS, partner = index % OWING_PARTNERS;
    uint32_t parities = view->task->counters.parities;

    if (phase > (parities & PARITY_OWED_DOWN ? NET_DOWN : NET_UP) || partner >= topology->partner_count ||
        topology->partners[partner] == NO_PARTNER)
        return NULL;
    return &channel_mailbox(view)->signals[phase][~parities >> phase & 1][partner].value;
}

/* Where `writer` leaves a notice for `reader` of its node. No collective across nodes uses LL buffers. */
PORTABLE struct notice *local_notice(const struct task_view *view, uint32_t writer, uint32_t reader)
{
    return (struct notice *)(view->arenas[reader] + arena_ll(&view->task->layout, FAMILY_COLLECTIVE,
                                                             view->task->channel, writer, 0));
}

/*
 * A cause that says more replaces one that says less: a rank that found a mismatch may have left since.
 */
PORTABLE void node_inspect(const struct task_view *view, uint64_t departed, bool needs_all,
                           struct notice *notice, uint32_t *waiting_for)
{
    const struct task *task = view->task;

    for (uint32_t member = 0; member < task->size; member++) {
        const uint64_t *mailbox = view->mailboxes + (size_t)member * MAILBOX_WORDS;
        if (member == task->me)
            continue;
        bool missing = mailbox_check(view, member, MAILBOX_WORDS) & POLL_MISSING;
        bool needed = missing || (needs_all && (uint32_t)mailbox[WORD_SIGNAL] != BARRIER_DONE);
        if (missing)
            *waiting_for = member;
        if (mailbox_disagrees(view, member)) {
            notice_of_mismatch(notice, view->port, member);
            notice->own = task->counters.backlog
                              ? header_signature(view->mailboxes + (size_t)task->me * MAILBOX_WORDS)
                              : task->work.signature;
            notice->peer = header_signature(mailbox);
            return;
        }
        if (mailbox[WORD_FAILURE]) {
            system_fence();
            notice_copy(notice, local_notice(view, member, task->me));
        } else if (needed && (departed >> member & 1) && !notice->failure) {
            notice_of_failure(notice, view->port, failure_of_departure(view->port->status, member));
        }
    }
}

/* A partner that makes another call may have sent any message, and not the one that this rank waits for. */
PORTABLE void partner_inspect(const struct task_view *view, uint32_t partner, struct notice *notice)
{
    const struct channel_mailbox *mailbox = channel_mailbox(view);
    const struct topology *topology = &view->port->topology;
    uint64_t owed = view->task->counters.owed, own = owed ? owed : message_signal(view);

    for (uint32_t index = 0; index < 2 * NET_PHASES; index++) {
        uint64_t signal = word_load(&mailbox->signals[index / 2][index % 2][partner].value);
        if (signal && signal != own && !((signal ^ own) >> SIGNAL_OPERATION_SHIFT)) {
            notice_of_mismatch(notice, view->port, RANK_OF_JOB | topology->partners[partner]);
            notice->own = view->task->work.signature;
            if (owed)
                signal_signature(owed, topology->ranks, &notice->own);
            signal_signature(signal, topology->ranks, &notice->peer);
            return;
        }
    }
    if (!word_load(&mailbox->noticed[partner].value))
        return;
    system_fence();
    if (word_load(&mailbox->notices[partner].operation) <= view->task->counters.operations)
        notice_copy(notice, &mailbox->notices[partner]);
}

PORTABLE void reply_inspect(const struct task_view *view, uint32_t partner, const uint64_t *word,
                            struct notice *notice, uint32_t *waiting_for)
{
    uint32_t rank = view->port->topology.partners[partner];
    uint64_t departure = port_departure(view->port, rank);

    if (word_load(word))
        return;
    *waiting_for = RANK_OF_JOB | rank;
    if (departure && !notice->failure)
        notice_of_failure(notice, view->port, departure);
}

/* Looks at the next reply to each message, in this iteration or a later one. */
PORTABLE void replies_inspect(const struct task_view *view, const struct progress *progress,
                              struct notice *notice, uint32_t *waiting_for)
{
    for (uint32_t index = view->schedule->message_count; index-- > 0;) {
        const struct message *message = schedule_messages(view->schedule) + index;
        uint32_t chunk = progress->iteration - (uint32_t)least(message->lag, progress->iteration);
        if (!message_has_chunk(view, progress, message, chunk))
            break;
        reply_inspect(view, message->partner, &message_words(view, message, chunk)[message->partner].value,
                      notice, waiting_for);
    }
}

/*
 * Follows a wait that has not ended. Fills in `notice` if the task cannot end well, and otherwise says whom
 * it waits for. `departed` was read from the status page before the view's mailboxes.
 */
PORTABLE bool messages_are_lost(const struct task_view *view, const struct progress *progress,
                                uint64_t departed, struct notice *notice, uint32_t *waiting_for)
{
    const struct topology *topology = &view->port->topology;
    const struct channel_counters *counters = &view->task->counters;
    uint64_t error = word_load(&view->port->status->error);

    notice->failure = 0;
    *waiting_for = view->task->me;
    for (uint32_t index = 0; index < OWED_WORDS && counters->owed; index++)
        if (owed_word(view, index))
            reply_inspect(view, index % OWING_PARTNERS, owed_word(view, index), notice, waiting_for);
    if (!counters->owed && !counters->backlog)
        replies_inspect(view, progress, notice, waiting_for);

    /* Where a barrier follows all messages, only a member that ran ahead is done. */
    const struct schedule *schedule = view->schedule;
    bool needs_all =
        !counters->backlog && messages_active(view, progress).count &&
        schedule->barrier_lags >> schedule_messages(schedule)[schedule->message_count - 1].lag >> 1;
    if (!counters->owed)
        node_inspect(view, departed, needs_all, notice, waiting_for);
    for (uint32_t partner = 0; partner < topology->partner_count; partner++)
        if (topology->partners[partner] != NO_PARTNER && FAILURE_CAUSE(notice->failure) != FAILURE_MISMATCH)
            partner_inspect(view, partner, notice);
    if (error)
        notice_of_status(notice, view->port, error);
    return notice->failure != 0;
}

/* Tells all who may be waiting for this channel. A rail hears of one failure only: that is enough to end it.
 */
PORTABLE void messages_give_up(const struct task_view *view, struct notice *notice)
{
    const struct task *task = view->task;
    const struct port *port = view->port;
    struct channel_mailbox *mailbox = channel_mailbox(view);

    notice->operation = task->counters.operations - (task->counters.owed || task->counters.backlog);
    for (uint32_t member = 0; member < task->size; member++) {
        uint64_t *word = mailbox_to(view, member) + WORD_FAILURE;
        if (member == task->me || word_load(word))
            continue;
        notice_copy(local_notice(view, task->me, member), notice);
        system_fence();
        word_store(word, notice->failure);
    }
    if (word_load(&mailbox->outgoing.failure))
        return;

    notice_copy(&mailbox->outgoing, notice);
    for (uint32_t partner = 0; partner < port->topology.partner_count; partner++) {
        uint32_t place = port->topology.places[partner];
        struct put put = {port->topology.partners[partner],
                          KEY_ARENA,
                          KEY_ARENA,
                          port_offset(port, &mailbox->outgoing),
                          port_offset(port, &mailbox->notices[place]),
                          sizeof(struct notice),
                          port_offset(port, &mailbox->noticed[place]),
                          1};
        if (put.peer != NO_PARTNER && port_can_tell(port, put.peer))
            port_put(port, &put);
    }
}
