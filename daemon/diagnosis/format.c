/* Formats a diagnosis as one sentence, whose length does not grow with the job. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "daemon/diagnosis/diagnosis.h"
#include "ipc/names.h"

enum { MAX_RUNS = 4, MAX_CYCLE_RANKS = 5, MAX_DEADLOCK_RANKS = 3, SIMILAR_MS = 2000 };

const char *verdict_name(enum verdict verdict)
{
    static const char *const names[] = {
        [VERDICT_HEALTHY] = "healthy",       [VERDICT_STRAGGLER] = "straggler",
        [VERDICT_STOPPED] = "stopped",       [VERDICT_SEND_CYCLE] = "send_cycle",
        [VERDICT_RECV_CYCLE] = "recv_cycle", [VERDICT_DEADLOCK] = "deadlock",
        [VERDICT_NETWORK] = "network",       [VERDICT_FORMING] = "forming",
        [VERDICT_FAILED] = "failed",         [VERDICT_SILENT] = "silent",
        [VERDICT_UNKNOWN] = "unknown",       [VERDICT_SLOW] = "slow",
        [VERDICT_SLOW_LINK] = "slow_link",
    };
    return names[verdict];
}

const char *wait_name(const struct rank_wait *wait)
{
    switch (wait->type) {
    case WAIT_TYPE_NONE:
        return NULL;
    case WAIT_TYPE_SIGNAL:
        return "ncclWaitSignal";
    case WAIT_TYPE_JOIN:
        return "init";
    case WAIT_TYPE_SETUP:
        if (wait->kind == SETUP_WINDOW)
            return "ncclCommWindowRegister";
        return wait->kind == SETUP_DEVICE_COMM ? "ncclDevCommCreate" : "set-up";
    default:
        return operation_name(wait->kind);
    }
}

/* Phrases. */

__attribute__((format(printf, 2, 3))) static void append(struct diagnosis_text *out, const char *format, ...)
{
    size_t room = sizeof out->text - out->length;
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(out->text + out->length, room, format, arguments);
    va_end(arguments);
    out->length += length < room ? length : room - 1;
}

static const char *plural(uint64_t count, const char *one, const char *many)
{
    return count == 1 ? one : many;
}

/* Ends with a comma if the host is known. */
static void append_rank(struct diagnosis_text *out, const struct comm_snapshot *snapshot, uint32_t rank)
{
    append(out, "rank %u", rank);
    if (rank < snapshot->size && snapshot->ranks[rank].host)
        append(out, " on node %.*s, pid %d,", LIMIT_NAME_BYTES, snapshot->ranks[rank].host,
               snapshot->ranks[rank].pid);
}

static void append_location(struct diagnosis_text *out, const struct comm_snapshot *snapshot, uint32_t rank)
{
    if (snapshot->ranks[rank].host)
        append(out, " (rank %u is on node %.*s, pid %d)", rank, LIMIT_NAME_BYTES, snapshot->ranks[rank].host,
               snapshot->ranks[rank].pid);
}

/* Such as "ranks 2, 5-7 and 40 more". */
static void append_ranks(struct diagnosis_text *out, const uint32_t *ranks, uint32_t count)
{
    uint32_t at = 0;
    append(out, "%s ", plural(count, "rank", "ranks"));
    for (uint32_t runs = 0; at < count && runs < MAX_RUNS; runs++, at++) {
        uint32_t first = at;
        while (at + 1 < count && ranks[at + 1] == ranks[at] + 1)
            at++;
        append(out, "%s%u", runs ? ", " : "", ranks[first]);
        if (at > first)
            append(out, "-%u", ranks[at]);
    }
    if (at < count)
        append(out, " and %u more", count - at);
}

/* Such as "AllReduce #5" or "a Send to rank 1". */
static void append_wait(struct diagnosis_text *out, const struct rank_wait *wait)
{
    if (wait->type == WAIT_TYPE_SEND || wait->type == WAIT_TYPE_RECV)
        append(out, "a %s rank %u", wait->type == WAIT_TYPE_SEND ? "Send to" : "Recv from", wait->peer);
    else if (wait->number)
        append(out, "%s #%" PRIu64, wait_name(wait), wait->number);
    else if (wait->type == WAIT_TYPE_SETUP && wait->kind != SETUP_WINDOW && wait->kind != SETUP_DEVICE_COMM)
        append(out, "a set-up call (such as init or a split)");
    else
        append(out, "%s", wait_name(wait));
}

