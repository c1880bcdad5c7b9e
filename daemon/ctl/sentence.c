/* Puts a diagnosis into one sentence, whose length does not grow with the job. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "daemon/ctl/diagnosis.h"
#include "ipc/names.h"

enum { MOST_RUNS = 4, MOST_OF_CYCLE = 5, MOST_OF_DEADLOCK = 3, EVEN_MS = 2000 };

const char *verdict_name(enum verdict verdict)
{
    static const char *const names[] = {
        [VERDICT_HEALTHY] = "healthy",       [VERDICT_STRAGGLER] = "straggler",
        [VERDICT_STOPPED] = "stopped",       [VERDICT_SEND_CYCLE] = "send_cycle",
        [VERDICT_RECV_CYCLE] = "recv_cycle", [VERDICT_DEADLOCK] = "deadlock",
        [VERDICT_NETWORK] = "network",       [VERDICT_FORMING] = "forming",
        [VERDICT_FAILED] = "failed",         [VERDICT_SILENT] = "silent",
        [VERDICT_UNKNOWN] = "unknown",
    };
    return names[verdict];
}

const char *wait_name(const struct wait *wait)
{
    switch (wait->sort) {
    case SORT_NONE:
        return NULL;
    case SORT_SIGNAL:
        return "ncclWaitSignal";
    case SORT_JOIN:
        return "init";
    case SORT_SETUP:
        if (wait->kind == SETUP_WINDOW)
            return "ncclCommWindowRegister";
        return wait->kind == SETUP_DEVICE_COMM ? "ncclDevCommCreate" : "set-up";
    default:
        return operation_name(wait->kind);
    }
}

/* Phrases. */

__attribute__((format(printf, 2, 3))) static void say(struct sentence *sentence, const char *format, ...)
{
    size_t room = sizeof sentence->text - sentence->length;
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(sentence->text + sentence->length, room, format, arguments);
    va_end(arguments);
    sentence->length += length < room ? length : room - 1;
}

static const char *plural(uint64_t count, const char *one, const char *many)
{
    return count == 1 ? one : many;
}

/* Ends with a comma, if it can say more than the rank. */
static void say_who(struct sentence *sentence, const struct scene *scene, uint32_t rank)
{
    say(sentence, "rank %u", rank);
    if (rank < scene->size && scene->ranks[rank].host)
        say(sentence, " on node %.*s, pid %d,", LIMIT_NAME_BYTES, scene->ranks[rank].host,
            scene->ranks[rank].pid);
}

static void say_where(struct sentence *sentence, const struct scene *scene, uint32_t rank)
{
    if (scene->ranks[rank].host)
        say(sentence, " (rank %u is on node %.*s, pid %d)", rank, LIMIT_NAME_BYTES, scene->ranks[rank].host,
            scene->ranks[rank].pid);
}

/* Such as "ranks 2, 5-7 and 40 more". */
static void say_ranks(struct sentence *sentence, const uint32_t *ranks, uint32_t count)
{
    uint32_t at = 0;
    say(sentence, "%s ", plural(count, "rank", "ranks"));
    for (uint32_t runs = 0; at < count && runs < MOST_RUNS; runs++, at++) {
        uint32_t first = at;
        while (at + 1 < count && ranks[at + 1] == ranks[at] + 1)
            at++;
        say(sentence, "%s%u", runs ? ", " : "", ranks[first]);
        if (at > first)
            say(sentence, "-%u", ranks[at]);
    }
    if (at < count)
        say(sentence, " and %u more", count - at);
}

/* Such as "AllReduce #5" or "a Send to rank 1". */
static void say_wait(struct sentence *sentence, const struct wait *wait)
{
    if (wait->sort == SORT_SEND || wait->sort == SORT_RECV)
        say(sentence, "a %s rank %u", wait->sort == SORT_SEND ? "Send to" : "Recv from", wait->peer);
    else if (wait->number)
        say(sentence, "%s #%" PRIu64, wait_name(wait), wait->number);
    else if (wait->sort == SORT_SETUP && wait->kind != SETUP_WINDOW && wait->kind != SETUP_DEVICE_COMM)
        say(sentence, "a set-up call (such as init or a split)");
    else
        say(sentence, "%s", wait_name(wait));
}

