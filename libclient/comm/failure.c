/* Turns the status page's error word into a result and a message, and acknowledges it to the kernels. */
#include "libclient/comm/failure.h"

#include <inttypes.h>
#include <stdio.h>

#include "ipc/status_departure.h"
#include "ipc/status_detail.h"
#include "kernels/task.h"
#include "libclient/reg/registry.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"

enum { NUMBER_BYTES = 32 };

static _Thread_local bool ack_deferred;

struct rank_label rank_label(const struct ncclComm *comm, int rank)
{
    const struct member_peer *peer = member_peer(comm->member, rank);
    struct rank_label label;
    snprintf(label.text, sizeof label.text, "rank %d (host %s, pid %d)", rank, peer->host, peer->pid);
    return label;
}

/* Converts a rank in the status page's encoding (see RANK_OF_JOB) to a communicator rank. */
static int status_rank(const struct ncclComm *comm, uint32_t rank)
{
    return rank & RANK_OF_JOB ? (int)(rank & ~RANK_OF_JOB) % comm->ranks
                              : comm->local_to_rank[rank % comm->local_ranks];
}

static struct rank_label status_label(const struct ncclComm *comm, uint32_t rank)
{
    return rank_label(comm, status_rank(comm, rank));
}

enum field { FIELD_COLLECTIVE, FIELD_COUNT, FIELD_TYPE, FIELD_OPERATOR, FIELD_ROOT };

static enum field field_that_differs(const struct signature *a, const struct signature *b)
{
    if (a->kind != b->kind)
        return FIELD_COLLECTIVE;
    if (signature_compared_count(a) != signature_compared_count(b))
        return FIELD_COUNT;
    if (signature_compared_type(a) != signature_compared_type(b))
        return FIELD_TYPE;
    return a->op != b->op ? FIELD_OPERATOR : FIELD_ROOT;
}

static const char *field_value(enum field field, const struct signature *signature,
                               char number[static NUMBER_BYTES])
{
    if (field == FIELD_COLLECTIVE)
        return operation_name(signature->kind);
    if (field == FIELD_TYPE)
        return type_name(signature->type);
    if (field == FIELD_OPERATOR)
        return operator_name(signature->op);
    if (field == FIELD_ROOT)
        snprintf(number, NUMBER_BYTES, "%u", signature->root);
    else
        snprintf(number, NUMBER_BYTES, "%" PRIu64 "%s", signature_compared_count(signature),
                 signature_reduces(signature) ? "" : " bytes");
    return number;
}

static void mismatch_describe(const struct ncclComm *comm, uint32_t finder, char text[static ERROR_BYTES])
{
    static const char *const fields[] = {"collective", "count", "datatype", "operator", "root"};
    const struct signature *own = &comm->status->mismatch_own, *theirs = &comm->status->mismatch_peer;
    struct rank_label me = status_label(comm, finder);
    struct rank_label peer = status_label(comm, comm->status->mismatch_peer_rank);

    if (own->kind == OPERATION_SEND || own->kind == OPERATION_RECV) {
        bool sends = own->kind == OPERATION_SEND;
        snprintf(text, ERROR_BYTES,
                 "a send and its receive differ in size (count times datatype): %s sends %" PRIu64
                 " bytes, and %s receives %" PRIu64 "%s",
                 sends ? me.text : peer.text, sends ? own->count : theirs->count, sends ? peer.text : me.text,
                 sends ? theirs->count : own->count, SIZE_MISMATCH_ADVICE);
        return;
    }
    enum field field = field_that_differs(own, theirs);
    char numbers[2][NUMBER_BYTES];
    if (field == FIELD_ROOT && own->root == theirs->root) {
        snprintf(
            text, ERROR_BYTES,
            "%s: ranks disagree on the call's config.maxCTAs or config.algSelection, on its CTAPolicy, or on "
            "whether it is captured: %s and %s",
            operation_name(own->kind), me.text, peer.text);
        return;
    }
    bool is_hidden = field == FIELD_ROOT && own->kind == OPERATION_ALL_REDUCE_NORM;
    snprintf(text, ERROR_BYTES, "%s: ranks disagree on the %s: %s has %s, and %s has %s",
             operation_name(own->kind), is_hidden ? "hidden size" : fields[field], me.text,
             field_value(field, own, numbers[0]), peer.text, field_value(field, theirs, numbers[1]));
}

