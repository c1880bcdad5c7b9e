/* Reads NCCL's names for networks, and holds the ranks' transports against them. */
#include "libclient/init/transport_choice.h"

#include <string.h>

#include "libclient/comm/failure.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"

enum { VERBS_BIT = 1 << TRANSPORT_VERBS };

/* ROCM-IB and IB-CAST are RCCL's transports over verbs. IBext is that of HPC-X's plugin, with a version. */
enum transport_demand transport_demanded(const struct comm_config *config)
{
    const char *name = config->network;

    if (!*name)
        return DEMAND_NONE;
    if (strcasecmp(name, "Socket") == 0)
        return DEMAND_TCP;
    if (strcasecmp(name, "IB") == 0 || strcasecmp(name, "ROCM-IB") == 0 || strcasecmp(name, "IB-CAST") == 0 ||
        strcasecmp(name, "IBext") == 0 || strncasecmp(name, "IBext_v", strlen("IBext_v")) == 0)
        return DEMAND_RDMA;
    return DEMAND_UNKNOWN;
}

ncclResult_t transport_offer_make(struct ncclComm *comm, struct transport_offer *offer)
{
    const struct comm_config *config = &comm->config;
    enum transport_demand demand = transport_demanded(config);
    uint32_t transports = 0;
    int lack;

    if (demand == DEMAND_UNKNOWN)
        return error_set(
            ncclInvalidUsage,
            "%s asks for the network \"%s\", but Ferry loads no plugin: it has IB (RDMA verbs) and "
            "Socket (TCP); name one of those, or none",
            config->network_source, config->network);
    if (member_nodes(comm->member) > 1 || demand == DEMAND_RDMA)
        TRY(network_probe(comm->member, config->traffic_class, &transports));
    if (demand == DEMAND_RDMA && !(transports & VERBS_BIT))
        return error_set(ncclInvalidUsage, "%s asks for the network \"%s\", but %s", config->network_source,
                         config->network, network_probe_reason(comm->member, &lack));
    if (demand == DEMAND_TCP)
        transports &= ~(uint32_t)VERBS_BIT;
    *offer = (struct transport_offer){transports, demand};
    return ncclSuccess;
}

ncclResult_t transport_offers_reconcile(const struct ncclComm *comm, const struct exchange *all,
                                        size_t offset, uint32_t *transports)
{
    uint32_t common = UINT32_MAX;
    int demanding = -1, lacking = -1;
    bool by_choice = false;

    for (int rank = comm->ranks - 1; rank >= 0; rank--) {
        struct transport_offer offer;
        memcpy(&offer, (const char *)exchange_item(all, rank)->data + offset, sizeof offer);
        common &= offer.transports;
        if (offer.demand == DEMAND_RDMA)
            demanding = rank;
        if (!(offer.transports & VERBS_BIT)) {
            lacking = rank;
            by_choice = offer.demand == DEMAND_TCP;
        }
    }
    if (demanding >= 0 && lacking >= 0 && member_nodes(comm->member) > 1)
        return error_set(ncclInvalidUsage, "%s asks for RDMA through NCCL_NET or config.netName, but %s %s",
                         rank_label(comm, demanding).text, rank_label(comm, lacking).text,
                         by_choice ? "asks for Socket" : "can use no RDMA NIC: run `ferryctl nics` there");
    *transports = common;
    return ncclSuccess;
}
