/* Sets ranks up for the RMA tests. */
#include "tests/rma/rma_rank.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

void run_local(int ranks, void (*body)(struct rank *rank), const void *argument)
{
    job_run_on(1, ranks, body, argument);
}

void run_tcp(int ranks, void (*body)(struct rank *rank), const void *argument)
{
    setenv("FERRY_TCP_STRIPES", "0", 1);
    job_run_on(2, ranks, body, argument);
}

void run_striped(int ranks, void (*body)(struct rank *rank), const void *argument)
{
    setenv("FERRY_TCP_STRIPES", "3", 1);
    setenv("FERRY_TCP_STRIPE_BYTES", "4K", 1);
    setenv("NCCL_IB_QPS_PER_CONNECTION", "3", 1);
    setenv("FERRY_IB_FLUSH_HOST", "1", 1);
    job_run_on(2, ranks, body, argument);
}

enum transport_kind rma_rank_transport(void)
{
    const char *network = getenv("NCCL_NET");
    if (network && transport_find(network) >= 0)
        return transport_find(network);
    return nodes_use_rdma() ? TRANSPORT_VERBS : TRANSPORT_TCP;
}

struct rma_rank *rma_rank_open(struct rank *rank)
{
    return rma_rank_open_with(rank, 0);
}

struct rma_rank *rma_rank_open_with(struct rank *rank, uint32_t transports)
{
    struct rma_rank *self = calloc(1, sizeof *self);
    self->rank = rank;
    self->member = join_all(rank);
    CHECK_OK(network_open(self->member, transports | 1u << rma_rank_transport(), &self->info));
    CHECK_EQ(self->info.transport, job_spans_nodes(rank->job) ? rma_rank_transport() : TRANSPORT_LOCAL);
    writer_open(&self->writer, self->member, false);
    area_make(&self->arena, MEMORY_HOST, 65536, 1);
    self->signals = memset(self->arena.bytes, 0, self->arena.size);
    area_add(self, &self->arena, KEY_ARENA);
    area_make(&self->bounce, MEMORY_HOST, BOUNCE_BYTES, 1);
    area_add(self, &self->bounce, KEY_BOUNCE);
    return self;
}

void rma_rank_close(struct rma_rank *self, bool aborted)
{
    member_free(self->member, aborted);
    area_free(&self->arena);
    area_free(&self->bounce);
    free(self);
}

void rma_rank_finish(struct rma_rank *self)
{
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(self->rank);
    CHECK_EQ(rma_rank_error(self), 0);
    rma_rank_close(self, false);
}

uint64_t rma_rank_error(const struct rma_rank *self)
{
    return __atomic_load_n(&member_status(self->member)->error, __ATOMIC_ACQUIRE);
}

void area_make(struct area *area, enum memory_kind kind, size_t segment_size, size_t segment_count)
{
    static uint64_t serials;
    *area = (struct area){.kind = kind, .size = segment_size * segment_count, .fd = -1};
    if (kind == MEMORY_BOUNCED) {
        area->bytes = malloc(area->size);
    } else {
        area->fd = memfd_marked(area->size, 0);
        area->bytes = mmap(NULL, area->size, PROT_READ | PROT_WRITE, MAP_SHARED, area->fd, 0);
        CHECK(area->bytes != MAP_FAILED);
        for (; area->segment_count < segment_count; area->segment_count++)
            area->segments[area->segment_count] = (struct segment_info){++serials, segment_size};
    }
    memset(area->bytes, POISON, area->size);
}

void area_free(struct area *area)
{
    if (area->kind == MEMORY_BOUNCED) {
        free(area->bytes);
    } else {
        munmap(area->bytes, area->size);
        close(area->fd);
    }
}

static ncclResult_t area_export(void *context, size_t index, struct segment_export *out)
{
    struct area *area = context;
    area->exports++;
    out->fd = fcntl(area->fd, F_DUPFD_CLOEXEC, 0);
    out->offset = index * area->segments[0].size;
    return ncclSuccess;
}

