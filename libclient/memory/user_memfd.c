/* Finds the memfd behind a mapping that the application made, through /proc/self. */
#include <dirent.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "ipc/hash.h"
#include "libclient/memory/segment.h"

enum { HINTS = 1024 };

/* A line of /proc/self/maps. */
struct vma {
    uint64_t start, end, offset, inode;
    dev_t device;
    bool shared, writable, memfd;
};

static bool path_is_memfd(const char *path)
{
    return strncmp(path, "/memfd:", strlen("/memfd:")) == 0;
}

/* "start-end perms offset major:minor inode path", of which the first two have been read. */
static void area_parse_rest(char *text, struct vma *area)
{
    area->writable = strncmp(text, " rw", 3) == 0;
    area->shared = text[4] == 's';
    area->offset = strtoull(text + 5, &text, 16);
    unsigned major = (unsigned)strtoul(text, &text, 16), minor = (unsigned)strtoul(text + 1, &text, 16);
    area->device = makedev(major, minor);
    area->inode = strtoull(text, &text, 10);
    area->memfd = path_is_memfd(text + strspn(text, " "));
}

static bool area_scan(FILE *maps, uint64_t address, struct vma *area)
{
    char *line = NULL, *rest = NULL;
    size_t capacity = 0;
    while (area->end <= address && getline(&line, &capacity, maps) > 0) {
        area->start = strtoull(line, &rest, 16);
        area->end = strtoull(rest + 1, &rest, 16);
    }
    bool found = rest && area->start <= address && address < area->end;
    if (found)
        area_parse_rest(rest, area);
    free(line);
    return found;
}

/* PROCMAP_QUERY, from Linux 6.11: its cost does not grow with the number of mappings, as a scan's does. */
static bool area_query(FILE *maps, uint64_t address, struct vma *area)
{
    enum { READ_WRITE = 3, SHARED = 8 };
    char name[256] = "";
    struct {
        uint64_t size, query_flags, address, start, end, flags, page_size, offset, inode;
        uint32_t major, minor, name_size, build_id_size;
        uint64_t name, build_id;
    } query = {.size = sizeof query, .address = address, .name_size = sizeof name, .name = (uintptr_t)name};
    if (ioctl(fileno(maps), _IOWR('f', 17, query), &query) != 0)
        return false;
    *area = (struct vma){
        .start = query.start,
        .end = query.end,
        .offset = query.offset,
        .inode = query.inode,
        .device = makedev(query.major, query.minor),
        .shared = query.flags & SHARED,
        .writable = (query.flags & READ_WRITE) == READ_WRITE,
        .memfd = path_is_memfd(name),
    };
    return true;
}

static bool area_find(uint64_t address, struct vma *area)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return cause_from_errno("opening /proc/self/maps");
    bool found = area_query(maps, address, area) || area_scan(maps, address, area);
    fclose(maps);
    return found || cause_set(ncclInvalidArgument, "nothing is mapped at %p", (void *)address);
}

static bool descriptor_fits(int fd, const struct vma *area, struct stat *file)
{
    return fstat(fd, file) == 0 && file->st_ino == area->inode && file->st_dev == area->device &&
           (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
}

static bool descriptor_find(const struct vma *area, int *fd, struct stat *file)
{
    static atomic_int hints[HINTS];
    atomic_int *hint = &hints[area->inode % HINTS];
    bool found = descriptor_fits(*fd = atomic_load(hint), area, file);
    if (found)
        return true;
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return cause_from_errno("opening /proc/self/fd");
    for (const struct dirent *entry; !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.' &&
                descriptor_fits(*fd = (int)strtol(entry->d_name, NULL, 10), area, file);
    closedir(folder);
    if (!found)
        return cause_set(ncclInvalidArgument, "its memfd is no longer open in this process");
    atomic_store(hint, *fd);
    return true;
}

static bool descriptor_seal(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (!(seals & F_SEAL_SHRINK) && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0))
        return cause_set(ncclInvalidArgument, "its memfd cannot be sealed: make it with MFD_ALLOW_SEALING");
    return true;
}

/*
 * No other file has this inode while the daemon or a peer holds this one, so the serial can be computed and
 * need not be remembered.
 */
static uint64_t area_serial(const struct vma *area)
{
    uint64_t file = hash_word(hash_word(0, area->device), area->inode);
    return SERIAL_OF_FILE(hash_word(hash_word(file, area->offset), area->end - area->start));
}

/* The same for every part of a mapping, however the kernel has split or merged it since. Never 0. */
static uint64_t area_identity(const struct vma *area)
{
    return hash_word(hash_word(hash_word(0, area->device), area->inode), area->offset - area->start) | 1;
}

bool user_file_unchanged(uint64_t identity, uint64_t begin, uint64_t end)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    struct vma area = {0};
    while (begin < end && (area_query(maps, begin, &area) || area_scan(maps, begin, &area)) && area.shared &&
           area_identity(&area) == identity)
        begin = area.end;
    fclose(maps);
    return begin >= end;
}

bool user_file_find(const void *address, struct segment *segment, const char **kind)
{
    struct vma area = {0};
    struct stat file = {0};
    int fd;
    *kind = "private";
    if (!area_find((uintptr_t)address, &area))
        return false;
    if (!area.shared)
        return cause_set(ncclInvalidArgument, "it is private to this process: allocate it with ncclMemAlloc");
    *kind = area.memfd ? "memfd" : "shared";
    if (!area.memfd)
        return cause_set(ncclInvalidArgument, "it is a shared mapping, but not of a memfd");
    if (!area.writable)
        return cause_set(ncclInvalidArgument, "it is not mapped for reading and writing");
    if (!descriptor_find(&area, &fd, &file) || !descriptor_seal(fd))
        return false;

    /* A mapping may be longer than its file. */
    uint64_t file_end = size_round_up((size_t)file.st_size, (size_t)getpagesize());
    if (area.offset + ((uintptr_t)address - area.start) >= file_end)
        return cause_set(ncclInvalidArgument, "it reaches beyond the end of its memfd");
    if (area.end - area.start > file_end - area.offset)
        area.end = area.start + file_end - area.offset;
    *segment = (struct segment){
        .type = SEGMENT_FILE,
        .base = (char *)area.start,
        .size = area.end - area.start,
        .serial = area_serial(&area),
        .fd = fd,
        .offset = area.offset,
        .identity = area_identity(&area),
    };
    return true;
}
