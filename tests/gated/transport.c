/*
 * Linked into a daemon for tests/guards, this makes TCP pin memory as a NIC does. Pinning and unpinning a
 * region of GATED_BYTES take for as long as the test holds a lock on $FERRY_RUNTIME_DIR/gate.
 */
#include "tests/gated/transport.h"

#include "daemon/base/daemon.h"
#include "daemon/net/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names. */
extern const struct transport __real_transport_tcp;
struct transport __wrap_transport_tcp;
/* NOLINTEND(bugprone-reserved-identifier) */

struct gated_region {
    struct net_region net;
    uint64_t size;
};

/* The file grows by a byte for each call that has come to it. */
static void gate_pass(uint64_t size)
{
    if (size != GATED_BYTES)
        return;
    char *path = must_format("%s/gate", getenv("FERRY_RUNTIME_DIR"));
    int gate = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    free(path);
    if (gate >= 0 && write(gate, "", 1) == 1)
        TEMP_FAILURE_RETRY(flock(gate, LOCK_SH));
    if (gate >= 0)
        close(gate);
}

static struct net_region *gated_open(struct net_iface *port, const struct region_request *request,
                                     char *fault)
{
    (void)port, (void)fault;
    gate_pass(request->size);
    struct gated_region *region = must_alloc(sizeof *region);
    region->size = request->size;
    return &region->net;
}

static void gated_close(struct net_region *net)
{
    struct gated_region *region = CONTAINER_OF(net, struct gated_region, net);
    gate_pass(region->size);
    free(region);
}

__attribute__((constructor)) static void transport_wrap(void)
{
    __wrap_transport_tcp = __real_transport_tcp;
    __wrap_transport_tcp.region_open = gated_open;
    __wrap_transport_tcp.region_close = gated_close;
}
