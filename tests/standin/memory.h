/* Device memory: physical allocations, which are memfds, and their mappings in this process. */
#pragma once

#include "tests/standin/work.h"

enum { ON_HOST = -1 };

struct ihipMemGenericAllocationHandle {
    int fd;
    off_t offset; /* not 0 in a pool */
    size_t size;
    int physical; /* its device, or ON_HOST */
    hipMemAllocationProp properties;
    bool imported;
    unsigned handles, mappings;
};

typedef struct ihipMemGenericAllocationHandle allocation_t;

enum mapping_kind {
    MAPPING_LEGACY,
    MAPPING_OPENED, /* through a legacy IPC handle */
    MAPPING_VMM,
    MAPPING_HOST,       /* from hipHostMalloc() */
    MAPPING_REGISTERED, /* as the host addresses it */
    MAPPING_ALIAS,      /* the same, as devices do */
};

struct mapping {
    char *base;
    size_t size;
    enum mapping_kind kind;
    int device;
    uint32_t granted; /* a bit for each ordinal */
    uint32_t id;
    allocation_t *allocation;
    struct mapping *alias;
};

/* These start with one handle. The first gives NULL if the device is full. The second takes the descriptor.
 */
allocation_t *allocation_new(size_t size, int physical);
allocation_t *allocation_import(int fd);
/* Opens the file at `path` as a descriptor that stands for that part of it. */
int allocation_open(const char *path, off_t offset, size_t size);
/* After a handle or a mapping has gone. */
void allocation_settle(allocation_t *allocation);

struct mapping *mapping_add(struct mapping mapping);
/* Any mapping that overlaps the range. */
struct mapping *mapping_find(const void *address, size_t size);
/* Leaves the addresses to the caller. */
void mapping_remove(struct mapping *mapping);
