/*
 * What kernels know of a window. On a GPU the application's handle is the address of a copy in device memory,
 * below a count of that address's uses, so that no value is given out twice.
 */
#pragma once

#include "kernels/include/nccl_device/ferry_layout.h"

struct device;

struct record {
    void *value; /* the application's handle */
    struct ncclWindow_vidmem contents;
    uint64_t sizes[FERRY_NODE_RANKS]; /* by rank of the LSA team */
    int ranks;                        /* of the communicator */

    struct device *device;
    struct record *next; /* its owner's, until record_free() */
};

/* Sets device memory aside for the first windows. It stays for the life of the process. */
ncclResult_t records_prepare(struct device *device);

/* `serial` is its value on `host`. */
ncclResult_t record_new(struct device *device, void *serial, struct record **record);

/* Lets kernels and record_read() find what has been filled in. */
ncclResult_t record_publish(struct record *record);

/* Copies the record of any window of the process. False if `value` is none. */
bool record_read(const void *value, struct record *copy);

/* After this, only kernels that are running may read it. These two take NULL. */
void record_hide(const struct record *record);
void record_free(struct record *record);
