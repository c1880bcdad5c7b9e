/* Two ranks that hand each other segments over a socket, as the daemon would, on any back end. */
#pragma once

#include "libclient/memory/mapping.h"
#include "libclient/memory/range.h"
#include "libclient/memory/shared_alloc.h"
#include "tests/support/device.h"
#include "tests/support/job.h"

#define OK(call) CHECKF((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))
#define DEVICE_OK(call) CHECKF(call, "%s: %s", #call, device_error())

enum { MIB = 1 << 20, OWNER = 0, PEER = 1, MAX_LIST_SEGMENTS = 8 };

/* Segments on their way to a peer, and the part of them that is of interest. */
struct segment_list {
    uint64_t base, offset;
    size_t count;
    struct shared_segment segments[MAX_LIST_SEGMENTS];
};

/* These give each rank a GPU of its own if there are enough. */
void pair_run(void (*body)(struct rank *rank, struct device *device), bool threads);
void solo_run(void (*body)(struct rank *rank, struct device *device));

struct segment_list segment_list_of_block(struct shared_alloc *block);
struct segment_list segment_list_of_range(struct device *device, const void *address, size_t size);

/* Sending closes the list's descriptors. */
void segment_list_send(struct rank *rank, struct segment_list list);
struct segment_list segment_list_receive(struct rank *rank);
void segment_list_close(const struct segment_list *list);

/* Gives the address of the part of interest. */
struct mapping *segment_list_map(struct device *device, const struct segment_list *list, char **address);

/* Bytes that differ by seed and position. Seed 0 is all zeros. */
void pattern_write(void *memory, size_t size, unsigned seed);
void pattern_check(const void *memory, size_t size, unsigned seed);

uint64_t serial_at(struct device *device, const void *address);

/* Fails unless the range cannot be shared, with that kind and a reason that contains `why`. */
void unshareable_check(struct device *device, const void *address, size_t size, const char *kind,
                       const char *why);

/* A range of `count` segments of the smallest size, of which those in `host_mask` are in host memory. */
struct device_range segments_create(int count, unsigned host_mask);

/* These skip the test, with the reason, on the other kind of back end. */
void needs_gpu(void);
void needs_host(void);
