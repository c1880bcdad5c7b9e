/* The bootstrap all-gather of set-up calls. If any rank reports a failure, it fails on every rank. */
#include <stdio.h>
#include <string.h>

#include "libclient/comm/failure.h"
#include "libclient/runtime/error.h"

#define ERROR_ITEM_MAGIC 0x9d3c6f1b7a52e481ull

/* What a failed rank sends instead of its item. */
struct error_item {
    uint64_t magic;
    int32_t result;
    char text[LIMIT_ALLGATHER_SMALL_ITEM_BYTES - 12];
};

static_assert(sizeof(struct error_item) == LIMIT_ALLGATHER_SMALL_ITEM_BYTES, "it fits in any communicator");

static ncclResult_t errors_check(const struct ncclComm *comm, bool local, const struct allgather *all)
{
    for (int index = 0; index < (local ? (int)comm->local_ranks : comm->ranks); index++) {
        int rank = local ? comm->local_to_rank[index] : index;
        const struct allgather_item *item = allgather_item(all, index);
        const struct error_item *error = item->data;
        if (item->size == sizeof *error && error->magic == ERROR_ITEM_MAGIC)
            return error_set((ncclResult_t)error->result, "%s failed: %s", rank_label(comm, rank).text,
                             error->text);
    }
    return ncclSuccess;
}

/* A communicator's first all-gather includes all ranks and has no descriptors of its own, so it carries those
 * for liveness monitoring. */
static ncclResult_t allgather_checked(struct ncclComm *comm, bool local, ncclResult_t result,
                                      const struct allgather_item *own, struct allgather **all)
{
    struct allgather_item item = own ? *own : (struct allgather_item){0};
    __auto_type run = local ? member_allgather_local : member_allgather;
    struct allgather *gathered;
    int liveness_fds[LIVENESS_FDS];
    size_t liveness_count = 0;

    if (result == ncclSuccess && !member_has_allgathered(comm->member))
        result = member_liveness_fds(comm->member, liveness_fds, &liveness_count);
    if (liveness_count) {
        item.fds = liveness_fds;
        item.fd_count = liveness_count;
    }
    if (result != ncclSuccess) {
        struct error_item error;
        memset(&error, 0, sizeof error);
        error.magic = ERROR_ITEM_MAGIC;
        error.result = result;
        char text[ERROR_BYTES];
        snprintf(text, sizeof text, "%s", error_text());
        memcpy(error.text, text, strnlen(text, sizeof error.text - 1));
        if (run(comm->member, &(struct allgather_item){.data = &error, .size = sizeof error}, &gathered) ==
            ncclSuccess)
            allgather_free(gathered);
        return error_repeat(result, text);
    }
    TRY(run(comm->member, &item, &gathered));
    result = errors_check(comm, local, gathered);
    if (result == ncclSuccess && liveness_count)
        result = member_monitor_local_peers(comm->member, gathered);
    if (result == ncclSuccess && all)
        *all = gathered;
    else
        allgather_free(gathered);
    return result;
}

ncclResult_t bootstrap_allgather(struct ncclComm *comm, ncclResult_t result, const struct allgather_item *own,
                                 struct allgather **all)
{
    return allgather_checked(comm, false, result, own, all);
}

ncclResult_t bootstrap_allgather_local(struct ncclComm *comm, ncclResult_t result,
                                       const struct allgather_item *own, struct allgather **all)
{
    return allgather_checked(comm, true, result, own, all);
}
