/* Makes the files and links of a sysfs tree in the sandbox. */
#include "tests/support/sysfs.h"

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void parents_make(const char *path)
{
    struct path full = sandbox_path(path);
    for (char *slash = full.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(full.text, 0700);
    }
}

void sysfs_link(const char *path, const char *target)
{
    parents_make(path);
    CHECK(!symlink(sandbox_path(target).text, sandbox_path(path).text));
}

void sysfs_write(const char *folder, const char *name, const char *format, ...)
{
    char path[512];
    va_list arguments;

    snprintf(path, sizeof path, "%s/%s", folder, name);
    parents_make(path);
    FILE *file = fopen(sandbox_path(path).text, "w");
    CHECK(file);
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fclose(file);
}

void sysfs_add_pci(const char *place, int socket)
{
    char folder[256], link[256];

    snprintf(folder, sizeof folder, "devices/pci%s", place);
    sysfs_write(folder, "numa_node", "%d\n", socket);
    snprintf(link, sizeof link, "bus/pci/devices%s", strrchr(place, '/'));
    sysfs_link(link, folder);
}
