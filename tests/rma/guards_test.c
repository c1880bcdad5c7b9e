/* Bad WQEs and bad offers are refused, touch nothing, and harm only their own queue. */
#include "tests/rma/rma_rank.h"

#include <errno.h>
#include <sys/mman.h>

TestSuite(guards, .timeout = TEST_SECONDS);

enum { SEGMENT = 8192, SKIP = 4100, SIZE = 8000 };

#define PUT(...) {.op = WQE_PUT, .local_key = KEY_DATA, .remote_key = KEY_DATA, __VA_ARGS__}
#define VALUE(...) {.op = WQE_PUT_VALUE, .remote_key = KEY_DATA, __VA_ARGS__}

/* KEY_DATA is SIZE bytes at an address that is 4 modulo 8. The peer is added to each. */
static const struct {
    struct wqe wqe;
    int failure;
} bad[] = {
    {{.op = 0}, EINVAL},
    {{.op = WQE_FLUSH + 1}, EINVAL},
    {PUT(.size = 8, .flags = WQE_DELAY_ACK << 1), EINVAL},
    {{.op = WQE_FLUSH, .flags = WQE_SET_SIGNAL, .signal_key = KEY_ARENA}, EINVAL},
    {PUT(.size = 8, .peer = 2), EINVAL},
    {PUT(.size = 8, .signal_key = KEY_BOUNCE), EINVAL},
    {{.op = WQE_GET, .size = 8, .remote_key = KEY_DATA}, EINVAL},
    {{.op = WQE_PUT, .size = 8, .local_key = KEY_DATA, .remote_key = KEY_BOUNCE}, EINVAL},
    {VALUE(.size = 2), EINVAL},
    {{.op = WQE_PUT, .size = 8, .local_key = KEY_SPARE, .remote_key = KEY_DATA}, ENOENT},
    {{.op = WQE_PUT, .size = 8, .local_key = KEY_DATA, .remote_key = KEY_SPARE}, ENOENT},
    {PUT(.size = 8, .signal_key = KEY_SPARE), ENOENT},
    {PUT(.size = SIZE + 1), ERANGE},
    {PUT(.size = SIZE, .remote_offset = 1, .signal_key = KEY_ARENA, .signal_add = 1), ERANGE},
    {PUT(.size = SIZE, .local_offset = 1), ERANGE},
    {PUT(.size = 16, .remote_offset = UINT64_MAX - 7), ERANGE},
    {PUT(.size = UINT64_MAX, .local_offset = 2, .remote_offset = 2), ERANGE},
    {PUT(.size = 8, .signal_key = KEY_ARENA, .signal_offset = 4), ERANGE},
    {PUT(.size = 8, .signal_key = KEY_ARENA, .signal_offset = 65536), ERANGE},
    {PUT(.size = 8, .signal_key = KEY_DATA, .signal_offset = 8, .signal_add = 1), ERANGE},
    {PUT(.size = 8, .flags = WQE_SET_SIGNAL, .signal_key = KEY_ARENA, .signal_offset = 8), ERANGE},
    {VALUE(.size = 8, .remote_offset = 8), ERANGE},
    {{.op = WQE_FLUSH, .signal_key = KEY_ARENA, .signal_offset = 65536}, ERANGE},
};

static void bad_try(struct rma_rank *self, size_t index)
{
    struct writer writer;
    struct wqe wqe = bad[index].wqe;
    wqe.peer += 1;
    rank_note(self->rank, "WQE %zu", index);
    writer_open(&writer, self->member, false);
    writer_write(&writer, signal_of(1, 1));
    writer_write(&writer, wqe);
    writer_post(&writer, signal_of(1, 2));
    CHECK_EQ(writer_settle(&writer), bad[index].failure);
    CHECK_EQ(writer.page->completed, 1);
    CHECK_EQ(rma_rank_error(self), FAILURE_WORD(FAILURE_DESCRIPTOR, 0));
    CHECK_FAILS(queue_report(writer.queue), ncclInvalidArgument, "work queue entry");
    queue_close(writer.queue);
}

