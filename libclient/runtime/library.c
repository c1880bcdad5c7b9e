/* Opens a GPU runtime. A framework may bring its own copy, and only that one knows its streams and memory. */
#include "libclient/runtime/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "libclient/runtime/fault.h"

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

static void *library_open(const char *stem, const char *const *files)
{
    struct search search = {.stem = stem};
    void *library = NULL;
    if (dl_iterate_phdr(library_match, &search))
        library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; !library && files[i]; i++) {
        library = dlopen(files[i], RTLD_NOW | RTLD_LOCAL);
        if (!library && i == 0)
            fault_set(ncclSystemError, "%s", dlerror());
    }
    return library;
}

bool library_bind(const char *stem, const char *const *files, const struct library_symbol *symbols)
{
    void *library = library_open(stem, files);
    if (!library)
        return false;
    for (; symbols->name; symbols++) {
        void *function = dlsym(library, symbols->name);
        if (!function)
            return fault_set(ncclSystemError, "%s is too old: it lacks %s", stem, symbols->name);
        memcpy(symbols->slot, (void *)&function, sizeof function);
    }
    return true;
}
