/* Converts a communicator's ranks, records and diagnoses to the form in which a history file holds them. */
#include "daemon/server/history.h"

#include <stdlib.h>
#include <sys/param.h>

#include "daemon/bootstrap/root.h"
#include "daemon/diagnosis/diagnosis.h"
#include "daemon/server/report.h"
#include "ipc/history_file.h"

/* Links that need more than this for each record that a rank may keep are left out. */
enum { LINK_BYTES_PER_RECORD = 256 };

enum { LONG_INIT_MS = 2000 };

static struct diagnosis scratch;

static void bytes_clear(ProtobufCBinaryData *bytes)
{
    free(bytes->data);
    *bytes = (ProtobufCBinaryData){0};
}

static Ferry__HistoryRank *rank_find(const struct kept_comm *kept, uint32_t rank)
{
    for (size_t at = 0; at < kept->stored.n_ranks; at++)
        if (kept->stored.ranks[at]->rank == rank &&
            kept->stored.ranks[at]->state == FERRY__HISTORY_RANK__STATE__ACTIVE)
            return kept->stored.ranks[at];
    return NULL;
}

static void rank_free(Ferry__HistoryRank *rank)
{
    free(rank->backend);
    free(rank->records.data);
    free(rank);
}

/* Records and links. */

static void on_records(void *bytes, Ferry__CommReport *piece)
{
    for (size_t at = 0; at < piece->n_records; at++)
        must(packed_append(bytes, &piece->records[at]->base));
}

static void rank_read(Ferry__HistoryRank *rank, struct local_rank *local_rank, uint32_t most_records)
{
    recorder_report_rank(local_rank, most_records, on_records, &rank->records);
    rank->seen = monotonic_ns();
}

static void on_links(void *bytes, Ferry__CommReport *piece)
{
    must(packed_append_links(bytes, piece));
}

static void links_read(struct kept_comm *kept, uint32_t most_records)
{
    if (kept->has_departure)
        return;
    recorder_report_links(kept->comm, on_links, &kept->stored.links);
    if (kept->stored.links.len > (size_t)most_records * LINK_BYTES_PER_RECORD)
        bytes_clear(&kept->stored.links);
}

/* A failure ends all waits, so those that it found are kept. */
static void on_waits(void *context, Ferry__CommReport *piece)
{
    struct kept_comm *kept = context;
    for (size_t at = 0; at < piece->n_ranks; at++) {
        Ferry__HistoryRank *rank = rank_find(kept, piece->ranks[at]->rank);
        struct rank_wait wait = rank_snapshot_read(piece, piece->ranks[at], node.host).wait;
        if (!rank || (kept->stored.failure && wait.type == WAIT_TYPE_NONE))
            continue;
        rank->waiting = (char *)wait_name(&wait);
        rank->has_waiting_for = rank->waiting && wait.peer != NO_RANK;
        rank->waiting_for = wait.peer;
    }
}

/* Diagnoses. */

static Ferry__HistoryDiagnosis *diagnosis_new(const char *verdict, const char *sentence, uint32_t culprit)
{
    Ferry__HistoryDiagnosis *diagnosis = must_alloc(sizeof *diagnosis);
    ferry__history_diagnosis__init(diagnosis);
    diagnosis->verdict = (char *)verdict;
    diagnosis->sentence = must_copy(sentence, DIAGNOSIS_TEXT_BYTES);
    diagnosis->has_culprit = culprit != NO_RANK;
    diagnosis->culprit = culprit;
    diagnosis->time = realtime_ns();
    return diagnosis;
}

static void diagnosis_free(Ferry__HistoryDiagnosis *diagnosis)
{
    if (diagnosis)
        free(diagnosis->sentence);
    free(diagnosis);
}

/* Ranks that left earlier did so in good order, or there would be a failure already. */
static void on_snapshot(void *context, Ferry__CommReport *piece)
{
    struct comm_snapshot *snapshot = context;
    for (size_t at = 0; at < piece->n_ranks; at++) {
        if (piece->ranks[at]->rank >= snapshot->size)
            continue;
        struct rank_snapshot *state = &snapshot->ranks[piece->ranks[at]->rank];
        *state = rank_snapshot_read(piece, piece->ranks[at], node.host);
        if (state->presence == PRESENCE_GONE)
            state->failure.cause = FAILURE_NONE;
    }
}

