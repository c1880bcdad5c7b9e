/* The transport within a node: the worker copies between its mappings of the two ranks' memory. */
#include <stdlib.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"

static struct net_iface *local_iface_open(const struct nic_request *request, char *reason)
{
    (void)request, (void)reason;
    struct net_iface *iface = must_alloc(sizeof *iface);
    iface->nic = (struct nic){.provider = "local", .up = true};
    return iface;
}

static void local_iface_close(struct net_iface *iface)
{
    free(iface);
}

static void local_post(struct net_link *link, struct net_transfer *transfer)
{
    if ((transfer->size && !cpu_transfer(link, transfer)) ||
        (transfer->signal_op && !cpu_signal(link, transfer)))
        link->events->fail(link, "memory that was exported within the node is not there");
    else
        link->events->done(transfer);
}

const struct transport transport_local = {
    .info = &transport_infos[TRANSPORT_LOCAL],
    .marks = true,
    .iface_open = local_iface_open,
    .iface_close = local_iface_close,
    .post = local_post,
};
