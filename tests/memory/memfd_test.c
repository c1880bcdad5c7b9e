/* Mappings that the application made itself, on `host`. */
#include <criterion/criterion.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/memory/pair.h"

TestSuite(memfd, .timeout = 60);

static char file_name[250] = "application";

static int file_new(unsigned flags, size_t size)
{
    int fd = memfd_create(file_name, flags);
    CHECK(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    return fd;
}

static char *file_map(void *address, int fd, size_t offset, size_t size)
{
    char *memory = mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | (address ? MAP_FIXED : 0), fd,
                        (off_t)offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void refusals(struct rank *rank, struct device *device)
{
    (void)rank;
    unshareable_check(device, file_map(NULL, file_new(0, MIB), 0, MIB), MIB, "memfd", "MFD_ALLOW_SEALING");

    int fd = file_new(MFD_ALLOW_SEALING, MIB);
    char *memory = file_map(NULL, fd, 0, 2 * MIB);
    unshareable_check(device, memory, MIB + 1, "memfd", "beyond the end");
    CHECK(mprotect(memory, 4096, PROT_READ) == 0);
    unshareable_check(device, memory, 8, "memfd", "reading and writing");
    CHECK(serial_at(device, memory + 65536) != 0 && close(fd) == 0);
    unshareable_check(device, memory + 65536, 8, "memfd", "no longer open");

    memory = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    unshareable_check(device, memory, MIB, "shared", "not of a memfd");
}

Test(memfd, each_refusal_names_its_cause)
{
    needs_host();
    solo_run(refusals);
}

static void segment_limit(struct rank *rank, struct device *device)
{
    size_t page = (size_t)getpagesize(), size = (LIMIT_REGION_SEGMENTS + 1) * page;
    int fd = file_new(MFD_ALLOW_SEALING, size);
    char *memory = file_map(NULL, fd, 0, size);
    (void)rank;
    for (size_t at = 0; at < size; at += page)
        file_map(memory + at, fd, size - page - at, page);
    unshareable_check(device, memory, size, "memfd", "more than 512 segments");
}

Test(memfd, too_many_segments_are_staged)
{
    needs_host();
    solo_run(segment_limit);
}

static void replaced(struct rank *rank, struct device *device)
{
    int fd = file_new(MFD_ALLOW_SEALING, 3 * MIB);
    char *memory = file_map(NULL, fd, MIB, MIB), *address;
    uint64_t first = serial_at(device, memory);
    CHECK(fcntl(fd, F_GET_SEALS) & F_SEAL_SHRINK);
    CHECK(serial_at(device, memory + 5000) == first);
    CHECK(serial_at(device, file_map(memory, file_new(MFD_ALLOW_SEALING, 3 * MIB), MIB, MIB)) != first);
    CHECK(serial_at(device, file_map(memory, fd, 2 * MIB, MIB)) != first);

    pattern_write(memory, MIB, 1 + (unsigned)rank->index);
    segment_list_send(rank, segment_list_of_range(device, memory, MIB));
    struct segment_list list = segment_list_receive(rank);
    struct mapping *mapping = segment_list_map(device, &list, &address);
    pattern_check(address, MIB, 2 - (unsigned)rank->index);
    mapping_close(mapping);
}

Test(memfd, another_file_or_offset_is_another_segment)
{
    needs_host();
    pair_run(replaced, false);
}

/* The kernel's query has no room for this name, so the text of /proc/self/maps is read, as on old kernels. */
Test(memfd, the_longest_name_changes_nothing)
{
    needs_host();
    memset(file_name, 'n', sizeof file_name - 1);
    solo_run(refusals);
    pair_run(replaced, false);
}