/* The ranks' error words give the cause, or else the departure of `leaving`, which may be NULL. */
static void failure_note(struct kept_comm *kept, const struct local_rank *leaving)
{
    const struct comm *comm = kept->comm;
    struct comm_snapshot snapshot = {.size = kept->stored.size,
                                     .formed = true,
                                     .ranks = must_alloc(kept->stored.size * sizeof *snapshot.ranks)};
    node_report_emit(comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, 0, on_waits, kept);
    node_report_emit(comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, 0, on_snapshot, &snapshot);
    struct rank_snapshot *state = leaving ? &snapshot.ranks[global_rank(leaving)] : NULL;
    if (state)
        state->failure = (struct rank_failure){
            .cause = comm->slots[leaving->slot].departure, .rank = global_rank(leaving), .peer = NO_RANK};
    diagnosis_make(&snapshot, &scratch);
    if (scratch.verdict == VERDICT_FAILED) {
        Ferry__HistoryDiagnosis *failure = kept->stored.failure =
            diagnosis_new(verdict_name(VERDICT_FAILED), diagnosis_format(&snapshot, &scratch).text,
                          scratch.culprit_count ? scratch.culprits[0] : NO_RANK);
        failure->has_aborted = failure->aborted =
            scratch.failure.cause == FAILURE_ABORTED || scratch.failure.cause == FAILURE_PEER_ABORTED;
    }
    free(snapshot.ranks);
}

static bool comm_has_error(const struct comm *comm)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (FAILURE_CAUSE(__atomic_load_n(&local_rank->status->error, __ATOMIC_RELAXED)))
            return true;
    return false;
}

/* `verdict` is static, or NULL for none. Returns whether that or the culprit is new. */
static bool stall_set(struct kept_comm *kept, const char *verdict, const char *sentence, uint32_t culprit)
{
    Ferry__HistoryDiagnosis *old = kept->stored.stall;
    bool same = old ? old->verdict == verdict && old->culprit == culprit : !verdict;
    kept->stored.stall = verdict ? diagnosis_new(verdict, sentence, culprit) : NULL;
    if (old && verdict)
        kept->stored.stall->time = old->time;
    diagnosis_free(old);
    return !same;
}

/* Only the root's daemon knows who has joined. */
static void forming_note(struct kept_comm *kept)
{
    const struct comm *comm = kept->comm;
    if (!comm->bootstrap_root || !root_joined_ranks(comm) || kept->stored.failure ||
        realtime_ns() - kept->stored.started < LONG_INIT_MS * INT64_C(1000000))
        return;
    const uint64_t *joined = root_joined_ranks(comm);
    struct comm_snapshot snapshot = {.size = comm->ranks,
                                     .ranks = must_alloc(comm->ranks * sizeof *snapshot.ranks)};
    for (uint32_t rank = 0; rank < comm->ranks; rank++)
        snapshot.ranks[rank].presence = joined[rank / 64] >> rank % 64 & 1 ? PRESENCE_HERE : PRESENCE_ABSENT;
    diagnosis_make(&snapshot, &scratch);
    stall_set(kept, verdict_name(VERDICT_FORMING), diagnosis_format(&snapshot, &scratch).text,
              scratch.culprit_count ? scratch.culprits[0] : NO_RANK);
    free(snapshot.ranks);
}

bool kept_comm_diagnose(struct kept_comm *kept)
{
    const struct stall *stall = &kept->comm->stall;
    if (kept->stored.failure)
        return false;
    bool changed = kept->comm->formed && stall_set(kept, stall->verdict, stall->sentence, stall->culprit);
    if (comm_has_error(kept->comm))
        failure_note(kept, NULL);
    return changed || kept->stored.failure;
}

/* Writes. */

void kept_comm_read(struct kept_comm *kept, uint32_t most_records)
{
    struct local_rank *local_rank;
    node_report_emit(kept->comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, 0, on_waits, kept);
    links_read(kept, most_records);
    forming_note(kept);
    COMM_EACH_LOCAL_RANK (kept->comm, local_rank) {
        Ferry__HistoryRank *rank = rank_find(kept, global_rank(local_rank));
        if (rank)
            rank_read(rank, local_rank, most_records);
    }
}

