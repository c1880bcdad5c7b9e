/* Loads libibverbs, so that a daemon that uses no RDMA can do without it. */
#include "daemon/net/verbs/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "ipc/limits.h"

struct ibv_functions ibv;

static const struct {
    const char *name;
    void *slot;
} symbols[] = {
#define IBV_ROW(name) {"ibv_" #name, (void *)&ibv.name},
    IBV_FUNCTIONS(IBV_ROW){"_ibv_query_gid_table", (void *)&ibv.query_gid_table},
};

bool libibverbs_load(char *reason)
{
    static bool loaded;
    void *library = loaded ? NULL : dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL), *function = library;
    for (size_t i = 0; function && i < sizeof symbols / sizeof *symbols; i++) {
        function = dlsym(library, symbols[i].name);
        memcpy(symbols[i].slot, (void *)&function, sizeof function);
    }
    if (loaded || function)
        return loaded = true;
    snprintf(reason, LIMIT_REASON_BYTES,
             "the daemon cannot load libibverbs (%.150s): install that of rdma-core 34 or later", dlerror());
    if (library)
        dlclose(library);
    return false;
}
