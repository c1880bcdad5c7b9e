/* Connects the layers: routes incoming connections from other daemons, and fills in the event tables. */
#include "daemon/server/server.h"

#include <unistd.h>

#include "daemon/bootstrap/membership.h"
#include "daemon/bootstrap/missing.h"
#include "daemon/bootstrap/rank_table.h"
#include "daemon/bootstrap/root.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/control_links.h"
#include "daemon/regcache/segments.h"
#include "daemon/rma/rma.h"
#include "daemon/server/history.h"
#include "daemon/server/report.h"

static bool sender_is_peer(const struct comm *comm, const Ferry__PeerHello *hello)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster)
        return hello->purpose == FERRY__PEER_HELLO__PURPOSE__CONTROL && comm->local_size &&
               comm->local_size < comm->ranks;
    return !cluster->isolated && hello->node < cluster->nodes && hello->node != cluster->node;
}

/* Under a new daemon, the first rank to come back may be one that has left. */
static bool comm_awaits_ranks(const struct comm *comm)
{
    for (uint32_t index = 0; comm->resumed && !comm->present && index < comm->local_size; index++)
        if (comm->slots[index].state == FERRY__RANK_REPORT__STATE__AWAITED)
            return true;
    return false;
}

/* Called again after authentication, since the communicator may have changed meanwhile. */
static struct comm *comm_for_hello(const Ferry__PeerHello *hello, Ferry__Challenge__Reject *reject)
{
    struct comm *comm = comm_find(hello->alias);
    *reject = FERRY__CHALLENGE__REJECT__UNKNOWN;
    if (!comm)
        return NULL;
    if (hello->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN)
        return comm->is_root ? comm : NULL;
    if (hello->purpose == FERRY__PEER_HELLO__PURPOSE__ROOT_QUERY)
        return comm->bootstrap_root ? comm : NULL;
    bool is_early = comm->formed
                        ? hello->purpose == FERRY__PEER_HELLO__PURPOSE__DATA && comm_awaits_ranks(comm)
                        : !comm->failure;
    if (is_early)
        *reject = FERRY__CHALLENGE__REJECT__EARLY;
    return comm->formed && !is_early && sender_is_peer(comm, hello) ? comm : NULL;
}

static const uint8_t *peer_find_secret(const Ferry__PeerHello *hello, int *timeout_ms,
                                       Ferry__Challenge__Reject *reject)
{
    const struct comm *comm = comm_for_hello(hello, reject);
    if (!comm)
        return NULL;
    *timeout_ms = comm->peer_config.peer_ms;
    bool forming = hello->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN ||
                   hello->purpose == FERRY__PEER_HELLO__PURPOSE__ROOT_QUERY;
    return forming ? comm->secret : comm->key;
}

static void peer_note_other_version(const Ferry__PeerHello *hello)
{
    struct comm *comm = comm_for_hello(hello, &(Ferry__Challenge__Reject){0});
    if (comm && hello->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN)
        id_note_other_version(comm, hello->version);
}

static void peer_accept(const Ferry__PeerHello *hello, int socket)
{
    struct comm *comm = comm_for_hello(hello, &(Ferry__Challenge__Reject){0});
    if (comm && hello->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN)
        root_accept(comm, hello, socket);
    else if (comm && hello->purpose == FERRY__PEER_HELLO__PURPOSE__CONTROL)
        control_links_accept(comm, hello, socket);
    else if (comm && hello->purpose == FERRY__PEER_HELLO__PURPOSE__TABLE)
        rank_table_serve(comm, hello, socket);
    else if (comm && (hello->purpose == FERRY__PEER_HELLO__PURPOSE__QUERY ||
                      hello->purpose == FERRY__PEER_HELLO__PURPOSE__RECORDS ||
                      hello->purpose == FERRY__PEER_HELLO__PURPOSE__REQUEST ||
                      hello->purpose == FERRY__PEER_HELLO__PURPOSE__ROOT_QUERY))
        remote_query_answer(comm, hello, socket);
    else if (comm && hello->purpose == FERRY__PEER_HELLO__PURPOSE__DATA && rma_serves(comm))
        data_socket_accept(
            comm, &(struct data_socket){socket, hello->node, hello->tag, hello->epoch, hello->started});
    else
        close(socket);
}

void events_install(void)
{
    peer_events =
        (struct peer_events){peer_find_secret, peer_accept, peer_note_other_version, clusters_use_address};
    cluster_events = (struct cluster_events){.is_active = rma_serves,
                                             .is_delivering = rma_is_delivering,
                                             .connected = rma_connected,
                                             .connect_failed = rma_connect_failed,
                                             .refused = rma_refused,
                                             .unreachable = rma_unreachable,
                                             .recovered = rma_extend_timeouts,
                                             .rerouted = rma_rerouted,
                                             .rank_gone = rma_note_departure,
                                             .missing_ranks = missing_receive};
    rank_events = (struct rank_events){history_note_join, history_note_departure};
    segment_mapping_release = mapping_put;
}
