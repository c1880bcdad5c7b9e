/* Finds the communicator that a caller means. It may have changed by the time the caller has proven itself.
 */
#include "daemon/peers/gate.h"

#include <unistd.h>

#include "daemon/peers/meeting.h"
#include "daemon/peers/survey.h"
#include "daemon/peers/ties.h"
#include "daemon/rma/rma.h"

static bool caller_is_peer(const struct comm *comm, const Ferry__Greeting *greeting)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster)
        return greeting->purpose == FERRY__GREETING__PURPOSE__TIE && comm->size && comm->size < comm->ranks &&
               !comm->resumed;
    return !cluster->severed && greeting->node < cluster->nodes && greeting->node != cluster->node;
}

static struct comm *comm_meant(const Ferry__Greeting *greeting, Ferry__Challenge__Rebuff *rebuff)
{
    struct comm *comm = comm_find(greeting->alias);
    *rebuff = FERRY__CHALLENGE__REBUFF__UNKNOWN;
    if (!comm)
        return NULL;
    if (greeting->purpose == FERRY__GREETING__PURPOSE__MEET)
        return comm->is_root ? comm : NULL;
    if (greeting->purpose == FERRY__GREETING__PURPOSE__CENSUS)
        return comm->meeting ? comm : NULL;
    if (!comm->formed && !comm->failure)
        *rebuff = FERRY__CHALLENGE__REBUFF__EARLY;
    return comm->formed && caller_is_peer(comm, greeting) ? comm : NULL;
}

const uint8_t *gate_ask(const Ferry__Greeting *greeting, int *patience_ms, Ferry__Challenge__Rebuff *rebuff)
{
    const struct comm *comm = comm_meant(greeting, rebuff);
    if (!comm)
        return NULL;
    *patience_ms = comm->reach.peer_ms;
    bool forming = greeting->purpose == FERRY__GREETING__PURPOSE__MEET ||
                   greeting->purpose == FERRY__GREETING__PURPOSE__CENSUS;
    return forming ? comm->secret : comm->key;
}

void gate_note_other_version(const Ferry__Greeting *greeting)
{
    struct comm *comm = comm_meant(greeting, &(Ferry__Challenge__Rebuff){0});
    if (comm && greeting->purpose == FERRY__GREETING__PURPOSE__MEET)
        id_note_other_version(comm, greeting->version);
}

void gate_admit(const Ferry__Greeting *greeting, int socket)
{
    struct comm *comm = comm_meant(greeting, &(Ferry__Challenge__Rebuff){0});
    if (comm && greeting->purpose == FERRY__GREETING__PURPOSE__MEET)
        meeting_admit(comm, greeting, socket);
    else if (comm && greeting->purpose == FERRY__GREETING__PURPOSE__TIE)
        ties_admit(comm, greeting, socket);
    else if (comm && (greeting->purpose == FERRY__GREETING__PURPOSE__SURVEY ||
                      greeting->purpose == FERRY__GREETING__PURPOSE__CENSUS))
        survey_answer(comm, greeting, socket);
    else if (comm && greeting->purpose == FERRY__GREETING__PURPOSE__STREAM && rma_serves(comm))
        rma_connected(comm, greeting->node, greeting->tag, socket);
    else
        close(socket);
}
