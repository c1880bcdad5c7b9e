/* Collects one share from each rank of a communicator. */
#include "daemon/peers/gather.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/exchange.h"
#include "daemon/peers/ties.h"

enum { PIECE_PARTS = 2048, PART_OVERHEAD = 12 };

/* By rank. `data` is NULL for a share that has not come. */
struct harvest {
    ProtobufCBinaryData *shares;
    uint32_t count, ranks;
};

/* Another node may start the next round while this node's ranks are still reading the last. */
struct gather {
    uint64_t round;
    bool contributed;
    struct harvest growing, complete;
};

static void harvest_free(struct harvest *harvest)
{
    for (uint32_t rank = 0; rank < harvest->ranks; rank++)
        free(harvest->shares[rank].data);
    free(harvest->shares);
    *harvest = (struct harvest){0};
}

static void harvest_add(struct harvest *harvest, uint32_t ranks, uint32_t rank, ProtobufCBinaryData share)
{
    if (!harvest->shares)
        *harvest = (struct harvest){.shares = must_alloc(ranks * sizeof *harvest->shares), .ranks = ranks};
    if (harvest->shares[rank].data)
        return;
    harvest->shares[rank] = (ProtobufCBinaryData){share.len, must_alloc(share.len)};
    if (share.len)
        memcpy(harvest->shares[rank].data, share.data, share.len);
    harvest->count++;
}

static struct piece harvest_piece(const struct harvest *harvest, uint32_t first)
{
    static Ferry__Part parts[PIECE_PARTS], *list[PIECE_PARTS];
    struct piece piece = {.parts = list, .end = first};
    for (size_t bytes = 0; piece.end < harvest->ranks && piece.count < PIECE_PARTS; piece.end++) {
        ProtobufCBinaryData share = harvest->shares[piece.end];
        if (!share.data)
            continue;
        if ((bytes += PART_OVERHEAD + share.len) > WIRE_PIECE_BYTES)
            break;
        Ferry__Part *part = list[piece.count] = &parts[piece.count];
        ferry__part__init(part);
        part->rank = piece.end;
        part->data = share;
        piece.count++;
    }
    return piece;
}

static void harvest_send(struct cluster *cluster)
{
    const struct harvest *harvest = &cluster->gather->growing;
    struct bundle bundle = {0};
    for (struct piece piece = {0}; piece.end < harvest->ranks;) {
        piece = harvest_piece(harvest, piece.end);
        Ferry__Parts parts = FERRY__PARTS__INIT;
        parts.round = cluster->gather->round;
        parts.n_parts = piece.count;
        parts.parts = piece.parts;
        bundle_add(&bundle, DISPATCH(PARTS, parts, &parts));
    }
    ties_send(cluster->ties, &bundle);
    bundle_free(&bundle);
}

static void round_finish(struct cluster *cluster)
{
    struct gather *gather = cluster->gather;
    if (cluster->node == 0)
        harvest_send(cluster);
    harvest_free(&gather->complete);
    *gather = (struct gather){.round = gather->round + 1, .complete = gather->growing};
}

struct gather *gather_new(void)
{
    return must_alloc(sizeof(struct gather));
}

void gather_free(struct gather *gather)
{
    harvest_free(&gather->growing);
    harvest_free(&gather->complete);
    free(gather);
}

size_t gather_share_limit(const struct comm *comm)
{
    return MIN((uint32_t)LIMIT_SHARE_BYTES, LIMIT_EXCHANGE_BYTES / comm->ranks);
}

void gather_contribute(struct cluster *cluster, const ProtobufCBinaryData *shares)
{
    const struct comm *comm = cluster->comm;
    struct gather *gather = cluster->gather;
    if (gather->contributed)
        return;
    gather->contributed = true;
    for (uint32_t seat = 0; seat < comm->size; seat++)
        harvest_add(&gather->growing, comm->ranks, comm->seats[seat].rank, shares[seat]);
    if (cluster->node != 0)
        harvest_send(cluster);
    if (gather->growing.count == comm->ranks)
        round_finish(cluster);
}

/* Node 0 sends a round's result before any news that follows from it, so none is cut short by such news. */
const char *gather_hear(struct cluster *cluster, const Ferry__Parts *parts)
{
    struct comm *comm = cluster->comm;
    struct gather *gather = cluster->gather;
    if (cluster->departure_count || cluster->breach || parts->round < gather->round)
        return NULL;
    if (parts->round > gather->round)
        return "it sent shares out of turn";
    for (size_t at = 0; at < parts->n_parts; at++) {
        const Ferry__Part *part = parts->parts[at];
        if (part->rank >= comm->ranks || part->data.len > gather_share_limit(comm))
            return "it sent a share that is too large, or of a rank that does not exist";
        if (cluster->node_of[part->rank] != cluster->node)
            harvest_add(&gather->growing, comm->ranks, part->rank, part->data);
    }
    if (gather->growing.count == comm->ranks) {
        round_finish(cluster);
        exchange_advance(comm);
    }
    return NULL;
}

bool gather_is_complete(const struct cluster *cluster)
{
    return cluster->gather->complete.count;
}

void gather_release(struct cluster *cluster)
{
    harvest_free(&cluster->gather->complete);
}

struct piece gather_piece(const struct cluster *cluster, uint32_t first)
{
    return harvest_piece(&cluster->gather->complete, first);
}
