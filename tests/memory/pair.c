/* Runs one or two ranks, and moves segments and patterns between them. */
#include "tests/memory/pair.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct pair {
    void (*body)(struct rank *rank, struct device *device);
    int sockets[2];
};

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MAX_LIST_SEGMENTS * sizeof(int))];
};

static void rank_main(struct rank *rank)
{
    const struct pair *pair = rank->argument;
    struct device *device;
    DEVICE_OK(device_open());
    int ordinal = rank->index % device_count();
    DEVICE_OK(device_set(ordinal));
    OK(runtime_current_device(&device));
    CHECK_EQ(device->ordinal, ordinal);
    pair->body(rank, device);
    CHECK_EQ(device_take_last_error(), 0);
    rank_barrier(rank);
}

static void ranks_run(void (*body)(struct rank *rank, struct device *device), int ranks, bool threads)
{
    struct pair pair = {.body = body};
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.sockets) == 0);
    job_finish(job_start(
        &(struct job_options){.ranks = ranks, .body = rank_main, .argument = &pair, .threads = threads}));
    close(pair.sockets[0]);
    close(pair.sockets[1]);
}

void pair_run(void (*body)(struct rank *rank, struct device *device), bool threads)
{
    ranks_run(body, 2, threads);
}

void solo_run(void (*body)(struct rank *rank, struct device *device))
{
    ranks_run(body, 1, false);
}

struct segment_list segment_list_of_block(struct shared_alloc *block)
{
    struct segment_list list = {.base = (uintptr_t)shared_alloc_address(block), .count = 1};
    OK(shared_alloc_export(block, list.segments));
    return list;
}

struct segment_list segment_list_of_range(struct device *device, const void *address, size_t size)
{
    struct memory_range range;
    OK(memory_describe(device, address, size, &range));
    CHECKF(!range.unshareable, "%s memory cannot be shared: %s", range.kind, range.unshareable);
    CHECK(range.segment_count <= MAX_LIST_SEGMENTS);
    struct segment_list list = {
        .base = range.base, .offset = (uintptr_t)address - range.base, .count = range.segment_count};
    for (size_t i = 0; i < list.count; i++) {
        list.segments[i].segment = range.segments[i];
        OK(memory_export(&range, i, &list.segments[i].exported));
    }
    memory_range_clear(&range);
    return list;
}

static int socket_of(const struct rank *rank)
{
    return ((const struct pair *)rank->argument)->sockets[rank->index];
}

/* All of a list's segments have a descriptor, or none has. */
void segment_list_send(struct rank *rank, struct segment_list list)
{
    union rights rights = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){&list, sizeof list}, .msg_iovlen = 1};
    if (list.segments[0].exported.fd >= 0) {
        rights.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(list.count * sizeof(int)),
                                         .cmsg_level = SOL_SOCKET,
                                         .cmsg_type = SCM_RIGHTS};
        for (size_t i = 0; i < list.count; i++)
            memcpy(rights.bytes + CMSG_LEN(i * sizeof(int)), &list.segments[i].exported.fd, sizeof(int));
        message.msg_control = &rights;
        message.msg_controllen = CMSG_SPACE(list.count * sizeof(int));
    }
    CHECK_EQ(sendmsg(socket_of(rank), &message, 0), sizeof list);
    segment_list_close(&list);
}

struct segment_list segment_list_receive(struct rank *rank)
{
    struct segment_list list = {0};
    union rights rights;
    struct msghdr message = {.msg_iov = &(struct iovec){&list, sizeof list},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    CHECK_EQ(recvmsg(socket_of(rank), &message, 0), sizeof list);
    for (size_t i = 0; i < list.count && message.msg_controllen > 0; i++)
        memcpy(&list.segments[i].exported.fd, rights.bytes + CMSG_LEN(i * sizeof(int)), sizeof(int));
    return list;
}

void segment_list_close(const struct segment_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->segments[i].exported.fd >= 0)
            CHECK(close(list->segments[i].exported.fd) == 0);
}

struct mapping *segment_list_map(struct device *device, const struct segment_list *list, char **address)
{
    char failure[LIMIT_REASON_BYTES] = "";
    void *base = NULL;
    struct mapping *mapping = mapping_open(device, list->base, list->segments, list->count, &base, failure);
    CHECKF(mapping && mapping_add_slot(mapping, list->segments, list->offset, failure),
           "cannot map %zu segment(s): %s", list->count, failure);
    *address = (char *)base + list->offset;
    return mapping;
}

static unsigned char pattern_byte(size_t at, unsigned seed)
{
    return seed ? (unsigned char)((at + seed) * 0x9e3779b97f4a7c15u >> 56) : 0;
}

/* One copy must not span segments in different places, and they meet at multiples of this. */
static size_t piece_size(const char *address, size_t left)
{
    size_t room = 2 * MIB - (uintptr_t)address % (2 * MIB);
    return left < room ? left : room;
}

void pattern_write(void *memory, size_t size, unsigned seed)
{
    unsigned char *bytes = malloc(size);
    CHECK(bytes);
    for (size_t i = 0; i < size; i++)
        bytes[i] = pattern_byte(i, seed);
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = piece_size((char *)memory + at, size - at);
        DEVICE_OK(device_upload((char *)memory + at, bytes + at, piece));
    }
    free(bytes);
}

void pattern_check(const void *memory, size_t size, unsigned seed)
{
    unsigned char *bytes = calloc(1, size);
    CHECK(bytes);
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = piece_size((const char *)memory + at, size - at);
        DEVICE_OK(device_download(bytes + at, (const char *)memory + at, piece));
    }
    for (size_t i = 0; i < size; i++)
        CHECKF(bytes[i] == pattern_byte(i, seed), "byte %zu of %zu is %d, not %d (pattern %u)", i, size,
               bytes[i], pattern_byte(i, seed), seed);
    free(bytes);
}

uint64_t serial_at(struct device *device, const void *address)
{
    struct memory_range range;
    OK(memory_describe(device, address, 1, &range));
    CHECKF(!range.unshareable, "%s memory cannot be shared: %s", range.kind, range.unshareable);
    uint64_t serial = range.segments[0].serial;
    memory_range_clear(&range);
    return serial;
}

void unshareable_check(struct device *device, const void *address, size_t size, const char *kind,
                       const char *why)
{
    struct memory_range range;
    OK(memory_describe(device, address, size, &range));
    CHECKF(range.unshareable, "%s memory passes for shareable, although: %s", range.kind, why);
    CHECK_CONTAINS(range.unshareable, why);
    CHECK_CONTAINS(range.kind, kind);
    CHECK_EQ(range.segment_count, 0);
    CHECK(memory_unchanged(&range, address, size));
    memory_range_clear(&range);
}

struct device_range segments_create(int count, unsigned host_mask)
{
    struct device_segment segments[MAX_LIST_SEGMENTS];
    struct device_range range = {0};
    size_t size;
    DEVICE_OK(device_segment_granularity(&size));
    for (int i = 0; i < count; i++)
        segments[i] = (struct device_segment){size, host_mask >> i & 1};
    DEVICE_OK(device_range_create(segments, count, &range));
    return range;
}

void needs_gpu(void)
{
    if (device_probe() == DEVICE_HOST)
        cr_skip_test("it needs a GPU back end");
}

void needs_host(void)
{
    if (device_probe() != DEVICE_HOST)
        cr_skip_test("it is about the host back end's memory");
}
