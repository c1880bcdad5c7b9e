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
static void vma_parse_rest(char *text, struct vma *vma)
{
    vma->writable = strncmp(text, " rw", 3) == 0;
    vma->shared = text[4] == 's';
    vma->offset = strtoull(text + 5, &text, 16);
    unsigned major = (unsigned)strtoul(text, &text, 16), minor = (unsigned)strtoul(text + 1, &text, 16);
    vma->device = makedev(major, minor);
    vma->inode = strtoull(text, &text, 10);
    vma->memfd = path_is_memfd(text + strspn(text, " "));
}

static bool vma_scan(FILE *maps, uint64_t address, struct vma *vma)
{
    char *line = NULL, *rest = NULL;
    size_t capacity = 0;
    while (vma->end <= address && getline(&line, &capacity, maps) > 0) {
        vma->start = strtoull(line, &rest, 16);
        vma->end = strtoull(rest + 1, &rest, 16);
    }
    bool found = rest && vma->start <= address && address < vma->end;
    if (found)
        vma_parse_rest(rest, vma);
    free(line);
    return found;
}

/* PROCMAP_QUERY, from Linux 6.11: its cost does not grow with the number of mappings, as a scan's does. */
static bool vma_query(FILE *maps, uint64_t address, struct vma *vma)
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
    *vma = (struct vma){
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

static bool vma_find(uint64_t address, struct vma *vma)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return cause_from_errno("opening /proc/self/maps");
    bool found = vma_query(maps, address, vma) || vma_scan(maps, address, vma);
    fclose(maps);
    return found || cause_set(ncclInvalidArgument, "nothing is mapped at %p", (void *)address);
}

static bool descriptor_matches(int fd, const struct vma *vma, struct stat *file)
{
    return fstat(fd, file) == 0 && file->st_ino == vma->inode && file->st_dev == vma->device &&
           (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
}

static bool descriptor_find(const struct vma *vma, int *fd, struct stat *file)
{
    static atomic_int hints[HINTS];
    atomic_int *hint = &hints[vma->inode % HINTS];
    bool found = descriptor_matches(*fd = atomic_load(hint), vma, file);
    if (found)
        return true;
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return cause_from_errno("opening /proc/self/fd");
    for (const struct dirent *entry; !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.' &&
                descriptor_matches(*fd = (int)strtol(entry->d_name, NULL, 10), vma, file);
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
static uint64_t vma_serial(const struct vma *vma)
{
    uint64_t file = hash_word(hash_word(0, vma->device), vma->inode);
    return SERIAL_OF_FILE(hash_word(hash_word(file, vma->offset), vma->end - vma->start));
}

/* The same for every part of a mapping, however the kernel has split or merged it since. Never 0. */
static uint64_t vma_identity(const struct vma *vma)
{
    return hash_word(hash_word(hash_word(0, vma->device), vma->inode), vma->offset - vma->start) | 1;
}

bool user_memfd_unchanged(uint64_t identity, uint64_t begin, uint64_t end)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    struct vma vma = {0};
    while (begin < end && (vma_query(maps, begin, &vma) || vma_scan(maps, begin, &vma)) && vma.shared &&
           vma_identity(&vma) == identity)
        begin = vma.end;
    fclose(maps);
    return begin >= end;
}

bool user_memfd_find(const void *address, struct segment *segment, const char **kind)
{
    struct vma vma = {0};
    struct stat file = {0};
    int fd;
    *kind = "private";
    if (!vma_find((uintptr_t)address, &vma))
        return false;
    if (!vma.shared)
        return cause_set(ncclInvalidArgument, "it is private to this process: allocate it with ncclMemAlloc");
    *kind = vma.memfd ? "memfd" : "shared";
    if (!vma.memfd)
        return cause_set(ncclInvalidArgument, "it is a shared mapping, but not of a memfd");
    if (!vma.writable)
        return cause_set(ncclInvalidArgument, "it is not mapped for reading and writing");
    if (!descriptor_find(&vma, &fd, &file) || !descriptor_seal(fd))
        return false;

    /* A mapping may be longer than its file. */
    uint64_t file_end = size_round_up((size_t)file.st_size, (size_t)getpagesize());
    if (vma.offset + ((uintptr_t)address - vma.start) >= file_end)
        return cause_set(ncclInvalidArgument, "it reaches beyond the end of its memfd");
    if (vma.end - vma.start > file_end - vma.offset)
        vma.end = vma.start + file_end - vma.offset;
    *segment = (struct segment){
        .type = SEGMENT_FILE,
        .base = (char *)vma.start,
        .size = vma.end - vma.start,
        .serial = vma_serial(&vma),
        .fd = fd,
        .offset = vma.offset,
        .identity = vma_identity(&vma),
    };
    return true;
}
