/* How far RDMA devices are from a GPU, and which of them a rank takes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/settings.h"

enum { MAX_CANDIDATES = 256, CARD_NAME_BYTES = 64 };

struct candidate {
    const char *device;
    uint32_t megabits;
    bool ethernet;
};

/*
 * Returns the index of the best of one or more ports. Among those with the fastest port's link layer, that is
 * the nearest to the GPU, and then the fastest. Ties go round-robin to GPUs in PCI order, or without a GPU to
 * local ranks, and then `shift` places on. A `backup` is the best of the others, if any. `sysfs` is "/sys"
 * except in tests.
 */
size_t candidate_choose(const char *sysfs, const struct candidate *candidates, size_t count,
                        const char *bus_id, uint32_t local_rank, uint32_t shift, bool backup);

/* The path between a device and a GPU, or PATH_LEVEL_NONE if sysfs does not tell, as in many guests. */
enum path_level device_gpu_path(const char *sysfs, const char *device, const char *bus_id);

/* Gives a name that is the same for the devices of one card: its PCI address without the function. */
void device_card(const char *sysfs, const char *device, char card[CARD_NAME_BYTES]);