static void append_waited(struct diagnosis_text *out, const struct diagnosis *diagnosis)
{
    int64_t ms = diagnosis->longest_ms;
    if (!diagnosis->waiters)
        return;
    append(out, "; %u %s waited %s", diagnosis->waiters, plural(diagnosis->waiters, "rank has", "ranks have"),
           ms - diagnosis->shortest_ms > SIMILAR_MS ? "up to " : "");
    if (ms < 1000)
        append(out, "%" PRId64 " ms", ms);
    else
        append(out, "%" PRId64 " s", ms / 1000);
    if (diagnosis->others)
        append(out, ", and %u more %s for others", diagnosis->others,
               plural(diagnosis->others, "waits", "wait"));
}

/* Stragglers. */

/* What the waiter needs of the rank that it waits for. */
static void append_part(struct diagnosis_text *out, const struct diagnosis *diagnosis)
{
    struct rank_wait part = diagnosis->wait;
    if (part.type == WAIT_TYPE_SEND || part.type == WAIT_TYPE_RECV) {
        part.type = part.type == WAIT_TYPE_SEND ? WAIT_TYPE_RECV : WAIT_TYPE_SEND;
        part.peer = diagnosis->waiter;
    }
    if (part.type == WAIT_TYPE_SIGNAL)
        append(out, "the signal that rank %u awaits in ncclWaitSignal", diagnosis->waiter);
    else
        append_wait(out, &part);
}

static void append_straggler(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                             const struct diagnosis *diagnosis)
{
    const struct rank_snapshot *culprit = &snapshot->ranks[diagnosis->culprits[0]];
    bool outside = rank_is_outside(culprit, &diagnosis->wait);

    append_rank(out, snapshot, diagnosis->culprits[0]);
    if (culprit->presence != PRESENCE_HERE) {
        if (culprit->presence == PRESENCE_SILENT)
            append(out, " is needed for ");
        else if (culprit->presence == PRESENCE_GONE)
            append(out, " has destroyed the communicator, and is needed for ");
        else
            append(out, " %shas not come back since its daemon restarted, and is needed for ",
                   culprit->stopped ? "is stopped and " : "");
        append_part(out, diagnosis);
    } else if (culprit->stopped && !outside && culprit->wait.type != WAIT_TYPE_NONE) {
        append(out, " is stopped inside ");
        append_wait(out, &culprit->wait);
    } else {
        append(out, culprit->stopped ? " is stopped and " : " ");
        append(out, "has not %s ",
               diagnosis->wait.type == WAIT_TYPE_SIGNAL ? "sent"
               : outside                                ? "entered"
                                                        : "finished its part of");
        append_part(out, diagnosis);
        if (culprit->on_gpu && culprit->backlog && diagnosis->wait.type != WAIT_TYPE_SETUP) {
            append(out, ": its GPU is behind, with %" PRIu64 " %s enqueued and not completed",
                   culprit->backlog, plural(culprit->backlog, "operation", "operations"));
        }
    }
}

/* Cycles. */

/* Grouped calls progress independently, so only a cycle of ungrouped calls can be fixed by grouping them. */
static void append_transfer_cycle(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                                  const struct diagnosis *diagnosis)
{
    const uint32_t *ranks = diagnosis->culprits, count = diagnosis->culprit_count;
    bool sends = diagnosis->verdict == VERDICT_SEND_CYCLE, grouped = false;

    for (uint32_t at = 0; at < count; at++)
        grouped |= snapshot->ranks[ranks[at]].wait.grouped;
    append(out, "%u ranks are deadlocked in a cycle of %s%s, each %s the next: ", count,
           grouped ? "" : "ungrouped ", sends ? "sends" : "receives", sends ? "to" : "from");
    for (uint32_t at = 0; at < count; at++)
        if (at < MAX_CYCLE_RANKS - 1 || at == count - 1)
            append(out, "%s%u -> ", at >= MAX_CYCLE_RANKS ? "... -> " : "", ranks[at]);
    append(out, "%u", ranks[0]);
    append_location(out, snapshot, ranks[0]);
}

