/* Reads a GPU's place in the PCI tree from sysfs, its NVLinks from NVML, and its xGMI links from KFD. */
#include "libclient/topo/gpu_probe.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/log.h"
#include "ipc/pci.h"
#include "libclient/runtime/cause.h"
#include "libclient/runtime/library.h"

static void neighbour_add(struct gpu_probe *probe, uint64_t id, bool direct)
{
    for (uint32_t index = 0; index < probe->neighbour_count; index++)
        if (probe->neighbours[index].id == id)
            return;
    if (probe->neighbour_count < GPU_MAX_NEIGHBOURS) {
        probe->neighbours[probe->neighbour_count].id = id;
        probe->neighbours[probe->neighbour_count++].direct = direct;
    }
}

/* A partition of an AMD GPU may have a function number that
 * sysfs lacks, so this looks up function 0. */
static void pci_probe(const char *sysfs, struct pci_address address, struct gpu_probe *probe)
{
    char path[PATH_MAX];

    address.function = 0;
    if (!pci_device_path(sysfs, address, path))
        return;
    const char *devices = strstr(path, "/devices/"), *root = devices ? strstr(devices, "/pci") : NULL;
    if (root)
        snprintf(probe->pci_path, sizeof probe->pci_path, "%s", root + 1);
    probe->numa_node = (int32_t)pci_attribute(path, "numa_node");
}

/* NVLink. NVML's header is not part of every CUDA installation, so its few facts are repeated here. */

enum { NVML_MAX_LINKS = 36, NVML_REMOTE_GPU = 0, NVML_REMOTE_SWITCH = 2 };

struct nvml_pci_info {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

/* Each returns 0 on success. */
struct nvml {
    int (*init)(void), (*shutdown)(void);
    int (*find)(const char *bus_id, void **gpu);
    int (*link_state)(void *gpu, unsigned link, int *active);
    int (*remote_type)(void *gpu, unsigned link, int *type);
    int (*remote_pci)(void *gpu, unsigned link, struct nvml_pci_info *info);
};

static uint64_t nvlink_id(unsigned domain, unsigned bus, unsigned device)
{
    return ((uint64_t)domain << 16 | bus << 8 | device) + 1;
}

/* A guest may not see the switch on its PCI bus, so the type of the far end is asked first. */
static void nvlink_follow(const struct nvml *nvml, void *gpu, unsigned link, struct gpu_probe *probe)
{
    struct nvml_pci_info far;
    int active, type;

    if ((nvml->link_state(gpu, link, &active) == 0 && !active) || nvml->remote_type(gpu, link, &type) != 0)
        return;
    if (type == NVML_REMOTE_SWITCH)
        probe->switch_links++;
    else if (type == NVML_REMOTE_GPU && nvml->remote_pci(gpu, link, &far) == 0)
        neighbour_add(probe, nvlink_id(far.domain, far.bus, far.device), true);
}

static void nvlink_probe(const struct device *device, struct pci_address address, struct gpu_probe *probe)
{
    static const struct gpu_library library = {.stem = "libnvidia-ml.so", .files = {"libnvidia-ml.so.1"}};
    struct nvml nvml;
    const struct library_symbol symbols[] = {
        {"nvmlInit_v2", (void *)&nvml.init},
        {"nvmlShutdown", (void *)&nvml.shutdown},
        {"nvmlDeviceGetHandleByPciBusId_v2", (void *)&nvml.find},
        {"nvmlDeviceGetNvLinkState", (void *)&nvml.link_state},
        {"nvmlDeviceGetNvLinkRemoteDeviceType", (void *)&nvml.remote_type},
        {"nvmlDeviceGetNvLinkRemotePciInfo_v2", (void *)&nvml.remote_pci},
        {0},
    };
    void *gpu;

    probe->id = nvlink_id(address.domain, address.bus, address.device);
    if (!library_bind(&library, symbols)) {
        log_warn("cannot look for NVLinks, so Ferry assumes PCIe: %s", cause_text());
        return;
    }
    int error = nvml.init();
    if (!error) {
        error = nvml.find(device->bus_id, &gpu);
        for (unsigned link = 0; !error && link < NVML_MAX_LINKS; link++)
            nvlink_follow(&nvml, gpu, link, probe);
        nvml.shutdown();
    }
    if (error)
        log_warn("cannot look for NVLinks, so Ferry assumes PCIe: NVML gives error %d for the GPU at %s",
                 error, device->bus_id);
}

/* xGMI. KFD numbers the CPUs and GPUs of a machine as nodes, alike in every container. */

enum {
    KFD_LINK_XGMI = 11,
    KFD_HOP_WEIGHT = 15,
    KFD_PARTITION_HOP_WEIGHT = 41, /* one hop between partitions of two GPUs */
};

/* Reads a file of "name value" lines. A missing name gives 0, as do all on a node that a container may not
 * use. False if there is no such file. */
static bool properties_read(const char *path, const char *const names[3], unsigned long long values[3])
{
    char line[128];
    FILE *file = fopen(path, "re");

    if (!file)
        return false;
    memset(values, 0, 3 * sizeof *values);
    while (fgets(line, sizeof line, file)) {
        char *value = line;
        const char *name = strsep(&value, " ");
        for (int index = 0; value && index < 3; index++)
            if (strcmp(name, names[index]) == 0)
                values[index] = strtoull(value, NULL, 10);
    }
    fclose(file);
    return true;
}

#define KFD_NODE "%s/devices/virtual/kfd/kfd/topology/nodes/%d"

static int kfd_node_find(const char *sysfs, struct pci_address address)
{
    static const char *const names[] = {"simd_count", "domain", "location_id"};
    unsigned long long values[3];
    char path[PATH_MAX];

    for (int node = 0;; node++) {
        snprintf(path, sizeof path, KFD_NODE "/properties", sysfs, node);
        if (!properties_read(path, names, values))
            return -1;
        if (values[0] && values[1] == address.domain &&
            (values[2] & 0xffff) == (address.bus << 8 | address.device << 3 | address.function))
            return node;
    }
}

static void xgmi_probe(const char *sysfs, struct pci_address address, struct gpu_probe *probe)
{
    static const char *const names[] = {"type", "node_to", "weight"};
    unsigned long long values[3];
    char path[PATH_MAX];
    int node = kfd_node_find(sysfs, address);

    if (node < 0) {
        log_warn("cannot look for xGMI links, so Ferry assumes PCIe: " KFD_NODE " and the nodes after it do "
                 "not list this GPU",
                 sysfs, 0);
        return;
    }
    probe->id = (uint64_t)node + 1;
    for (int link = 0;; link++) {
        snprintf(path, sizeof path, KFD_NODE "/io_links/%d/properties", sysfs, node, link);
        if (!properties_read(path, names, values))
            return;
        bool direct = values[2] <= KFD_HOP_WEIGHT || values[2] == KFD_PARTITION_HOP_WEIGHT;
        if (values[0] == KFD_LINK_XGMI)
            neighbour_add(probe, values[1] + 1, direct);
    }
}

void gpu_probe(const struct device *device, const char *sysfs, struct gpu_probe *probe)
{
    struct pci_address address;

    memset(probe, 0, sizeof *probe);
    memcpy(probe->uuid, device->uuid, sizeof probe->uuid);
    if (!pci_address_parse(device->bus_id, &address))
        return;
    pci_probe(sysfs, address, probe);
    if (strcmp(device->backend, "cuda") == 0)
        nvlink_probe(device, address, probe);
    else
        xgmi_probe(sysfs, address, probe);
}
