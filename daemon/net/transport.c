/* Lists the transports, and chooses among them. */
#include "daemon/net/transport.h"

const struct transport *const transports[TRANSPORT_COUNT] = {
#define TRANSPORT(id, name, ...) &transport_##name,
#include "daemon/net/transports.def"
};

int transport_choose(bool between_nodes, uint32_t offered)
{
    for (int kind = TRANSPORT_COUNT - 1; kind >= 0; kind--) {
        bool remote = transport_infos[kind].capabilities & TRANSPORT_CAP_REMOTE;
        if (between_nodes ? remote && offered >> kind & 1 : !remote)
            return kind;
    }
    return -1;
}
