/* Finds PCI devices in sysfs, and reads their attributes. */
#include "ipc/pci.h"

#include <stdio.h>
#include <stdlib.h>

bool pci_address_parse(const char *bus_id, struct pci_address *address)
{
    unsigned parts[4];

    for (int i = 0; i < 4; i++) {
        char *end;
        parts[i] = (unsigned)strtoul(bus_id, &end, 16);
        if (end == bus_id || *end != "::."[i])
            return false;
        bus_id = end + 1;
    }
    *address = (struct pci_address){parts[0], parts[1], parts[2], parts[3]};
    return true;
}

bool pci_device_path(const char *sysfs, struct pci_address address, char path[PATH_MAX])
{
    char link[PATH_MAX];

    snprintf(link, sizeof link, "%s/bus/pci/devices/%04x:%02x:%02x.%x", sysfs, address.domain, address.bus,
             address.device, address.function);
    return realpath(link, path);
}

long pci_attribute(const char *folder, const char *name)
{
    char path[PATH_MAX + 32], text[32];

    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    long value = fgets(text, sizeof text, file) ? strtol(text, NULL, 0) : -1;
    fclose(file);
    return value;
}