void kept_comm_trim(struct kept_comm *kept)
{
    if (!kept->has_departure)
        bytes_clear(&kept->stored.links);
    for (size_t at = 0; at < kept->stored.n_ranks; at++)
        if (kept->stored.ranks[at]->state == FERRY__HISTORY_RANK__STATE__ACTIVE)
            bytes_clear(&kept->stored.ranks[at]->records);
}

/* Ranks. */

static Ferry__HistoryRank__State departure_state(const struct local_rank *local_rank)
{
    const struct comm *comm = local_rank->comm;
    enum failure_cause cause = comm->slots[local_rank->slot].departure;
    if (cause == FAILURE_ABORTED)
        return FERRY__HISTORY_RANK__STATE__ABORTED;
    if (cause != FAILURE_NONE)
        return local_rank->client->exiting ? FERRY__HISTORY_RANK__STATE__EXITED
                                           : FERRY__HISTORY_RANK__STATE__DIED;
    return comm->formed    ? FERRY__HISTORY_RANK__STATE__DESTROYED
           : comm->failure ? FERRY__HISTORY_RANK__STATE__REFUSED
                           : FERRY__HISTORY_RANK__STATE__ACTIVE;
}

bool kept_comm_has(const struct kept_comm *kept, const struct local_rank *local_rank)
{
    return rank_find(kept, global_rank(local_rank));
}

void kept_comm_remove(struct kept_comm *kept, struct local_rank *local_rank, uint32_t most_records)
{
    Ferry__HistoryComm *stored = &kept->stored;
    Ferry__HistoryRank *rank = rank_find(kept, global_rank(local_rank));
    Ferry__HistoryRank__State state = departure_state(local_rank);
    kept->present--;
    if (state == FERRY__HISTORY_RANK__STATE__ACTIVE) {
        size_t at = 0;
        while (stored->ranks[at] != rank)
            at++;
        stored->ranks[at] = stored->ranks[--stored->n_ranks];
        rank_free(rank);
        return;
    }
    kept_comm_diagnose(kept);
    if (!stored->failure && state == FERRY__HISTORY_RANK__STATE__REFUSED)
        stored->failure = diagnosis_new(verdict_name(VERDICT_FAILED), kept->comm->failure, NO_RANK);
    if (!stored->failure &&
        (state == FERRY__HISTORY_RANK__STATE__ABORTED || state == FERRY__HISTORY_RANK__STATE__DIED))
        failure_note(kept, local_rank);
    links_read(kept, most_records);
    kept->has_departure = true;
    rank_read(rank, local_rank, most_records);
    rank->state = state;
    if (!stored->failure) {
        rank->waiting = NULL;
        rank->has_waiting_for = false;
    }
}

void kept_comm_add(struct kept_comm *kept, const struct local_rank *local_rank, uint32_t ranks)
{
    Ferry__HistoryComm *stored = &kept->stored;
    Ferry__HistoryRank *rank = must_alloc(sizeof *rank);
    ferry__history_rank__init(rank);
    rank->rank = global_rank(local_rank);
    rank->pid = local_rank->client->pid;
    rank->process = local_rank->client->process;
    rank->backend = must_copy(local_rank->backend, LIMIT_NAME_BYTES);
    must((stored->ranks = reallocarray(stored->ranks, stored->n_ranks + 1, sizeof(Ferry__HistoryRank *))));
    stored->ranks[stored->n_ranks++] = rank;
    stored->size = MAX(stored->size, ranks);
    free(stored->name);
    stored->name = must_copy(kept->comm->name ? kept->comm->name : "", LIMIT_NAME_BYTES);
    kept->present++;
}

struct kept_comm *kept_comm_new(struct comm *comm)
{
    struct kept_comm *kept = must_alloc(sizeof *kept);
    *kept = (struct kept_comm){.comm = comm, .stored = FERRY__HISTORY_COMM__INIT};
    kept->stored.id = comm->id;
    kept->stored.started = realtime_ns();
    return kept;
}

void kept_comm_free(struct kept_comm *kept)
{
    for (size_t at = 0; at < kept->stored.n_ranks; at++)
        rank_free(kept->stored.ranks[at]);
    diagnosis_free(kept->stored.stall);
    diagnosis_free(kept->stored.failure);
    free(kept->stored.ranks);
    free(kept->stored.links.data);
    free(kept->stored.name);
    free(kept);
}