static void bad_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, SEGMENT, 2);
    struct net_key_params params = area_params(&area, KEY_DATA, SKIP, SIZE);
    CHECK_OK(net_key_add(self->member, &params));
    rank_barrier(rank);
    if (rank->index == 0) {
        bytes_fill(area.bytes + SKIP, SIZE, 1);
        for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
            bad_try(self, i);
    }
    rank_barrier(rank);
    if (rank->index == 1) {
        poison_check(area.bytes, area.size);
        CHECK(!self->signals[0] && self->signals[1] == sizeof bad / sizeof *bad && !self->signals[2]);
        writer_post(&self->writer, get_of(0, 0, 0, SIZE));
        CHECK_EQ(writer_settle(&self->writer), 0);
        poison_check(area.bytes, SKIP);
        bytes_check(area.bytes + SKIP, SIZE, 1);
        poison_check(area.bytes + SKIP + SIZE, area.size - SKIP - SIZE);
        CHECK_EQ(rma_rank_error(self), 0);
    } else {
        writer_post(&self->writer, signal_of(1, 3));
        CHECK_EQ(writer_settle(&self->writer), 0);
    }
    rank_barrier(rank);
    rma_rank_close(self, false);
    area_free(&area);
}

TEST_EVERYWHERE(guards, refuse_bad_descriptors, 2, bad_body)

static void key_refuse(struct rma_rank *self, struct net_key_params params, const char *why)
{
    CHECK_FAILS(net_key_add(self->member, &params), ncclSystemError, why);
}

static void bad_keys_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area, unsealed;
    area_make(&area, MEMORY_HOST, SEGMENT, 2);
    key_refuse(self, area_params(&area, 0, 0, SEGMENT), "the key is 0");
    key_refuse(self, area_params(&area, KEY_DATA, 0, 0), "empty");
    key_refuse(self, area_params(&area, KEY_DATA, 1, area.size), "do not cover");
    area.segments[1].size *= 2;
    key_refuse(self, area_params(&area, KEY_DATA, 0, area.size), "sealed against shrinking");
    area.segments[1].size /= 2;

    area_make(&unsealed, MEMORY_HOST, SEGMENT, 1);
    close(unsealed.fd);
    unsealed.fd = memfd_create("unsealed", MFD_CLOEXEC);
    CHECK_EQ(ftruncate(unsealed.fd, SEGMENT), 0);
    key_refuse(self, area_params(&unsealed, KEY_DATA, 0, SEGMENT), "sealed against shrinking");
    struct net_queue *queue;
    CHECK_FAILS(queue_open(self->member, unsealed.fd, (void *)unsealed.bytes, false, &queue), ncclSystemError,
                "sealed against shrinking");

    area_add(self, &area, KEY_DATA);
    for (int i = 1; i < LIMIT_RANK_QUEUES; i++)
        CHECK_OK(queue_open(self->member, -1, NULL, false, &queue));
    CHECK_FAILS(queue_open(self->member, -1, NULL, false, &queue), ncclInvalidUsage, "at most 128 queues");
    writer_post(&self->writer, put_of(0, 0, SEGMENT, SEGMENT));
    rma_rank_finish(self);
    area_free(&area);
    area_free(&unsealed);
}

Test(guards, refuse_bad_keys)
{
    run_local(1, bad_keys_body, NULL);
}

static bool copy_refuse(void *context, void *to, const void *from, size_t size)
{
    (void)context, (void)to, (void)from, (void)size;
    return false;
}

static void unserved_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_BOUNCED, SEGMENT, 1);
    struct net_key_params params = area_params(&area, KEY_DATA, 0, SEGMENT);
    if (rank->index == 1)
        params.bounce.copy = copy_refuse;
    CHECK_OK(net_key_add(self->member, &params));
    rank_barrier(rank);
    /* More often than there are slots, each of which must come free. */
    for (int i = 0; i < 10; i++) {
        struct writer writer;
        writer_open(&writer, self->member, false);
        writer_post(&writer, signalling(put_of(!rank->index, 0, 0, SEGMENT), 0));
        CHECK_EQ(writer_settle(&writer), EIO);
        CHECK_FAILS(queue_report(writer.queue), ncclRemoteError, "rank 1 (");
    }
    rank_barrier(rank);
    CHECK_EQ(self->signals[0], 0);
    rma_rank_close(self, false);
    area_free(&area);
}

TEST_EVERYWHERE(guards, report_a_copy_that_failed, 2, unserved_body)