static void append_deadlock(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                            const struct diagnosis *diagnosis)
{
    const uint32_t *ranks = diagnosis->culprits, count = diagnosis->culprit_count;

    append(out, "%u %s deadlocked: ", count, plural(count, "rank is", "ranks are"));
    for (uint32_t at = 0; at < count && at < MAX_DEADLOCK_RANKS; at++) {
        const struct rank_wait *wait = &snapshot->ranks[ranks[at]].wait;
        append(out, "%srank %u waits ", at ? ", " : "", ranks[at]);
        if (wait->type != WAIT_TYPE_SEND && wait->type != WAIT_TYPE_RECV)
            append(out, "for rank %u ", ranks[(at + 1) % count]);
        append(out, "in ");
        append_wait(out, wait);
    }
    if (count > MAX_DEADLOCK_RANKS)
        append(out, ", and so on round a cycle");
    append_location(out, snapshot, ranks[0]);
}

/* Other verdicts. */

static void append_call(struct diagnosis_text *out, const struct signature *call,
                        const struct signature *other)
{
    append(out, "%s of ", operation_name(call->kind));
    if (call->kind != OPERATION_ALL_TO_ALL_V) /* whose counts differ by peer */
        append(out, "%" PRIu64 " ", call->count);
    append(out, "%s", type_name(call->type));
    if (call->op != other->op)
        append(out, " with %s", operator_name(call->op));
    if (call->root != other->root && call->kind == other->kind)
        append(out, " with %s %u", call->kind == OPERATION_ALL_REDUCE_NORM ? "hidden size" : "root",
               call->root);
}

static void append_failure(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                           const struct rank_failure *failure)
{
    append(out, "the communicator has failed: ");
    append_rank(out, snapshot, failure->rank);
    if (failure->cause != FAILURE_MISMATCH || failure->peer == NO_RANK) {
        append(out, " %s", failure_cause_text(failure->cause));
    } else if (failure->own.kind == OPERATION_SEND || failure->own.kind == OPERATION_RECV) {
        bool sends = failure->own.kind == OPERATION_SEND;
        append(out, " %s %" PRIu64 " bytes, but rank %u %s %" PRIu64, sends ? "sends" : "receives",
               failure->own.count, failure->peer, sends ? "receives" : "sends", failure->theirs.count);
    } else {
        append(out, " called ");
        append_call(out, &failure->own, &failure->theirs);
        append(out, ", but rank %u called ", failure->peer);
        append_call(out, &failure->theirs, &failure->own);
    }
}

static void append_forming(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                           const struct diagnosis *diagnosis)
{
    append(out, "the communicator is forming");
    if (diagnosis->culprit_count) {
        append(out, ": ");
        append_ranks(out, diagnosis->culprits, diagnosis->culprit_count);
        append(out, " %s not joined", plural(diagnosis->culprit_count, "has", "have"));
    } else if (diagnosis->waiters < snapshot->size) {
        append(out, ", and the node that made its id has not said who has yet to join");
    }
}

static void append_no_stall(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                            enum verdict verdict)
{
    bool busy = false;
    for (const struct rank_snapshot *state = snapshot->ranks; state < snapshot->ranks + snapshot->size;
         state++)
        busy |= state->backlog || state->wait.type != WAIT_TYPE_NONE;
    if (verdict == VERDICT_UNKNOWN)
        append(out, "ranks are waiting, but their status pages do not say for how long");
    else if (verdict == VERDICT_SILENT)
        append(out, "no rank that can be seen is being held up");
    else
        append(out, "no rank is being held up%s", busy ? ", and operations are under way" : "");
}

