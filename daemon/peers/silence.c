/* Words the warning, and remembers who has had it. */
#include "daemon/peers/silence.h"

#include <stdlib.h>

#include "daemon/peers/cluster.h"
#include "daemon/peers/streams.h"
#include "ipc/hash.h"
#include "ipc/monotonic.h"

enum { REMEMBERED = 512, QUIET_WARNING_TIMES = 3 };

static bool warning_is_due(const struct client *client, const struct site *site, int quiet_ms)
{
    static struct {
        uint64_t subject;
        int64_t until;
    } given[REMEMBERED];
    static size_t next;
    uint64_t subject = hash_word(client->process, site->identity);
    int64_t now = monotonic_ms();
    for (size_t at = 0; at < REMEMBERED; at++)
        if (given[at].subject == subject && now < given[at].until)
            return false;
    given[next].subject = subject;
    given[next].until = now + quiet_ms;
    next = (next + 1) % REMEMBERED;
    return true;
}

void silence_warn(struct comm *comm, uint32_t silent_node)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster || !cluster->sites[silent_node].live)
        return;
    const struct site *site = &cluster->sites[silent_node];
    uint32_t rank = 0;
    while (cluster->node_of[rank] != silent_node || cluster->gone[rank])
        rank++;
    int warning_ms = silence_warning_ms(comm->reach.peer_ms);
    char *text = must_format("host %s (rank %u, at %s) has been silent for %g s. The job waits for it, and "
                             "fails once that is %g s (FERRY_PEER_TIMEOUT).",
                             site->host, rank, address_text(site->address).text, warning_ms / 1e3,
                             comm->reach.peer_ms / 1e3);
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (warning_is_due(member->client, site, QUIET_WARNING_TIMES * warning_ms))
            client_reply(member->client, NOTICE(WARNING, warning, text));
    free(text);
    peers_probe(comm, silent_node);
}
