/* An exchange in which one rank's failure becomes every rank's. */
#include <stdio.h>
#include <string.h>

#include "libclient/comm/report.h"
#include "libclient/error.h"

#define OBJECTION_MAGIC 0x9d3c6f1b7a52e481ull

/* What a rank that has failed sends in place of its share. */
struct objection {
    uint64_t magic;
    int32_t result;
    char text[ERROR_BYTES];
};

static ncclResult_t shares_exchange(struct ncclComm *comm, bool local, const struct share *own,
                                    struct exchange **all)
{
    return (local ? member_exchange_local : member_exchange)(comm->member, own, all);
}

static ncclResult_t objection_raise(struct ncclComm *comm, bool local, ncclResult_t result)
{
    struct objection objection;
    struct exchange *all;

    memset(&objection, 0, sizeof objection);
    objection.magic = OBJECTION_MAGIC;
    objection.result = result;
    snprintf(objection.text, sizeof objection.text, "%s", error_text());
    if (shares_exchange(comm, local, &(struct share){.data = &objection, .size = sizeof objection}, &all) ==
        ncclSuccess)
        exchange_free(all);
    return error_repeat(result, objection.text);
}

static ncclResult_t objections_hear(const struct ncclComm *comm, bool local, const struct exchange *all)
{
    for (int index = 0; index < (local ? (int)comm->local_ranks : comm->ranks); index++) {
        int rank = local ? comm->job_ranks[index] : index;
        const struct share *share = exchange_share(all, index);
        const struct objection *objection = share->data;
        if (share->size == sizeof *objection && objection->magic == OBJECTION_MAGIC)
            return error_set((ncclResult_t)objection->result, "%s failed: %s", rank_label(comm, rank).text,
                             objection->text);
    }
    return ncclSuccess;
}

/* The first is among all ranks, with no descriptors of theirs. It also lets those of a node monitor each
 * other. */
static ncclResult_t ranks_agree(struct ncclComm *comm, bool local, ncclResult_t result,
                                const struct share *own, struct exchange **all)
{
    struct share share = own ? *own : (struct share){0};
    struct exchange *exchange;
    int liveness_fds[LIVENESS_FDS];
    size_t liveness_count = 0;

    if (result == ncclSuccess && !member_has_exchanged(comm->member))
        result = member_share_liveness(comm->member, liveness_fds, &liveness_count);
    if (liveness_count) {
        share.fds = liveness_fds;
        share.fd_count = liveness_count;
    }
    if (result != ncclSuccess)
        return objection_raise(comm, local, result);
    TRY(shares_exchange(comm, local, &share, &exchange));
    result = objections_hear(comm, local, exchange);
    if (result == ncclSuccess && liveness_count)
        result = member_monitor_neighbours(comm->member, exchange);
    if (result == ncclSuccess && all)
        *all = exchange;
    else
        exchange_free(exchange);
    return result;
}

ncclResult_t comm_agree(struct ncclComm *comm, ncclResult_t result, const struct share *own,
                        struct exchange **all)
{
    return ranks_agree(comm, false, result, own, all);
}

ncclResult_t comm_agree_locally(struct ncclComm *comm, ncclResult_t result, const struct share *own,
                                struct exchange **all)
{
    return ranks_agree(comm, true, result, own, all);
}