/* Lists the stopped ranks other than `named`, which has been described already. */
static void append_stopped(struct diagnosis_text *out, const struct comm_snapshot *snapshot, uint32_t named)
{
    uint32_t ranks[LIMIT_RANKS], count = 0;
    for (uint32_t rank = 0; rank < snapshot->size; rank++)
        if (snapshot->ranks[rank].stopped && rank != named)
            ranks[count++] = rank;
    if (!count)
        return;
    append(out, "; ");
    if (count == 1)
        append_rank(out, snapshot, ranks[0]);
    else
        append_ranks(out, ranks, count);
    append(out, " %s stopped", plural(count, "is", "are"));
}

/* Names the node of `named` if that is silent, and else the first. */
static void append_silent(struct diagnosis_text *out, const struct comm_snapshot *snapshot, uint32_t named)
{
    const struct rank_snapshot *first = NULL;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < snapshot->size; rank++)
        if (snapshot->ranks[rank].presence == PRESENCE_SILENT && (count++ == 0 || rank == named))
            first = &snapshot->ranks[rank];
    if (first)
        append(out, "; the daemon of node %.*s does not answer, and %u %s cannot be seen", LIMIT_NAME_BYTES,
               first->host ? first->host : "?", count, plural(count, "rank", "ranks"));
}

/* Returns the rank that it has described in full, or NO_RANK. */
static uint32_t append_verdict(struct diagnosis_text *out, const struct comm_snapshot *snapshot,
                               const struct diagnosis *diagnosis)
{
    enum verdict verdict = diagnosis->verdict;

    if (verdict == VERDICT_FAILED) {
        append_failure(out, snapshot, &diagnosis->failure);
    } else if (verdict == VERDICT_FORMING) {
        append_forming(out, snapshot, diagnosis);
    } else if (verdict == VERDICT_SEND_CYCLE || verdict == VERDICT_RECV_CYCLE) {
        append_transfer_cycle(out, snapshot, diagnosis);
    } else if (verdict == VERDICT_DEADLOCK) {
        append_deadlock(out, snapshot, diagnosis);
    } else if (verdict == VERDICT_NETWORK) {
        append(out, "no rank is late, but messages have yet to arrive: ");
        append_rank(out, snapshot, diagnosis->waiter);
        append(out, " waits in ");
        append_wait(out, &diagnosis->wait);
    } else if (diagnosis->culprit_count > 1) {
        append_ranks(out, diagnosis->culprits, diagnosis->culprit_count);
        append(out, " have not entered ");
        append_wait(out, &diagnosis->wait);
        append_location(out, snapshot, diagnosis->culprits[0]);
    } else if (diagnosis->culprit_count == 0) {
        append_no_stall(out, snapshot, verdict);
    } else {
        append_straggler(out, snapshot, diagnosis);
        return diagnosis->culprits[0];
    }
    return NO_RANK;
}

struct diagnosis_text diagnosis_format(const struct comm_snapshot *snapshot,
                                       const struct diagnosis *diagnosis)
{
    struct diagnosis_text out = {.length = 0};
    uint32_t named = append_verdict(&out, snapshot, diagnosis);

    append_stopped(&out, snapshot, named);
    append_silent(&out, snapshot, named);
    append_waited(&out, diagnosis);
    return out;
}

void diagnosis_append_chain(struct diagnosis_text *out, const struct diagnosis *diagnosis)
{
    if (diagnosis->chain_length < 2)
        return;
    append(out, "; %sthe straggler is itself waiting in communicator %016" PRIx64,
           diagnosis->closes_cycle ? "possible deadlock: " : "", diagnosis->chain[1]);
    for (uint32_t at = 2; at < diagnosis->chain_length; at++)
        append(out, ", whose straggler waits in %016" PRIx64, diagnosis->chain[at]);
    if (diagnosis->closes_cycle)
        append(out, ", whose straggler waits in this one");
}

void diagnosis_append_other_comm(struct diagnosis_text *out, uint32_t rank, const struct rank_wait *wait,
                                 uint64_t comm)
{
    append(out, "; the process of rank %u is itself waiting, in ", rank);
    append_wait(out, wait);
    append(out, " of communicator %016" PRIx64, comm);
}
