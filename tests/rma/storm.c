/* Posts and checks the rounds of a storm. */
#include "tests/rma/storm.h"

enum { PUTS = 32, SIZE = 250000, SOURCES = 4, TARGET = SOURCES * SIZE, FETCHED = TARGET + SIZE };

struct storm storm_open(struct rank *rank)
{
    struct storm storm = {.self = rma_rank_open(rank), .random = random_open((uint64_t)rank->index)};
    area_make(&storm.area, MEMORY_HOST, 2ul * MIB, 1);
    area_make(&storm.bounced, MEMORY_BOUNCED, PUTS * 8ul, 1);
    memset(storm.bounced.bytes, 0, storm.bounced.size);
    area_add(storm.self, &storm.area, KEY_DATA);
    area_add(storm.self, &storm.bounced, KEY_OTHER);
    return storm;
}

void storm_free(struct storm *storm)
{
    area_free(&storm->area);
    area_free(&storm->bounced);
}

static int rank_after(const struct storm *storm, int places)
{
    const struct rank *rank = storm->self->rank;
    return (rank->index + rank->count + places) % rank->count;
}

static unsigned source_seed(const struct storm *storm, int places, unsigned source)
{
    return storm->round + source % SOURCES + 100 * (unsigned)rank_after(storm, places);
}

/* The queue also serves the rank before this one. */
void storm_post(struct storm *storm)
{
    struct writer *writer = &storm->self->writer;
    int peer = rank_after(storm, 1);
    storm->round++;
    for (unsigned source = 0; source < SOURCES; source++)
        bytes_fill(storm->area.bytes + (size_t)source * SIZE, SIZE, source_seed(storm, 0, source));
    rank_barrier(storm->self->rank);
    for (uint64_t put = 0; put < PUTS; put++) {
        uint64_t size = put == PUTS - 1 ? SIZE : random_size(&storm->random, 1, SIZE);
        struct wqe add = signal_of(peer, (int)put);
        add.signal_key = KEY_OTHER;
        if (put % 8 == 4)
            writer_post(writer, get_of(peer, put / 8 % SOURCES * SIZE, FETCHED, SIZE));
        if (put % 2)
            writer_post(writer, add);
        writer_post(writer, signalling(put_of(peer, put % SOURCES * SIZE, TARGET, size), 0));
        writer_post(writer, signal_of(rank_after(storm, -1), 1));
    }
    clock_sleep((double)random_below(&storm->random, 3000) / 1e6);
}

void storm_await(struct storm *storm)
{
    const struct rma_rank *self = storm->self;
    CHECK_EVENTUALLY(__atomic_load_n(&self->signals[0], __ATOMIC_ACQUIRE) >= (uint64_t)storm->round * PUTS ||
                         rma_rank_error(self),
                     SOON);
    if (!rma_rank_error(self)) {
        bytes_check(storm->area.bytes + TARGET, SIZE, source_seed(storm, -1, PUTS - 1));
        memset(storm->area.bytes + TARGET, POISON, SIZE);
    }
    CHECK_EVENTUALLY(self->writer.page->completed == self->writer.tickets || rma_rank_error(self), SOON);
}

void storm_check(const struct storm *storm)
{
    const uint64_t *signals = storm->self->signals, puts = (uint64_t)storm->round * PUTS;
    poison_check(storm->area.bytes + TARGET, SIZE);
    bytes_check(storm->area.bytes + FETCHED, SIZE, source_seed(storm, 1, (PUTS - 1) / 8));
    CHECK(signals[0] == puts && signals[1] == puts);
    for (unsigned put = 0; put < PUTS; put++)
        CHECK_EQ(((const uint64_t *)storm->bounced.bytes)[put], put % 2 * storm->round);
}
