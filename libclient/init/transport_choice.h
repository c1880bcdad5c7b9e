/* Which transports a communicator may use: those that every rank has, and that NCCL_NET or netName allows. */
#pragma once

#include "libclient/comm/comm.h"

/* What a rank tells the others. */
struct transport_offer {
    uint32_t transports;    /* a bit for each transport_kind */
    int32_t demand;         /* the kind that NCCL_NET or netName asks for, or -1 */
    uint32_t requires_rdma; /* FERRY_REQUIRE */
};

/* For a joined rank. As in NCCL, it fails if the network that is asked for is not there, also on one node. */
ncclResult_t transport_offer_make(struct ncclComm *comm, struct transport_offer *offer);

/* Finds the transports for network_open(), or fails the same way on every rank. Each item of `all` has a
 * transport_offer at `offset`. */
ncclResult_t transport_offers_reconcile(const struct ncclComm *comm, const struct allgather *all,
                                        size_t offset, uint32_t *transports);