/* Whether this rank has the details: it found the mismatch itself, or they came with a remote failure. */
static bool mismatch_is_known(const struct ncclComm *comm, uint64_t word)
{
    return FAILURE_CAUSE(word) == FAILURE_MISMATCH &&
           (FAILURE_RANK(word) == comm->local_rank || (comm->status->mismatch_peer_rank & RANK_OF_JOB));
}

void failure_describe(const struct ncclComm *comm, uint64_t word, char text[static ERROR_BYTES])
{
    uint32_t cause = FAILURE_CAUSE(word),
             rank = FAILURE_RANK(word) | (cause >= FAILURE_PEER_ABORTED ? RANK_OF_JOB : 0);

    if (mismatch_is_known(comm, word))
        mismatch_describe(comm, rank, text);
    else if ((cause == FAILURE_UNREACHABLE || cause == FAILURE_MISMATCH || cause == FAILURE_DEADLOCK) &&
             *status_detail(comm->status))
        snprintf(text, ERROR_BYTES, "%s %s: %.255s", status_label(comm, rank).text, failure_cause_text(cause),
                 status_detail(comm->status));
    else
        snprintf(text, ERROR_BYTES, "%s %s", status_label(comm, rank).text, failure_cause_text(cause));
}

/* Converts an error word to the form that is valid on other nodes, with a communicator rank. */
static uint64_t error_word_remote(const struct ncclComm *comm, uint64_t word)
{
    enum failure_cause cause = FAILURE_CAUSE(word);
    if (cause >= FAILURE_PEER_ABORTED)
        return word;

    uint32_t rank = (uint32_t)status_rank(comm, FAILURE_RANK(word));
    return cause == FAILURE_MISMATCH ? FAILURE_WORD(cause, RANK_OF_JOB | rank)
                                     : FAILURE_WORD(failure_cause_remote(cause), rank);
}

void failure_revoke_access(struct ncclComm *comm, bool waits)
{
    uint64_t word = __atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE);
    if (!word || comm->aborted_idle || !registry_net_is_using_buffers(comm->registry))
        return;

    char text[ERROR_BYTES];
    const char *details = FAILURE_CAUSE(word) == FAILURE_MISMATCH ? status_detail(comm->status) : "";
    if (mismatch_is_known(comm, word)) {
        mismatch_describe(comm, FAILURE_RANK(word), text);
        details = text;
    }
    network_revoke_access(comm->member, error_word_remote(comm, word), *details ? details : NULL, waits);
}

/* Revoke every time, since an operation may have started just as another thread aborted. */
void failure_acknowledge(struct ncclComm *comm)
{
    if (!__atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE))
        return;
    failure_revoke_access(comm, true);
    __atomic_store_n(&comm->status->error_seen, 1, __ATOMIC_RELEASE);
}

void failure_defer_ack(bool defer)
{
    ack_deferred = defer;
}

void failure_ack_unless_deferred(struct ncclComm *comm)
{
    if (!ack_deferred)
        failure_acknowledge(comm);
}

ncclResult_t failure_report(struct ncclComm *comm)
{
    uint64_t word = __atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE);
    if (!word)
        return ncclSuccess;

    char text[ERROR_BYTES];
    failure_describe(comm, word, text);
    failure_ack_unless_deferred(comm);

    bool is_misuse = FAILURE_CAUSE(word) == FAILURE_MISMATCH || FAILURE_CAUSE(word) == FAILURE_DEADLOCK;
    ncclResult_t code = is_misuse ? ncclInvalidUsage : ncclRemoteError;
    return atomic_exchange(&comm->failure_logged, true) ? error_repeat(code, text)
                                                        : error_set(code, "%s", text);
}
