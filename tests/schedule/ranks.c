/* Gives each rank of a checker its planner, and the memory that the state machine touches. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "tests/schedule/choices.h"
#include "tests/schedule/model.h"
#include "tests/support/check.h"

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

enum { POOL_CHUNK_BYTES = 64 << 10, PART_ALIGNMENT = 128 };

static void rank_plan(struct checker *checker, uint32_t index)
{
    const struct setup *setup = &checker->setup;
    struct rank *rank = &checker->ranks[index];

    rank->index = rank->member = index;
    if (setup->rank_map) {
        network_planner_init(&rank->network, &rank->planner, &setup->tuning, &setup->network, setup->rank_map,
                             index);
        rank->node = setup->rank_map->locations[index].node;
        rank->member = setup->rank_map->locations[index].member;
    } else {
        planner_init(&rank->planner, &setup->tuning, setup->ranks, index);
        planner_select_for(&rank->planner, setup->links);
    }
    if (setup->ring)
        memcpy(rank->planner.ring, setup->ring, setup->ranks);
    if (setup->mutate_layout)
        setup->mutate_layout(&rank->planner.layout);
}

static void *part_take(uintptr_t *next, size_t bytes)
{
    *next += roundup(bytes, PART_ALIGNMENT);
    return (void *)(*next - roundup(bytes, PART_ALIGNMENT));
}

/* Lays out, from `start` on, what is large and mostly never touched. Returns its size. */
static size_t rank_place(struct rank *rank, uintptr_t start)
{
    const struct arena_layout *layout = &rank->planner.layout;
    size_t hearings = arena_channel_index(layout, FAMILY_COUNT, 0, 0);
    size_t network_bytes = network_mailbox(rank->network.layout.channels);
    uintptr_t next = start;

    part_take(&next, layout->bytes);
    rank->hearings = part_take(&next, hearings * sizeof(struct hearing));
    rank->cpu.counters = part_take(&next, arena_counter_count(layout) * sizeof(struct channel_counters));
    rank->channels = part_take(&next, arena_counter_count(layout) * sizeof(void *));
    rank->events = part_take(&next, hearings * layout->ring * sizeof(void *));
    rank->cpu.send_buffer = part_take(&next, layout->pair.channels * sizeof(struct send_buffer_part));
    rank->pages = part_take(&next, sizeof(void *) * layout->pair.channels * SEND_BUFFER_PAGES);
    rank->port.arena = part_take(&next, network_bytes);
    rank->landings = part_take(&next, network_bytes / 8 * sizeof(struct landing));
    rank->cpu.environment.status =
        part_take(&next, STATUS_REMOTE_OFFSET + rank->network.topology.ranks / 4 + 8);
    rank->port.queue = part_take(&next, network_bytes ? sizeof(struct queue_page) : 0);
    return next - start;
}

static void rank_connect(struct checker *checker, struct rank *rank)
{
    struct cpu_environment *environment = &rank->cpu.environment;
    uint32_t members = rank->planner.layout.ranks;
    char **arenas = checker_allocate(members * sizeof(*arenas));
    uint64_t *regions = checker_allocate(sizeof(*regions) * ROW_COUNT * REGION_ROW_WORDS(members));

    rank_place(rank, (uintptr_t)checker->shared + rank->index * checker->spacing);
    for (uint32_t member = 0; member < members; member++) {
        arenas[member] = checker->shared + rank_beside(rank, member)->index * checker->spacing;
        regions[1 + member] =
            REGION_PEER_WORD(GENERATION, ((int64_t)member - rank->member) * (int64_t)VIEW_BYTES);
    }
    *environment =
        (struct cpu_environment){&rank->planner.layout, arenas,
                                 environment->status,   regions,
                                 rank->member,          checker->setup.rank_map ? &rank->port : NULL};
    memory_init(&rank->arena, &checker->pool, &checker->verdict);
    memory_init(&rank->pool, &checker->pool, &checker->verdict);
    rank->port.topology = rank->network.topology;
    rank->port.layout = rank->network.layout;
    rank->port.pool = (char *)POOL_ADDRESS(rank->index);
    rank->port.status = environment->status;
    rank->port.first_failure = &rank->first_failure;
    rank->port.counters = &rank->port_counters;
}

struct checker *checker_new(const struct setup *setup, uint64_t stream)
{
    struct checker *checker = running = malloc(sizeof(*checker));

    CHECK(checker);
    *checker = (struct checker){.setup = *setup,
                                .nodes = setup->rank_map ? setup->rank_map->nodes : 1,
                                .random = random_open(stream),
                                .next_address = BUFFERS_ADDRESS};
    obstack_begin(&checker->pool, POOL_CHUNK_BYTES);
    checker->ranks = checker_allocate(setup->ranks * sizeof(struct rank));
    for (uint32_t index = 0; index < setup->ranks; index++) {
        rank_plan(checker, index);
        checker->spacing = MAX(checker->spacing, rank_place(&checker->ranks[index], 0));
    }
    CHECK(setup->ranks * checker->spacing > 0);
    checker->shared = mmap(NULL, setup->ranks * checker->spacing, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(checker->shared != MAP_FAILED);
    madvise(checker->shared, setup->ranks * checker->spacing, MADV_NOHUGEPAGE);
    for (uint32_t index = 0; index < setup->ranks; index++)
        rank_connect(checker, &checker->ranks[index]);
    return checker;
}

void checker_free(struct checker *checker)
{
    if (!checker)
        return;
    for (uint32_t index = 0; index < checker->setup.ranks; index++)
        planner_clear(&checker->ranks[index].planner);
    munmap(checker->shared, checker->setup.ranks * checker->spacing);
    obstack_free(&checker->pool, NULL);
    free(checker);
}

static void rank_skip(struct rank *rank, uint64_t operations)
{
    const struct arena_layout *layout = &rank->planner.layout;
    uint64_t *words = (uint64_t *)(rank->cpu.environment.arenas[rank->member] + ARENA_MAILBOXES);

    for (uint32_t index = 0; index < arena_counter_count(layout); index++)
        rank->cpu.counters[index].operations += operations;
    for (size_t index = 0; index < (size_t)arena_channel_index(layout, FAMILY_COUNT, 0, 0) * layout->ring;
         index++)
        words[index * MAILBOX_WORDS + WORD_SIGNAL] += operations << 32;
    for (uint32_t page = 0; page < layout->pair.channels * SEND_BUFFER_PAGES; page++) {
        uint64_t *record = &rank->cpu.send_buffer[page / SEND_BUFFER_PAGES].records[page % SEND_BUFFER_PAGES];
        *record += *record ? operations << 32 : 0;
    }
}

void checker_skip(struct checker *checker, uint64_t operations)
{
    CHECK_EQ(operations % 256, 0);
    for (uint32_t index = 0; index < checker->setup.ranks; index++)
        rank_skip(&checker->ranks[index], operations);
}
