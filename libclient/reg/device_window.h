/*
 * A window as kernels see it. On a GPU the application's handle is the address of a copy in device memory.
 * Its high bits count that address's uses, so that no value is given out twice.
 */
#pragma once

#include "kernels/include/nccl_device/ferry_layout.h"

struct device;

struct device_window {
    void *value; /* the application's handle */
    struct ncclWindow_vidmem contents;
    uint64_t sizes[FERRY_NODE_RANKS]; /* by rank of the LSA team */
    int ranks;                        /* of the communicator */

    struct device *device;
    struct device_window *next; /* for its owner's use, until device_window_free() */
};

/* Sets device memory aside for the first windows. It stays for the life of the process. */
ncclResult_t device_windows_prepare(struct device *device);

/* `serial` is its value on `host`. */
ncclResult_t device_window_new(struct device *device, void *serial, struct device_window **window);

/* Lets kernels and device_window_read() find what has been filled in. */
ncclResult_t device_window_publish(struct device_window *window);

/* Copies the published window that has this handle. Returns false if there is none. */
bool device_window_read(const void *value, struct device_window *copy);

/* After this, only kernels that are running may read it. These two take NULL. */
void device_window_unpublish(const struct device_window *window);
void device_window_free(struct device_window *window);
