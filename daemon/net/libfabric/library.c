/* Loads libfabric, in an environment that suits a daemon. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"
#include "ipc/settings_table.h"

struct libfabric libfabric;

static char *own_settings[SETTING_COUNT];

/* Libfabric takes these only from the environment, which is safe to change only before threads start. */
__attribute__((constructor)) static void environment_prepare(void)
{
    /* A private daemon has its first job's values, which libfabric must not apply to later jobs. */
    static const enum setting taken[] = {SETTING_FI_PROVIDER, SETTING_SLINGSHOT_DEVICES,
                                         SETTING_SLINGSHOT_SVC_IDS, SETTING_SLINGSHOT_VNIS};
    static const char *const forced[][2] = {
        /* Load no GPU runtime. */
        {"FI_HMEM", "system"},
        /* A cache would keep closed regions accessible, and its monitor may patch the C library's code. */
        {"FI_MR_CACHE_MAX_COUNT", "0"},
        {"FI_MR_CACHE_MONITOR", "disabled"},
        /* With shared memory, efa gives no descriptor to wait on. */
        {"FI_EFA_ENABLE_SHM_TRANSFER", "0"},
        /* Debian's libfabric needs libinfinipath, which would take over SIGTERM. */
        {"IPATH_NO_BACKTRACE", "1"},
    };
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++) {
        const char *name = setting_rows[taken[i]].name, *value = getenv(name);
        if (value && *value)
            own_settings[taken[i]] = must_copy(value, LIMIT_SETTING_BYTES);
        unsetenv(name);
    }
    for (size_t i = 0; i < sizeof forced / sizeof *forced; i++)
        must(setenv(forced[i][0], forced[i][1], 1) == 0);
}

/* Users must not choose the code that a system daemon runs, nor the virtual network that it joins. */
const char *fabric_setting(const struct nic_request *request, enum setting setting)
{
    return !request || node.system ? own_settings[setting]
                                   : nic_request_text(request, setting_rows[setting].name);
}

/*
 * The headers may be older than the library. Its newest symbols still serve, because it allocates each
 * fi_info itself and has only ever appended to those. API 1.20 is the first with dma-bufs.
 */
bool libfabric_load(char *reason)
{
    if (libfabric.version)
        return true;
    void *library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
    __typeof__(fi_version) *version;
    if (!library || !(version = dlsym(library, "fi_version")) ||
        !(libfabric.getinfo = dlsym(library, "fi_getinfo")) ||
        !(libfabric.dupinfo = dlsym(library, "fi_dupinfo")) ||
        !(libfabric.freeinfo = dlsym(library, "fi_freeinfo")) ||
        !(libfabric.fabric = dlsym(library, "fi_fabric")) ||
        !(libfabric.strerror = dlsym(library, "fi_strerror"))) {
        snprintf(reason, LIMIT_REASON_BYTES,
                 "the daemon cannot load libfabric (%.160s): install it, or set %s", dlerror(),
                 node.system ? "LD_LIBRARY_PATH in ferryd.conf" : "LD_LIBRARY_PATH");
        return false;
    }
    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){locked.rlim_max, locked.rlim_max});
    libfabric.version = MIN(version(), (uint32_t)FI_VERSION(1, 20));
    return true;
}
