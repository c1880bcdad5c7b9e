/* Tells the engine of communicators, all of which have one node. */
#include "daemon/peers/streams.h"

#include "ipc/log.h"

struct layout peers_layout(const struct comm *comm)
{
    return (struct layout){.ranks = comm->size, .nodes = 1, .job = comm->id, .interface = ""};
}

uint32_t peers_rank(const struct member *member)
{
    return member->rank;
}

void peers_dial(struct comm *comm, uint32_t other, uint32_t tag)
{
    (void)tag;
    peers_link_failed(comm, other, "there is no such node");
}

void peers_link_failed(struct comm *comm, uint32_t other, const char *why)
{
    (void)comm;
    log_warn("the link to node %u failed: %s", other, why);
}
