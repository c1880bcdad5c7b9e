/* Makes, pins and drops shared mappings. */
#include "libclient/comm/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libclient/error.h"
#include "libclient/memory/block.h"

/* A multiple of every size of page. */
enum { GRANULE = 64 << 10 };

ncclResult_t pages_make(struct pages *pages, const char *name, size_t size, int *made)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *address = MAP_FAILED;

    size = (size + GRANULE - 1) / GRANULE * GRANULE;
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

ncclResult_t pages_share(struct device *device, struct pages *pages)
{
    return pages_pin(device, pages->address, pages->size, &pages->device_address);
}

void pages_drop(struct device *device, const struct pages *pages)
{
    if (pages->device_address)
        pages_release(device, pages->address, pages->size);
    else if (pages->address)
        munmap(pages->address, pages->size);
}
