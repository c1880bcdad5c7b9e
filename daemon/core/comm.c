/* The lists of communicators and local ranks, and queries on them. */
#include "daemon/core/comm.h"

struct comm_list comms = TAILQ_HEAD_INITIALIZER(comms);
struct local_rank_list local_ranks = TAILQ_HEAD_INITIALIZER(local_ranks);
struct table comms_by_alias;

struct comm *comm_find(uint64_t alias)
{
    return table_find(&comms_by_alias, alias);
}

uint32_t global_rank(const struct local_rank *local_rank)
{
    return local_rank->comm->slots[local_rank->slot].rank;
}

char *slot_describe_departure(const struct comm *comm, uint32_t index)
{
    const struct rank_slot *slot = &comm->slots[index];
    const char *verb = slot->departure == FAILURE_DIED      ? "died"
                       : slot->departure == FAILURE_ABORTED ? "aborted"
                                                            : "left";
    return must_format("rank %u (host %s, pid %d) %s", slot->rank, node.host, slot->pid, verb);
}

uint32_t job_rank_of(const struct comm *comm, uint32_t rank)
{
    return rank & RANK_OF_JOB ? rank & ~RANK_OF_JOB : comm->slots[rank % comm->local_size].rank;
}

static bool rank_is_alone_on_device(const struct local_rank *local_rank)
{
    const struct local_rank *other;
    COMM_EACH_LOCAL_RANK (local_rank->comm, other)
        if (other != local_rank && other->client == local_rank->client && other->device == local_rank->device)
            return false;
    return true;
}

bool ranks_share_device(const struct local_rank *one, const struct local_rank *other)
{
    return one->client == other->client && one->device == other->device && rank_is_alone_on_device(one) &&
           rank_is_alone_on_device(other);
}
