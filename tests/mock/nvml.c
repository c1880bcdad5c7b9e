/*
 * NVML for GPUs at the buses 0x10, 0x20 and so on. MOCK_NVLINKS has a word for each GPU, with a character for
 * each of its links: the digit of the GPU at the far end, `s` for an NVSwitch that is not on the PCI bus, or
 * `x` for a link to GPU 0 that is down. Unset, the driver is not loaded.
 */
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
enum { REMOTE_GPU = 0, REMOTE_SWITCH = 2, PCI_INFO_WORDS = 17, PCI_INFO_BUS = 5 };

EXPORTED int nvmlInit_v2(void);
EXPORTED int nvmlShutdown(void);
EXPORTED int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const char **gpu);
EXPORTED int nvmlDeviceGetNvLinkState(const char *gpu, unsigned link, int *active);
EXPORTED int nvmlDeviceGetNvLinkRemoteDeviceType(const char *gpu, unsigned link, int *type);
EXPORTED int nvmlDeviceGetNvLinkRemotePciInfo_v2(const char *gpu, unsigned link, unsigned *info);

int nvmlInit_v2(void)
{
    return getenv("MOCK_NVLINKS") ? SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void)
{
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const char **gpu)
{
    const char *word = getenv("MOCK_NVLINKS");

    for (long left = strtol(bus_id + strlen("0000:"), NULL, 16) / 0x10; word && left > 1; left--)
        word = strchr(word, ' ') ? strchr(word, ' ') + 1 : NULL;
    *gpu = word;
    return word ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetNvLinkState(const char *gpu, unsigned link, int *active)
{
    if (link >= strcspn(gpu, " "))
        return INVALID_ARGUMENT;
    *active = gpu[link] != 'x';
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const char *gpu, unsigned link, int *type)
{
    if (link >= strcspn(gpu, " "))
        return INVALID_ARGUMENT;
    *type = gpu[link] == 's' ? REMOTE_SWITCH : REMOTE_GPU;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const char *gpu, unsigned link, unsigned *info)
{
    if (gpu[link] == 's')
        return NOT_SUPPORTED;
    memset(info, 0, PCI_INFO_WORDS * sizeof *info);
    info[PCI_INFO_BUS] = gpu[link] == 'x' ? 0x10 : 0x10 * (unsigned)(gpu[link] - '0' + 1);
    return SUCCESS;
}
