/* Deals out the memory that two guests share. Its first page says which call of which test has each slot. */
#include "tests/support/machine.h"

#include "tests/support/check.h"
#include "tests/support/clock.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOT_BYTES = 128 << 10, SLOTS = 512, ARRIVAL_SECONDS = 120 };

static int variable_read(const char *name, int otherwise)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

int machine_count(void)
{
    return variable_read("GUEST_COUNT", 1);
}

int machine_index(void)
{
    return variable_read("GUEST_INDEX", 0);
}

static void *slot_map(size_t slot, size_t size)
{
    const char *path = getenv("GUEST_SHARED");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    CHECKF(fd >= 0, "cannot open GUEST_SHARED");
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)(slot * SLOT_BYTES));
    CHECK(memory != MAP_FAILED);
    close(fd);
    return memory;
}

static uint64_t call_name(void)
{
    static unsigned calls;
    char text[PATH_MAX];
    snprintf(text, sizeof(text), "%s %s/%s %u", program_invocation_short_name,
             criterion_current_test->category, criterion_current_test->name, calls++);
    uint64_t name = 0;
    for (const char *c = text; *c; c++)
        name = name * 1000003 + (unsigned char)*c;
    return name | 1ULL << 63;
}

static size_t slot_find(uint64_t name)
{
    _Atomic uint64_t *names = slot_map(0, SLOTS * sizeof(*names));
    size_t slot = 1;
    for (uint64_t seen = 0; !atomic_compare_exchange_strong(&names[slot], &seen, name) && seen != name;
         seen = 0)
        CHECKF(++slot < SLOTS, "the guests' shared memory is used up");
    munmap(names, SLOTS * sizeof(*names));
    return slot;
}

void *machine_share(size_t size)
{
    CHECK(size <= SLOT_BYTES);
    if (machine_count() > 1)
        return slot_map(slot_find(call_name()), size);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void machine_barrier(void)
{
    atomic_int *arrived = machine_share(sizeof(*arrived));
    ++*arrived;
    CHECK_EVENTUALLY(*arrived == machine_count(), ARRIVAL_SECONDS);
    munmap(arrived, sizeof(*arrived));
}
