/* Looks transports up by kind and by NCCL's names. */
#include "ipc/transports.h"

#include <fnmatch.h>

const struct transport_info transport_infos[TRANSPORT_COUNT] = {
#define TRANSPORT(id, word, ...) {.name = #word, __VA_ARGS__},
#include "daemon/net/transports.def"
};

const char *transport_name(unsigned kind)
{
    return kind < TRANSPORT_COUNT ? transport_infos[kind].name : "unknown";
}

const char *transport_label(unsigned kind)
{
    return kind < TRANSPORT_COUNT ? transport_infos[kind].label : "unknown";
}

int transport_find(const char *nccl_name)
{
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        for (const char *const *pattern = transport_infos[kind].nccl_names; *pattern; pattern++)
            if (fnmatch(*pattern, nccl_name, FNM_CASEFOLD) == 0)
                return kind;
    return -1;
}

uint32_t transports_with(enum transport_capability capability)
{
    uint32_t kinds = 0;
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        kinds |= (uint32_t)((transport_infos[kind].capabilities & capability) != 0) << kind;
    return kinds;
}
