/* Makes, pins and frees the pages that a rank shares with its daemon. */
#include "libclient/reg/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libclient/memory/segment.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/runtime/error.h"

/* A multiple of every size of page. */
enum { GRANULE = 64 << 10 };

ncclResult_t pages_make(struct pages *pages, const char *name, size_t size, int *made)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *address = MAP_FAILED;

    size = size_round_up(size, GRANULE);
    if (fd >= 0 && ftruncate(fd, (off_t)size) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
        address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (address == MAP_FAILED) {
        ncclResult_t result = error_from_errno("cannot make %zu bytes of shared memory for %s", size, name);
        if (fd >= 0)
            close(fd);
        return result;
    }
    *pages = (struct pages){.address = address, .size = size};
    *made = fd;
    return ncclSuccess;
}

ncclResult_t pages_map(struct pages *pages, int fd, size_t size)
{
    size = size_round_up(size, GRANULE);

    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (address == MAP_FAILED)
        return error_from_errno("cannot map %zu bytes of another rank's shared memory", size);
    *pages = (struct pages){.address = address, .size = size};
    return ncclSuccess;
}

ncclResult_t pages_share(struct device *device, struct pages *pages)
{
    return pages_pin(device, pages->address, pages->size, &pages->device_address);
}

/* Closes the descriptor. After a success it sets *pages, and after a failure it frees them. */
static ncclResult_t pages_finish(ncclResult_t result, struct device *device, const struct pages *made, int fd,
                                 struct pages *pages)
{
    close(fd);
    if (result == ncclSuccess)
        *pages = *made;
    else
        pages_drop(device, made);
    return result;
}

ncclResult_t pages_open_key(struct member *member, struct device *device, uint32_t key, const char *name,
                            size_t size, struct pages *pages)
{
    struct pages made = {0};
    int fd = -1;

    TRY(pages_make(&made, name, size, &fd));
    struct net_key_params params = {
        .key = key,
        .kind = MEMORY_HOST,
        .address = made.address,
        .size = made.size,
        .base = (uintptr_t)made.address,
        .segments = &(struct segment_info){serial_next(), made.size},
        .segment_count = 1,
        .export_segment = memfd_export,
        .context = &fd,
    };
    ncclResult_t result = pages_share(device, &made);
    if (result == ncclSuccess)
        result = net_key_add(member, &params);
    return pages_finish(result, device, &made, fd, pages);
}

ncclResult_t pages_open_queue(struct member *member, struct device *device, struct pages *pages,
                              struct net_queue **queue)
{
    struct pages made = {0};
    int fd = -1;

    TRY(pages_make(&made, "ferry-queue", QUEUE_BYTES, &fd));
    ncclResult_t result = pages_share(device, &made);
    if (result == ncclSuccess)
        result = queue_open(member, fd, made.address, device->is_gpu, queue);
    return pages_finish(result, device, &made, fd, pages);
}

void pages_drop(struct device *device, const struct pages *pages)
{
    if (pages->device_address)
        pages_release(device, pages->address, pages->size);
    else if (pages->address)
        munmap(pages->address, pages->size);
}