static void say_waited(struct sentence *sentence, const struct diagnosis *diagnosis)
{
    int64_t ms = diagnosis->longest_ms;
    if (!diagnosis->waiters)
        return;
    say(sentence, "; %u %s waited %s", diagnosis->waiters,
        plural(diagnosis->waiters, "rank has", "ranks have"),
        ms - diagnosis->shortest_ms > EVEN_MS ? "up to " : "");
    if (ms < 1000)
        say(sentence, "%" PRId64 " ms", ms);
    else
        say(sentence, "%" PRId64 " s", ms / 1000);
    if (diagnosis->others)
        say(sentence, ", and %u more %s for others", diagnosis->others,
            plural(diagnosis->others, "waits", "wait"));
}

/* Stragglers. */

/* What the waiter needs of the rank that it waits for. */
static void say_part(struct sentence *sentence, const struct diagnosis *diagnosis)
{
    struct wait part = diagnosis->wait;
    if (part.sort == SORT_SEND || part.sort == SORT_RECV) {
        part.sort = part.sort == SORT_SEND ? SORT_RECV : SORT_SEND;
        part.peer = diagnosis->waiter;
    }
    if (part.sort == SORT_SIGNAL)
        say(sentence, "the signal that rank %u awaits in ncclWaitSignal", diagnosis->waiter);
    else
        say_wait(sentence, &part);
}

static void say_backlog(struct sentence *sentence, uint64_t backlog)
{
    say(sentence, "with %" PRIu64 " %s enqueued and not completed", backlog,
        plural(backlog, "operation", "operations"));
}

static void say_lapse(struct sentence *sentence, const struct sighting *culprit,
                      const struct diagnosis *diagnosis)
{
    if (diagnosis->wait.sort == SORT_SIGNAL)
        say(sentence, "has not sent ");
    else if (sighting_is_outside(culprit, &diagnosis->wait))
        say(sentence, "has not entered ");
    else
        say(sentence, "has not finished its part of ");
    say_part(sentence, diagnosis);
}

static void say_straggler(struct sentence *sentence, const struct scene *scene,
                          const struct diagnosis *diagnosis)
{
    const struct sighting *culprit = &scene->ranks[diagnosis->culprits[0]];
    bool outside = sighting_is_outside(culprit, &diagnosis->wait);

    say_who(sentence, scene, diagnosis->culprits[0]);
    if (culprit->presence != PRESENCE_HERE) {
        if (culprit->presence == PRESENCE_SILENT)
            say(sentence, " is needed for ");
        else if (culprit->presence == PRESENCE_GONE)
            say(sentence, " has destroyed the communicator, and is needed for ");
        else
            say(sentence, " %shas not come back since its daemon restarted, and is needed for ",
                culprit->stopped ? "is stopped and " : "");
        say_part(sentence, diagnosis);
    } else if (culprit->stopped && !outside && culprit->wait.sort != SORT_NONE) {
        say(sentence, " is stopped inside ");
        say_wait(sentence, &culprit->wait);
    } else {
        say(sentence, culprit->stopped ? " is stopped and " : " ");
        say_lapse(sentence, culprit, diagnosis);
        if (culprit->on_gpu && culprit->backlog && diagnosis->wait.sort != SORT_SETUP) {
            say(sentence, ": its GPU is behind, ");
            say_backlog(sentence, culprit->backlog);
        }
    }
}

static void say_stragglers(struct sentence *sentence, const struct scene *scene,
                           const struct diagnosis *diagnosis)
{
    say_ranks(sentence, diagnosis->culprits, diagnosis->culprit_count);
    say(sentence, " have not entered ");
    say_wait(sentence, &diagnosis->wait);
    say_where(sentence, scene, diagnosis->culprits[0]);
}

/* Cycles. */

