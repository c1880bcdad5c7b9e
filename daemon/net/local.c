/* The transport within a node: the worker copies between its mappings of the two ranks' memory. */
#include <stdlib.h>

#include "daemon/daemon.h"
#include "daemon/net/landing.h"

static struct port *local_port_open(const struct port_request *request, char *fault)
{
    (void)request, (void)fault;
    struct port *port = must_alloc(sizeof *port);
    port->nic = (struct nic){.provider = "local", .up = true};
    return port;
}

static void local_port_close(struct port *port)
{
    free(port);
}

static bool local_progress(struct net_mesh *mesh)
{
    (void)mesh;
    return false;
}

static void local_post(struct net_link *link, struct transfer *transfer)
{
    const struct far *signal = &transfer->signal;
    if ((transfer->size && !bytes_land(link, transfer)) ||
        (transfer->signals &&
         !signal_land(link_reach(link, signal->loan, signal->offset, 8, NULL), transfer->signal_add)))
        link_fail(link, "memory that was lent within the node is not there");
    else
        transfer_done(transfer);
}

const struct transport transport_local = {
    .name = "local",
    .port_open = local_port_open,
    .port_close = local_port_close,
    .progress = local_progress,
    .post = local_post,
};
