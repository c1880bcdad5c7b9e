/* Maps single slots into a reserved range. The kernel merges adjacent ones into one mapping. */
#include "libclient/memory/slot_map.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "libclient/runtime/cause.h"

/* With the gaps between them, these take half of the kernel's default vm.max_map_count. */
enum { MOST_RUNS = 1 << 14 };

struct slot_map {
    char *base;
    size_t slot_size, slots;
    long runs;
    uint32_t uses[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(lock);
static long all_runs;

struct slot_map *slot_map_new(char *base, size_t size, size_t slot_size)
{
    size_t slots = size / slot_size;
    struct slot_map *map = calloc(1, sizeof *map + slots * sizeof *map->uses);
    if (map)
        *map = (struct slot_map){.base = base, .slot_size = slot_size, .slots = slots};
    else
        cause_from_errno("malloc");
    return map;
}

void slot_map_free(struct slot_map *map)
{
    if (!map)
        return;
    pthread_mutex_lock(&lock);
    all_runs -= map->runs;
    pthread_mutex_unlock(&lock);
    free(map);
}

/* How the number of runs changes when this slot is mapped. */
static long runs_added(const struct slot_map *map, size_t slot)
{
    return 1 - (slot > 0 && map->uses[slot - 1]) - (slot + 1 < map->slots && map->uses[slot + 1]);
}

static bool slot_map_pages(struct slot_map *map, size_t slot, int fd)
{
    long added = runs_added(map, slot);
    if (added > 0 && all_runs >= MOST_RUNS)
        return cause_set(ncclSystemError, "it has mapped %d separate runs of small buffers already",
                         MOST_RUNS);
    if (mmap(map->base + slot * map->slot_size, map->slot_size, PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, fd, (off_t)(slot * map->slot_size)) == MAP_FAILED)
        return cause_from_errno("mmap");
    map->runs += added;
    all_runs += added;
    return true;
}

bool slot_map_add(struct slot_map *map, uint64_t offset, int fd)
{
    size_t slot = offset / map->slot_size;
    if (slot >= map->slots)
        return cause_set(ncclInvalidArgument, "it lies outside its segment");
    pthread_mutex_lock(&lock);
    bool mapped = map->uses[slot] || slot_map_pages(map, slot, fd);
    map->uses[slot] += mapped;
    pthread_mutex_unlock(&lock);
    return mapped;
}

/* If the kernel cannot split the mapping, the slot stays mapped until the whole range goes. */
void slot_map_remove(struct slot_map *map, uint64_t offset)
{
    size_t slot = offset / map->slot_size;
    pthread_mutex_lock(&lock);
    if (--map->uses[slot] == 0) {
        if (mmap(map->base + slot * map->slot_size, map->slot_size, PROT_NONE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED)
            log_info(LOG_REG, "could not unmap a peer's buffer: %m");
        map->runs -= runs_added(map, slot);
        all_runs -= runs_added(map, slot);
    }
    pthread_mutex_unlock(&lock);
}
