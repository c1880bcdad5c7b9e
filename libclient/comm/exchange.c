/* The bootstrap all-gather of set-up calls. If any rank reports a failure, it fails on every rank. */
#include <stdio.h>
#include <string.h>

#include "libclient/comm/failure.h"
#include "libclient/runtime/error.h"

#define EXCHANGE_ERROR_MAGIC 0x9d3c6f1b7a52e481ull

/* What a failed rank sends instead of its item. */
struct exchange_error {
    uint64_t magic;
    int32_t result;
    char text[ERROR_BYTES];
};

static ncclResult_t errors_check(const struct ncclComm *comm, bool local, const struct exchange *all)
{
    for (int index = 0; index < (local ? (int)comm->local_ranks : comm->ranks); index++) {
        int rank = local ? comm->local_to_rank[index] : index;
        const struct exchange_item *item = exchange_item(all, index);
        const struct exchange_error *error = item->data;
        if (item->size == sizeof *error && error->magic == EXCHANGE_ERROR_MAGIC)
            return error_set((ncclResult_t)error->result, "%s failed: %s", rank_label(comm, rank).text,
                             error->text);
    }
    return ncclSuccess;
}

/* A communicator's first exchange includes all ranks and has no descriptors of its own, so it carries those
 * for liveness monitoring. */
static ncclResult_t exchange_checked(struct ncclComm *comm, bool local, ncclResult_t result,
                                     const struct exchange_item *own, struct exchange **all)
{
    struct exchange_item item = own ? *own : (struct exchange_item){0};
    __auto_type run = local ? member_exchange_local : member_exchange;
    struct exchange *exchange;
    int liveness_fds[LIVENESS_FDS];
    size_t liveness_count = 0;

    if (result == ncclSuccess && !member_has_exchanged(comm->member))
        result = member_liveness_fds(comm->member, liveness_fds, &liveness_count);
    if (liveness_count) {
        item.fds = liveness_fds;
        item.fd_count = liveness_count;
    }
    if (result != ncclSuccess) {
        struct exchange_error error;
        memset(&error, 0, sizeof error);
        error.magic = EXCHANGE_ERROR_MAGIC;
        error.result = result;
        snprintf(error.text, sizeof error.text, "%s", error_text());
        if (run(comm->member, &(struct exchange_item){.data = &error, .size = sizeof error}, &exchange) ==
            ncclSuccess)
            exchange_free(exchange);
        return error_repeat(result, error.text);
    }
    TRY(run(comm->member, &item, &exchange));
    result = errors_check(comm, local, exchange);
    if (result == ncclSuccess && liveness_count)
        result = member_monitor_local_peers(comm->member, exchange);
    if (result == ncclSuccess && all)
        *all = exchange;
    else
        exchange_free(exchange);
    return result;
}

ncclResult_t comm_exchange(struct ncclComm *comm, ncclResult_t result, const struct exchange_item *own,
                           struct exchange **all)
{
    return exchange_checked(comm, false, result, own, all);
}

ncclResult_t comm_exchange_local(struct ncclComm *comm, ncclResult_t result, const struct exchange_item *own,
                                 struct exchange **all)
{
    return exchange_checked(comm, true, result, own, all);
}
