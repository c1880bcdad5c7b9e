/* Checks a rank's ClusterState, listens where the last daemon did, and restores what other nodes may need. */
#include "daemon/bootstrap/resume.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "daemon/bootstrap/shared_node.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/allgather.h"
#include "ipc/log.h"

/* Moves a piece's items into `state`. Returns false unless it has some, and they are within the limits. */
static bool piece_take(Ferry__ClusterState *state, Ferry__ClusterState *piece, uint32_t ranks)
{
    bool valid =
        (piece->n_nodes || piece->n_last_result || (piece->has_departures && !state->has_departures)) &&
        !piece->base.n_unknown_fields && nodes_are_valid(piece->nodes, piece->n_nodes) &&
        piece->n_nodes <= MIN(ranks, (uint32_t)LIMIT_NODES) - state->n_nodes &&
        piece->n_last_result <= ranks - state->n_last_result;
    for (size_t at = 0; valid && at < piece->n_last_result; at++)
        valid = !piece->last_result[at]->base.n_unknown_fields &&
                allgather_part_fits(piece->last_result[at], ranks);
    if (!valid)
        return false;
    for (size_t at = 0; at < piece->n_nodes; at++)
        state->nodes[state->n_nodes++] = piece->nodes[at];
    for (size_t at = 0; at < piece->n_last_result; at++)
        state->last_result[state->n_last_result++] = piece->last_result[at];
    piece->n_nodes = piece->n_last_result = 0;
    if (piece->has_departures && !state->has_departures) {
        state->has_departures = true;
        state->departures = piece->departures;
        piece->departures.data = NULL;
    }
    return true;
}

/* The rank can change the file at any time, so each piece is copied first. Returns its length, or 0. */
static size_t piece_read(Ferry__ClusterState *state, const uint8_t *file, size_t left, uint32_t ranks)
{
    static uint8_t copy[LIMIT_FRAME_BYTES];
    uint32_t size;
    if (left < sizeof size)
        return 0;
    memcpy(&size, file, sizeof size);
    if (size > sizeof copy || size > left - sizeof size)
        return 0;
    Ferry__ClusterState *piece =
        ferry__cluster_state__unpack(NULL, size, memcpy(copy, file + sizeof size, size));
    bool taken = piece && piece_take(state, piece, ranks);
    peer_msg_free(piece);
    return taken ? sizeof size + size : 0;
}

/* Returns NULL, or all pieces as one message to free. */
static Ferry__ClusterState *state_read(const Ferry__Join *join, int fd)
{
    size_t size = join->state_size, at = 0;
    size_t most = (size_t)join->ranks *
                  (LIMIT_NODE_INFO_BYTES + LIMIT_RANK_INFO_BYTES + limit_allgather_item_bytes(join->ranks));
    uint8_t *file = fd >= 0 && size <= 2 * most ? sealed_map(fd, size, false) : NULL;
    if (!file)
        return NULL;
    Ferry__ClusterState *state = must_alloc(sizeof *state);
    ferry__cluster_state__init(state);
    state->nodes = must_alloc(join->ranks * sizeof(Ferry__NodeInfo *));
    state->last_result = must_alloc(join->ranks * sizeof(Ferry__AllgatherPart *));
    for (size_t length = 1; at < size && length; at += length)
        length = piece_read(state, file + at, size - at, join->ranks);
    munmap(file, size);
    if (at == size)
        return state;
    peer_msg_free(state);
    return NULL;
}

static bool node_is_this(const struct comm *comm, const Ferry__NodeInfo *info)
{
    bool equal = info->n_ranks == comm->local_size;
    for (uint32_t at = 0; equal && at < comm->local_size; at++)
        equal = info->ranks[at]->rank == comm->slots[at].rank;
    return equal;
}

/* Returns this node's index, or n_nodes if the table is not valid. */
static size_t own_index(const struct comm *comm, const Ferry__ClusterState *state)
{
    size_t own = 0;
    if (!nodes_are_complete(state->nodes, state->n_nodes, comm->ranks))
        return state->n_nodes;
    while (own < state->n_nodes && !node_is_this(comm, state->nodes[own]))
        own++;
    return own;
}

/* Other nodes know only the old address. Returns NULL, or a message for the caller to free. */
static char *listen_again(struct comm *comm, uid_t uid, const Ferry__NetOptions *options,
                          const Ferry__NodeInfo *own)
{
    struct address address = address_read(own->address);
    struct peer_listener *listener = NULL;
    char *errmsg = peer_listen(options, uid, address, &comm->peer_config, &listener, &(bool){0});
    if (!errmsg && memcmp(&comm->peer_config.address, &address, sizeof address) != 0)
        errmsg = must_format("its new daemon cannot listen at %s", address_text(address).text);
    if (errmsg) {
        peer_listener_release(listener);
        return errmsg;
    }
    id_set_listener(comm, listener);
    comm->peer_config.alternates = alternates_of_host(alternates_read(own->alternates));
    peer_listen_alternates(&comm->peer_config, comm->id_state.alternate_listeners);
    return NULL;
}

char *listen_as_listed(struct comm *comm, const Ferry__NodeInfo *own)
{
    struct peer_config config = comm->peer_config;
    Ferry__NetOptions options = FERRY__NET_OPTIONS__INIT;
    options.first_port = config.first_port;
    options.last_port = config.last_port;
    options.connect_timeout = (uint32_t)config.connect_ms;
    options.peer_timeout = (uint32_t)config.peer_ms;
    options.restart_timeout = (uint32_t)config.restart_ms;
    return listen_again(comm, config.uid, &options, own);
}

static char *cluster_restart(struct comm *comm, uid_t uid, const Ferry__Join *join,
                             const Ferry__ClusterState *state)
{
    size_t own = state ? own_index(comm, state) : 0;
    if (!state || own == state->n_nodes || !join->options)
        return must_format("its daemon was lost for too long (FERRY_RESTART_TIMEOUT)");
    if (state->nodes[own]->identity != node.identity)
        return must_format("its daemon was restarted in a new folder or network namespace");
    char *errmsg = listen_again(comm, uid, join->options, state->nodes[own]);
    if (errmsg)
        return errmsg;
    homes_keep(comm, state->nodes, state->n_nodes);
    cluster_start(comm, state->nodes, state->n_nodes, (uint32_t)own);
    cluster_restore_departures(comm->cluster, state->departures);
    return NULL;
}

static bool cluster_is_behind(const struct cluster *cluster, const Ferry__Join *join)
{
    return cluster && !cluster->isolated && join->crossings > cluster->allgather->round;
}

void cluster_resume(struct comm *comm, const struct client *client, const Ferry__Join *join, int fd)
{
    if (comm->cluster && !cluster_is_behind(comm->cluster, join))
        return;
    Ferry__ClusterState *state = state_read(join, fd);
    char *errmsg = comm->cluster ? NULL : cluster_restart(comm, client->account.uid, join, state);
    if (errmsg) {
        log_warn("communicator %016" PRIx64 " cannot be resumed: %s", comm->id, errmsg);
        cluster_start_isolated(comm, errmsg);
    } else if (state && cluster_is_behind(comm->cluster, join)) {
        allgather_nodes_restore(comm->cluster, join->crossings, state);
    }
    free(errmsg);
    peer_msg_free(state);
}
