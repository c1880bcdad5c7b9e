/* Asks the driver and sysfs where one GPU sits, and which GPU links leave it. */
#pragma once

#include <stdint.h>

#include "libclient/runtime/runtime.h"

enum { GPU_MAX_NEIGHBOURS = 64, GPU_PCI_PATH_BYTES = 256 };

/* Plain data, which a rank sends to its local peers. What could not be found out is zeros. */
struct gpu_probe {
    unsigned char uuid[DEVICE_UUID_BYTES];
    char
        pci_path[GPU_PCI_PATH_BYTES]; /* from its root complex down: "pci0000:00/0000:00:01.1/0000:01:00.0" */
    int32_t numa_node;                /* as sysfs gives it; valid with `pci_path` */
    uint32_t switch_links;            /* NVLinks that end at an NVSwitch */
    uint64_t id;                      /* by which other GPUs name it as a neighbour */
    uint32_t neighbour_count;
    struct gpu_neighbour {
        uint64_t id;
        bool direct; /* or else xGMI reaches it through other GPUs */
    } neighbours[GPU_MAX_NEIGHBOURS];
};

/* Cannot fail. On CUDA it loads NVML, which can be slow. `sysfs` is "/sys" except in tests. */
void gpu_probe(const struct device *device, const char *sysfs, struct gpu_probe *probe);