/* A call in a group waits alongside the others, so only lone calls make the cycle that a group would mend. */
static void say_transfer_cycle(struct sentence *sentence, const struct scene *scene,
                               const struct diagnosis *diagnosis)
{
    const uint32_t *ranks = diagnosis->culprits, count = diagnosis->culprit_count;
    bool sends = diagnosis->verdict == VERDICT_SEND_CYCLE, grouped = false;

    for (uint32_t at = 0; at < count; at++)
        grouped |= scene->ranks[ranks[at]].wait.grouped;
    say(sentence, "%u ranks are deadlocked in a cycle of %s%s, each %s the next: ", count,
        grouped ? "" : "ungrouped ", sends ? "sends" : "receives", sends ? "to" : "from");
    for (uint32_t at = 0; at < count; at++)
        if (at < MOST_OF_CYCLE - 1 || at == count - 1)
            say(sentence, "%s%u -> ", at >= MOST_OF_CYCLE ? "... -> " : "", ranks[at]);
    say(sentence, "%u", ranks[0]);
    say_where(sentence, scene, ranks[0]);
}

static void say_deadlock(struct sentence *sentence, const struct scene *scene,
                         const struct diagnosis *diagnosis)
{
    const uint32_t *ranks = diagnosis->culprits, count = diagnosis->culprit_count;

    say(sentence, "%u %s deadlocked: ", count, plural(count, "rank is", "ranks are"));
    for (uint32_t at = 0; at < count && at < MOST_OF_DEADLOCK; at++) {
        const struct wait *wait = &scene->ranks[ranks[at]].wait;
        say(sentence, "%srank %u waits ", at ? ", " : "", ranks[at]);
        if (wait->sort != SORT_SEND && wait->sort != SORT_RECV)
            say(sentence, "for rank %u ", ranks[(at + 1) % count]);
        say(sentence, "in ");
        say_wait(sentence, wait);
    }
    if (count > MOST_OF_DEADLOCK)
        say(sentence, ", and so on round a cycle");
    say_where(sentence, scene, ranks[0]);
}

static void say_network(struct sentence *sentence, const struct scene *scene,
                        const struct diagnosis *diagnosis)
{
    say(sentence, "no rank is late, but messages have yet to arrive: ");
    say_who(sentence, scene, diagnosis->waiter);
    say(sentence, " waits in ");
    say_wait(sentence, &diagnosis->wait);
}

/* The rest. */

static void say_call(struct sentence *sentence, const struct signature *call, const struct signature *other)
{
    say(sentence, "%s of ", operation_name(call->kind));
    if (call->kind != OPERATION_ALL_TO_ALL_V) /* whose counts differ by peer */
        say(sentence, "%" PRIu64 " ", call->count);
    say(sentence, "%s", type_name(call->type));
    if (call->op != other->op)
        say(sentence, " with %s", operator_name(call->op));
    if (call->root != other->root)
        say(sentence, " with root %u", call->root);
}

static void say_failure(struct sentence *sentence, const struct scene *scene, const struct failure *failure)
{
    say(sentence, "the communicator has failed: ");
    say_who(sentence, scene, failure->rank);
    if (failure->cause != FAILURE_MISMATCH || failure->peer == NO_RANK) {
        say(sentence, " %s", failure_deed(failure->cause));
    } else if (failure->own.kind == OPERATION_SEND || failure->own.kind == OPERATION_RECV) {
        bool sends = failure->own.kind == OPERATION_SEND;
        say(sentence, " %s %" PRIu64 " bytes, but rank %u %s %" PRIu64, sends ? "sends" : "receives",
            failure->own.count, failure->peer, sends ? "receives" : "sends", failure->theirs.count);
    } else {
        say(sentence, " called ");
        say_call(sentence, &failure->own, &failure->theirs);
        say(sentence, ", but rank %u called ", failure->peer);
        say_call(sentence, &failure->theirs, &failure->own);
    }
}

