/* Cuts the lists of departures and failures into frames. */
#include "daemon/cluster/failure_update.h"

#include "ipc/status_departure.h"

enum { UPDATE_RANKS = 8192 };

static_assert(LIMIT_RANKS <= 1 << 21 && UPDATE_RANKS * (3 + 1 + 3) < PEER_PIECE_BYTES,
              "a frame holds that many departures with their causes, and failures");

struct msg_batch update_pack(const struct cluster *cluster, struct update_cursor *sent)
{
    struct msg_batch batch = {0};
    for (;;) {
        uint32_t causes[UPDATE_RANKS];
        Ferry__FailureUpdate update = FERRY__FAILURE_UPDATE__INIT;
        update.n_ranks = update.n_causes =
            MIN(cluster->departure_count - sent->departures, (uint32_t)UPDATE_RANKS);
        update.ranks = cluster->departures + sent->departures;
        update.causes = causes;
        update.n_failed = MIN(cluster->failure_count - sent->failures, (uint32_t)UPDATE_RANKS);
        update.failed = cluster->failures + sent->failures;
        update.has_link_error = cluster->link_error && !sent->link_error;
        update.link_error = cluster->link_error;
        update.has_last_completable_seq = update.has_seq_error = cluster->comm->fail_seq.word != 0;
        update.last_completable_seq = cluster->comm->fail_seq.last;
        update.seq_error = cluster->comm->fail_seq.word;
        if (!update.n_ranks && !update.n_failed && !update.has_link_error)
            return batch;
        for (size_t at = 0; at < update.n_ranks; at++)
            causes[at] = cluster->gone[update.ranks[at]];
        batch_add(&batch, PEER_MSG(FAILURE_UPDATE, failure_update, &update));
        sent->departures += (uint32_t)update.n_ranks;
        sent->failures += (uint32_t)update.n_failed;
        sent->link_error = cluster->link_error;
    }
}

void departures_resend(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    uint32_t ranks[LIMIT_LOCAL_RANKS], causes[LIMIT_LOCAL_RANKS];
    Ferry__FailureUpdate update = FERRY__FAILURE_UPDATE__INIT;
    update.n_ranks = update.n_causes = comm->local_size;
    update.ranks = ranks;
    update.causes = causes;
    for (uint32_t slot = 0; slot < comm->local_size; slot++) {
        ranks[slot] = comm->slots[slot].rank;
        causes[slot] = failure_cause_remote(comm->slots[slot].departure);
    }
    struct peer_conn *conn = conn_accept(socket, hello, &comm->peer_config, NULL, NULL);
    conn_send(conn, PEER_MSG(FAILURE_UPDATE, failure_update, &update));
    conn_close(conn, false);
}
