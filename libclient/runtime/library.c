/* Opens a GPU runtime. A framework may bring its own copy, and only that one knows its streams and memory. */
#include "libclient/runtime/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "libclient/runtime/cause.h"

const struct gpu_library library_hip = {
    .stem = "libamdhip64",
    .files = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"},
    .count = "hipGetDeviceCount",
    .forget = "hipGetLastError",
};

const struct gpu_library library_cuda = {
    .stem = "libcuda.so", .files = {"libcuda.so.1"}, .init = "cuInit", .count = "cuDeviceGetCount"};

/* The errors that say there is no GPU. HIP and CUDA number them alike. */
enum { ERROR_STUB_LIBRARY = 34, ERROR_NO_DRIVER = 35, ERROR_NO_DEVICE = 100, ERROR_INVALID_DEVICE = 101 };

struct search {
    const char *stem;
    char path[PATH_MAX];
};

static int library_match(struct dl_phdr_info *library, size_t size, void *context)
{
    struct search *search = context;
    (void)size;
    if (strncmp(basename(library->dlpi_name), search->stem, strlen(search->stem)) != 0)
        return 0;
    snprintf(search->path, sizeof search->path, "%s", library->dlpi_name);
    return 1;
}

bool library_is_loaded(const struct gpu_library *library)
{
    return dl_iterate_phdr(library_match, &(struct search){.stem = library->stem});
}

static void *library_open(const struct gpu_library *library)
{
    struct search search = {.stem = library->stem};
    void *handle = NULL;
    if (dl_iterate_phdr(library_match, &search))
        handle = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; !handle && library->files[i]; i++) {
        handle = dlopen(library->files[i], RTLD_NOW | RTLD_LOCAL);
        if (!handle && i == 0)
            cause_set(ncclSystemError, "%s", dlerror());
    }
    return handle;
}

bool library_bind(const struct gpu_library *library, const struct library_symbol *symbols)
{
    void *handle = library_open(library);
    if (!handle)
        return false;
    for (; symbols->name; symbols++) {
        void *function = dlsym(handle, symbols->name);
        if (!function)
            return cause_set(ncclSystemError, "%s is too old: it lacks %s", library->stem, symbols->name);
        memcpy(symbols->slot, (void *)&function, sizeof function);
    }
    return true;
}

enum gpu_presence library_find_gpus(const struct gpu_library *library, int *detail)
{
    int (*init)(unsigned flags) = NULL, (*count)(int *devices) = NULL, (*forget)(void) = NULL;
    int devices = 0;

    if (!library_bind(library, (struct library_symbol[]){{library->count, (void *)&count}, {0}}) || !count)
        return GPU_NO_RUNTIME;
    library_bind(library, (struct library_symbol[]){{library->init, (void *)&init}, {0}});
    library_bind(library, (struct library_symbol[]){{library->forget, (void *)&forget}, {0}});

    int error = init ? init(0) : 0;
    if (!error)
        error = count(&devices);
    if (error && forget)
        forget();
    *detail = error ? error : devices;
    if (!error)
        return devices > 0 ? GPU_PRESENT : GPU_NO_DEVICE;
    return error == ERROR_STUB_LIBRARY || error == ERROR_NO_DRIVER || error == ERROR_NO_DEVICE ||
                   error == ERROR_INVALID_DEVICE
               ? GPU_NO_DEVICE
               : GPU_RUNTIME_FAILS;
}