static void say_forming(struct sentence *sentence, const struct scene *scene,
                        const struct diagnosis *diagnosis)
{
    say(sentence, "the communicator is forming");
    if (diagnosis->culprit_count) {
        say(sentence, ": ");
        say_ranks(sentence, diagnosis->culprits, diagnosis->culprit_count);
        say(sentence, " %s not joined", plural(diagnosis->culprit_count, "has", "have"));
    } else if (diagnosis->waiters < scene->size) {
        say(sentence, ", and the node that made its id has not said who has yet to join");
    }
}

static void say_calm(struct sentence *sentence, const struct scene *scene, enum verdict verdict)
{
    bool busy = false;
    for (const struct sighting *sighting = scene->ranks; sighting < scene->ranks + scene->size; sighting++)
        busy |= sighting->backlog || sighting->wait.sort != SORT_NONE;
    if (verdict == VERDICT_UNKNOWN)
        say(sentence, "ranks are waiting, but their library is too old to say for how long");
    else if (verdict == VERDICT_SILENT)
        say(sentence, "no rank that can be seen is being held up");
    else
        say(sentence, "no rank is being held up%s", busy ? ", and operations are under way" : "");
}

/* `named` has been said to be stopped, if it is. */
static void say_stopped(struct sentence *sentence, const struct scene *scene, uint32_t named)
{
    uint32_t ranks[LIMIT_RANKS], count = 0;
    for (uint32_t rank = 0; rank < scene->size; rank++)
        if (scene->ranks[rank].stopped && rank != named)
            ranks[count++] = rank;
    if (!count)
        return;
    say(sentence, "; ");
    if (count == 1)
        say_who(sentence, scene, ranks[0]);
    else
        say_ranks(sentence, ranks, count);
    say(sentence, " %s stopped", plural(count, "is", "are"));
}

/* Names the node of `named` if that is silent, and else the first. */
static void say_silent(struct sentence *sentence, const struct scene *scene, uint32_t named)
{
    const struct sighting *first = NULL;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < scene->size; rank++)
        if (scene->ranks[rank].presence == PRESENCE_SILENT && (count++ == 0 || rank == named))
            first = &scene->ranks[rank];
    if (first)
        say(sentence, "; the daemon of node %.*s does not answer, and %u %s cannot be seen", LIMIT_NAME_BYTES,
            first->host ? first->host : "?", count, plural(count, "rank", "ranks"));
}

/* Returns the rank that it has described in full, or NO_RANK. */
static uint32_t say_verdict(struct sentence *sentence, const struct scene *scene,
                            const struct diagnosis *diagnosis)
{
    enum verdict verdict = diagnosis->verdict;

    if (verdict == VERDICT_FAILED) {
        say_failure(sentence, scene, &diagnosis->failure);
    } else if (verdict == VERDICT_FORMING) {
        say_forming(sentence, scene, diagnosis);
    } else if (verdict == VERDICT_SEND_CYCLE || verdict == VERDICT_RECV_CYCLE) {
        say_transfer_cycle(sentence, scene, diagnosis);
    } else if (verdict == VERDICT_DEADLOCK) {
        say_deadlock(sentence, scene, diagnosis);
    } else if (verdict == VERDICT_NETWORK) {
        say_network(sentence, scene, diagnosis);
    } else if (diagnosis->culprit_count > 1) {
        say_stragglers(sentence, scene, diagnosis);
    } else if (diagnosis->culprit_count == 0) {
        say_calm(sentence, scene, verdict);
    } else {
        say_straggler(sentence, scene, diagnosis);
        return diagnosis->culprits[0];
    }
    return NO_RANK;
}

struct sentence diagnosis_sentence(const struct scene *scene, const struct diagnosis *diagnosis)
{
    struct sentence sentence = {.length = 0};
    uint32_t named = say_verdict(&sentence, scene, diagnosis);

    say_stopped(&sentence, scene, named);
    say_silent(&sentence, scene, named);
    say_waited(&sentence, diagnosis);
    return sentence;
}

void sentence_add_elsewhere(struct sentence *sentence, uint32_t rank, const struct wait *wait, uint64_t comm)
{
    say(sentence, "; the process of rank %u is itself waiting, in ", rank);
    say_wait(sentence, wait);
    say(sentence, " of communicator %016" PRIx64, comm);
}