struct net_key_params area_params(struct area *area, uint32_t key, size_t offset, size_t size)
{
    return (struct net_key_params){.key = key,
                                   .kind = area->kind,
                                   .address = area->bytes + offset,
                                   .size = size,
                                   .base = (uintptr_t)area->bytes,
                                   .segments = area->segments,
                                   .segment_count = area->segment_count,
                                   .export_segment = area_export,
                                   .context = area,
                                   .bounce = bounce_ops_cpu};
}

void area_add(struct rma_rank *self, struct area *area, uint32_t key)
{
    struct net_key_params params = area_params(area, key, 0, area->size);
    CHECK_OK(net_key_add(self->member, &params));
}

static unsigned char byte_at(size_t at, unsigned seed)
{
    return (unsigned char)(((uint32_t)at + seed * 977) * 2654435761u >> 24);
}

void bytes_fill(unsigned char *bytes, size_t size, unsigned seed)
{
    for (size_t at = 0; at < size; at++)
        bytes[at] = byte_at(at, seed);
}

/* From the end, which a signal that comes too soon is the most likely to precede. */
void bytes_check(const unsigned char *bytes, size_t size, unsigned seed)
{
    for (size_t at = size; at-- > 0;)
        CHECKF(bytes[at] == byte_at(at, seed), "byte %zu of %zu is %#x, not %#x", at, size, bytes[at],
               byte_at(at, seed));
}

void poison_check(const unsigned char *bytes, size_t size)
{
    for (size_t at = 0; at < size; at++)
        CHECKF(bytes[at] == POISON, "byte %zu of %zu was written", at, size);
}

void writer_open(struct writer *writer, struct member *member, bool polled)
{
    *writer = (struct writer){0};
    CHECK_OK(queue_open(member, -1, NULL, polled, &writer->queue));
    writer->page = queue_page(writer->queue);
}

static uint32_t completion_await(const struct writer *writer, uint64_t tickets)
{
    while (__atomic_load_n(&writer->page->completed, __ATOMIC_ACQUIRE) < tickets &&
           !__atomic_load_n(&writer->page->failure, __ATOMIC_ACQUIRE))
        sched_yield();
    return __atomic_load_n(&writer->page->failure, __ATOMIC_ACQUIRE);
}

void writer_write(struct writer *writer, struct wqe wqe)
{
    if (writer->tickets >= QUEUE_SLOTS)
        CHECK_EQ(completion_await(writer, writer->tickets - QUEUE_SLOTS + 1), 0);
    struct wqe *slot = &writer->page->slots[writer->tickets % QUEUE_SLOTS];
    memcpy(slot, &wqe, offsetof(struct wqe, stamp));
    __atomic_store_n(&slot->stamp, QUEUE_STAMP(writer->tickets), __ATOMIC_RELEASE);
    writer->tickets++;
}

void writer_post(struct writer *writer, struct wqe wqe)
{
    writer_write(writer, wqe);
    queue_ring(writer->queue);
}

uint32_t writer_settle(struct writer *writer)
{
    return completion_await(writer, writer->tickets);
}

struct wqe put_of(int peer, uint64_t from, uint64_t to, uint64_t size)
{
    return (struct wqe){.op = WQE_PUT,
                        .peer = (uint32_t)peer,
                        .local_key = KEY_DATA,
                        .remote_key = KEY_DATA,
                        .local_offset = from,
                        .remote_offset = to,
                        .size = size};
}

struct wqe get_of(int peer, uint64_t from, uint64_t to, uint64_t size)
{
    struct wqe wqe = put_of(peer, to, from, size);
    wqe.op = WQE_GET;
    return wqe;
}

struct wqe signal_of(int peer, int word)
{
    return signalling(put_of(peer, 0, 0, 0), word);
}

struct wqe signalling(struct wqe wqe, int word)
{
    wqe.signal_key = KEY_ARENA;
    wqe.signal_offset = (uint64_t)word * 8;
    wqe.signal_add = 1;
    return wqe;
}

void word_await(const uint64_t *word, uint64_t least)
{
    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) < least)
        sched_yield();
}
