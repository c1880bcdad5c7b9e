/* Checks the ranks' transports against the network that NCCL_NET or netName asks for. */
#include "libclient/init/transport_choice.h"

#include <stdio.h>
#include <string.h>

#include "libclient/comm/failure.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"

static bool demands_rdma(int demand)
{
    return demand >= 0 && demand < TRANSPORT_COUNT &&
           transport_infos[demand].capabilities & TRANSPORT_CAP_RDMA;
}

static ncclResult_t unknown_network_fail(const struct comm_config *config)
{
    char known[256] = "";
    for (int kind = TRANSPORT_COUNT - 1; kind >= 0; kind--) {
        const struct transport_info *info = &transport_infos[kind];
        if (info->nccl_names[0])
            snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s (%s)", *known ? ", " : "",
                     info->nccl_names[0], info->description);
    }
    return error_set(
        ncclInvalidUsage,
        "%s asks for the network \"%s\", but Ferry loads no plugin: it has %s; name one of those, or none",
        config->network_source, config->network, known);
}

ncclResult_t transport_offer_make(struct ncclComm *comm, struct transport_offer *offer)
{
    const struct comm_config *config = &comm->config;
    int demand = transport_find(config->network);
    uint32_t transports = 0;
    int lack;

    if (demand < 0 && *config->network)
        return unknown_network_fail(config);
    if (member_nodes(comm->member) > 1 || demands_rdma(demand))
        TRY(network_probe(comm->member, config->traffic_class, demand, &transports));
    if (demands_rdma(demand) && !(transports >> demand & 1))
        return error_set(ncclInvalidUsage, "%s asks for the network \"%s\", but %s", config->network_source,
                         config->network, network_probe_reason(comm->member, &lack));
    *offer = (struct transport_offer){transports, demand, setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_RDMA};
    return ncclSuccess;
}

ncclResult_t transport_offers_reconcile(const struct ncclComm *comm, const struct allgather *all,
                                        size_t offset, uint32_t *transports)
{
    uint32_t common = UINT32_MAX, rdma = transports_with(TRANSPORT_CAP_RDMA), requires_rdma = 0;
    int demanding = -1, demand = -1;
    struct transport_offer offer;

    for (int rank = comm->ranks - 1; rank >= 0; rank--) {
        memcpy(&offer, (const char *)allgather_item(all, rank)->data + offset, sizeof offer);
        common &= offer.transports;
        requires_rdma |= offer.requires_rdma;
        if (demands_rdma(offer.demand)) {
            demanding = rank;
            demand = offer.demand;
        }
    }
    for (int rank = 0; demanding >= 0 && member_nodes(comm->member) > 1 && rank < comm->ranks; rank++) {
        memcpy(&offer, (const char *)allgather_item(all, rank)->data + offset, sizeof offer);
        bool by_choice = offer.demand >= 0 && offer.demand < TRANSPORT_COUNT;
        if (!(offer.transports >> demand & 1))
            return error_set(
                ncclInvalidUsage, "%s asks for RDMA through NCCL_NET or config.netName, but %s %s %s",
                rank_label(comm, demanding).text, rank_label(comm, rank).text,
                by_choice ? "asks for" : "can use no RDMA NIC:",
                by_choice ? transport_infos[offer.demand].nccl_names[0] : "run `ferryctl nics` there");
    }
    /* The daemon may move RDMA traffic to any other transport that is left. */
    *transports = requires_rdma && (common & rdma) ? common & rdma : common;
    return ncclSuccess;
}
