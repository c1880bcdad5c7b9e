/* PCI devices in sysfs. `sysfs` is "/sys" except in tests. */
#pragma once

#include <limits.h>
#include <stdbool.h>

struct pci_address {
    unsigned domain, bus, device, function;
};

/* Reads a bus id such as "0000:3B:00.0". It may be untrusted, as only its numbers are kept. */
bool pci_address_parse(const char *bus_id, struct pci_address *address);

/* The device's real path, which lists the bridges above it: /sys/devices/pci0000:00/0000:00:01.1/... */
bool pci_device_path(const char *sysfs, struct pci_address address, char path[PATH_MAX]);

/* The number in the file `name` of a device's folder, or -1. */
long pci_attribute(const char *folder, const char *name);
