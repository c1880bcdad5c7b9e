/* Makes and ends a rank's communicator, and keeps its stream and its memory. */
#include "tests/support/context.h"

#include "tests/support/reference.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

struct block {
    struct block *next;
    void *memory;
    size_t bytes;
    bool taken;
};

void check_result(const char *file, int line, const char *what, ncclResult_t actual, ncclResult_t expected,
                  const char *text)
{
    if (actual != expected)
        check_fail(file, line, "%s gave %d (%s), not %d; the last error is \"%s\"", what, actual,
                   ncclGetErrorString(actual), expected, ncclGetLastError(NULL));
    if (text && !strcasestr(ncclGetLastError(NULL), text))
        check_fail(file, line, "after %s, \"%s\" is missing from the last error, \"%s\"", what, text,
                   ncclGetLastError(NULL));
}

/* These are the gfx942 products. */
static void fp8_encoding_choose(void)
{
    char name[256] = "";
    if (device_backend() == DEVICE_HIP && device_name(name, sizeof(name)) &&
        (strstr(name, "MI30") || strstr(name, "MI325")))
        element_use_fnuz();
}

int context_choose_device(int index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CHECK_DEVICE(device_open());
    int device = index % device_count();
    CHECK_DEVICE(device_set(device));
    pthread_once(&once, fp8_encoding_choose);
    return device;
}

ncclUniqueId context_share_id(struct rank *rank)
{
    ncclUniqueId id = {0};
    if (rank->index == 0)
        CHECK_NCCL(ncclGetUniqueId(&id));
    rank_broadcast(rank, 0, &id, sizeof(id));
    return id;
}

struct context context_open(struct rank *rank)
{
    ncclComm_t comm = NULL;
    rank_note(rank, "making a communicator");
    context_choose_device(rank->index);
    CHECK_NCCL(ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index));
    rank_note(rank, "has made a communicator");
    return context_adopt(rank, comm);
}

struct context context_adopt(struct rank *rank, ncclComm_t comm)
{
    struct context context = {.rank = rank, .comm = comm};
    CHECK_NCCL(ncclCommUserRank(comm, &context.index));
    CHECK_NCCL(ncclCommCount(comm, &context.count));
    CHECK_DEVICE(device_open());
    if (device_backend() != DEVICE_HOST)
        CHECK_NCCL(ncclCommCuDevice(comm, &context.device));
    context_choose_device(context.device);
    CHECK_DEVICE(device_stream_create(&context.stream));
    return context;
}

struct context context_split(struct context *parent, int color, int key)
{
    ncclComm_t comm = NULL;
    rank_note(parent->rank, "splitting with colour %d and key %d", color, key);
    CHECK_NCCL(ncclCommSplit(parent->comm, color, key, &comm, NULL));
    return context_adopt(parent->rank, comm);
}

void context_close(struct context *context)
{
    rank_note(context->rank, "closing a communicator");
    context_wait(context);
    if (context->comm)
        CHECK_NCCL(ncclCommDestroy(context->comm));
    for (struct block *block = context->blocks, *next; block; block = next) {
        next = block->next;
        device_free(block->memory);
        free(block);
    }
    device_stream_free(context->stream);
    *context = (struct context){0};
}

ncclResult_t context_settle(struct context *context, void *stream)
{
    CHECK_DEVICE(device_set(context->device));
    for (bool idle = false;; sched_yield()) {
        ncclResult_t async_error = ncclSuccess;
        CHECK_DEVICE(device_stream_query(stream, &idle));
        if (context->comm)
            CHECK_NCCL(ncclCommGetAsyncError(context->comm, &async_error));
        if (async_error || idle)
            return async_error;
    }
}

void context_wait_stream(struct context *context, void *stream)
{
    CHECK_NCCL(context_settle(context, stream));
}

void context_wait(struct context *context)
{
    context_wait_stream(context, context->stream);
}

void *context_take(struct context *context, size_t bytes)
{
    size_t rounded = 4096;
    while (rounded < bytes)
        rounded *= 2;
    struct block *block = context->blocks;
    while (block && (block->taken || block->bytes != rounded))
        block = block->next;
    if (!block) {
        block = malloc(sizeof(*block));
        CHECK(block);
        *block = (struct block){.next = context->blocks, .bytes = rounded};
        context->blocks = block;
        CHECK_DEVICE(device_set(context->device) && device_alloc(rounded, &block->memory));
    }
    block->taken = true;
    return block->memory;
}

void context_give(struct context *context, void *memory)
{
    for (struct block *block = context->blocks; block; block = block->next)
        if (block->memory == memory)
            block->taken = false;
}

void context_upload(struct context *context, void *to, const void *from_host, size_t bytes)
{
    CHECK_DEVICE(device_set(context->device) && device_copy_async(to, from_host, bytes, context->stream));
    CHECK_DEVICE(device_stream_synchronize(context->stream));
}

/* A copy to pageable memory waits inside the driver, where a failed communicator would go unnoticed. */
void context_download(struct context *context, void *to_host, const void *from, size_t bytes)
{
    context_wait(context);
    context_upload(context, to_host, from, bytes);
}
