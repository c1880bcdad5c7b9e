/* Fills the table of device calls with plain memory, work done at once, and memfds for segments.
 * Error codes are errno values. */
#include "tests/support/device_calls.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define UNUSED __attribute__((unused))

static _Thread_local int current = -1;

static const char *host_error_name(int code)
{
    return code == ENOTSUP ? "the host back end has no graphs" : strerror(code);
}

static int host_init(UNUSED unsigned flags)
{
    return 0;
}

static int host_count(int *count)
{
    *count = 1;
    return 0;
}

static int host_set(int index)
{
    current = index;
    return 0;
}

static int host_get(int *index)
{
    *index = current;
    return 0;
}

static int host_clear(void)
{
    return host_set(-1);
}

/* Copies what follows the colon on the first line of a /proc file that starts with `key`. */
static int proc_read(const char *path, const char *key, char *value, size_t capacity)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return errno;
    char line[256];
    const char *colon = NULL;
    while (!colon && fgets(line, sizeof(line), file))
        colon = strncmp(line, key, strlen(key)) ? NULL : strchr(line, ':');
    fclose(file);
    if (!colon)
        return ENOENT;
    const char *text = colon + 1 + strspn(colon + 1, " \t");
    snprintf(value, capacity, "%.*s", (int)strcspn(text, "\n"), text);
    return 0;
}

static int host_name(char *name, int capacity, UNUSED int index)
{
    if (proc_read("/proc/cpuinfo", "model name", name, (size_t)capacity))
        snprintf(name, (size_t)capacity, "CPU");
    return 0;
}

static int host_memory_info(size_t *available, size_t *total)
{
    char kibibytes[32] = "";
    int code = proc_read("/proc/meminfo", "MemAvailable", kibibytes, sizeof(kibibytes));
    *available = strtoull(kibibytes, NULL, 10) * 1024;
    *total = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
    return code;
}

static int host_synchronize(void)
{
    return 0;
}

static int host_alloc(void **memory, size_t size)
{
    return posix_memalign(memory, 256, size);
}

static int host_pinned_alloc(void **memory, size_t size, UNUSED unsigned flags)
{
    return host_alloc(memory, size);
}

static int host_release(void *memory)
{
    free(memory);
    return 0;
}

static int host_copy(void *to, const void *from, size_t size, UNUSED void *stream)
{
    memcpy(to, from, size);
    return 0;
}

static int host_fill(void *to, unsigned char byte, size_t size, UNUSED void *stream)
{
    memset(to, byte, size);
    return 0;
}

static int host_stream_create(void **stream, UNUSED unsigned flags)
{
    *stream = NULL;
    return 0;
}

static int host_done(UNUSED void *stream_or_event)
{
    return 0;
}

static int host_wait_event(UNUSED void *stream, UNUSED void *event, UNUSED unsigned flags)
{
    return 0;
}

static int host_capture_begin(UNUSED void *stream, UNUSED int mode)
{
    return ENOTSUP;
}

static int host_capture_end(UNUSED void *stream, UNUSED void **graph)
{
    return ENOTSUP;
}

static int host_event_create(void **event, UNUSED unsigned flags)
{
    *event = calloc(1, sizeof(struct timespec));
    return *event ? 0 : ENOMEM;
}

static int host_event_record(void *event, UNUSED void *stream)
{
    return clock_gettime(CLOCK_MONOTONIC, event) ? errno : 0;
}

static int host_event_elapsed(float *milliseconds, void *start, void *end)
{
    const struct timespec *from = start, *to = end;
    *milliseconds =
        (float)((double)(to->tv_sec - from->tv_sec) * 1e3 + (double)(to->tv_nsec - from->tv_nsec) / 1e6);
    return 0;
}

static int host_granularity(size_t *bytes, UNUSED const struct device_allocation *allocation,
                            UNUSED int option)
{
    *bytes = (size_t)getpagesize();
    return 0;
}

static int host_address_reserve(void **base, size_t size, UNUSED size_t alignment, void *hint,
                                UNUSED unsigned long long flags)
{
    void *address = mmap(hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED)
        return errno;
    *base = address;
    return 0;
}

static int host_address_free(void *base, size_t size)
{
    return munmap(base, size) ? errno : 0;
}

static int host_segment_create(unsigned long long *handle, size_t size,
                               UNUSED const struct device_allocation *allocation,
                               UNUSED unsigned long long flags)
{
    int fd = memfd_create("test-segment", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return errno;
    if (ftruncate(fd, (off_t)size)) {
        int code = errno;
        close(fd);
        return code;
    }
    *handle = (unsigned long long)fd;
    return 0;
}

static int host_segment_release(unsigned long long handle)
{
    return close((int)handle) ? errno : 0;
}

static int host_map(void *address, size_t size, size_t offset, unsigned long long handle,
                    UNUSED unsigned long long flags)
{
    void *mapped = mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)handle, (off_t)offset);
    return mapped == MAP_FAILED ? errno : 0;
}

/* The addresses stay reserved. */
static int host_unmap(void *address, size_t size)
{
    void *mapped = mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return mapped == MAP_FAILED ? errno : 0;
}

static int host_set_access(void *address, size_t size, UNUSED const struct device_access *access,
                           UNUSED size_t count)
{
    return mprotect(address, size, PROT_READ | PROT_WRITE) ? errno : 0;
}

bool device_load_host(struct device_calls *calls)
{
    *calls = (struct device_calls){
        .error_name = host_error_name,
        .init = host_init,
        .count = host_count,
        .set = host_set,
        .get = host_get,
        .clear = host_clear,
        .name = host_name,
        .memory_info = host_memory_info,
        .synchronize = host_synchronize,
        .alloc = host_alloc,
        .release = host_release,
        .pinned_alloc = host_pinned_alloc,
        .pinned_release = host_release,
        .copy = host_copy,
        .fill = host_fill,
        .stream_create = host_stream_create,
        .stream_synchronize = host_done,
        .stream_query = host_done,
        .stream_wait_event = host_wait_event,
        .capture_begin = host_capture_begin,
        .capture_end = host_capture_end,
        .event_create = host_event_create,
        .event_destroy = host_release,
        .event_record = host_event_record,
        .event_synchronize = host_done,
        .event_elapsed = host_event_elapsed,
        .granularity = host_granularity,
        .address_reserve = host_address_reserve,
        .address_free = host_address_free,
        .segment_create = host_segment_create,
        .segment_release = host_segment_release,
        .map = host_map,
        .unmap = host_unmap,
        .set_access = host_set_access,
    };
    return true;
}
