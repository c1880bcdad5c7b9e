/* What the examples share: one spelling for CUDA and HIP, checks, and ranks as processes. */
#pragma once

#include <nccl_device.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __HIP__
#define GPU(name) hip##name
#define LAUNCH(kernel, blocks, threads, stream, ...)                                                         \
    hipLaunchKernelGGL(kernel, blocks, threads, 0, stream, __VA_ARGS__)
#else
#define GPU(name) cuda##name
#define LAUNCH(kernel, blocks, threads, stream, ...) kernel<<<blocks, threads, 0, stream>>>(__VA_ARGS__)
#endif

#ifndef PATIENCE_SECONDS
#define PATIENCE_SECONDS 10
#endif

#define REQUIRE(condition, ...)                                                                              \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                                                  \
            fprintf(stderr, __VA_ARGS__);                                                                    \
            fputc('\n', stderr);                                                                             \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

#define NCCL_OK(call) REQUIRE((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))
#define GPU_OK(call)                                                                                         \
    do {                                                                                                     \
        GPU(Error_t) error = (call);                                                                         \
        REQUIRE(error == GPU(Success), "%s: %s", #call, GPU(GetErrorString)(error));                         \
    } while (0)

struct Rank {
    int index, count, device;
    ncclComm_t comm;
    GPU(Stream_t) stream;
};

/* Deals the ranks to the GPUs in turn, and makes this one's current. */
inline void rank_choose_device(Rank *rank)
{
    int devices;

    GPU_OK(GPU(GetDeviceCount)(&devices));
    rank->device = rank->index % devices;
    GPU_OK(GPU(SetDevice)(rank->device));
    GPU_OK(GPU(StreamCreateWithFlags)(&rank->stream, GPU(StreamNonBlocking)));
}

/* A kernel that has lost a peer ends once the error has been read, so this asks for errors as it waits. */
inline void rank_wait(const Rank &rank)
{
    time_t deadline = time(NULL) + PATIENCE_SECONDS;
    ncclResult_t state = ncclSuccess;

    GPU_OK(GPU(GetLastError)());
    while (GPU(StreamQuery)(rank.stream) == GPU(ErrorNotReady) && state == ncclSuccess &&
           time(NULL) < deadline) {
        NCCL_OK(ncclCommGetAsyncError(rank.comm, &state));
        usleep(50);
    }
    bool stuck = GPU(StreamQuery)(rank.stream) == GPU(ErrorNotReady);
    if (stuck)
        ncclCommAbort(rank.comm);
    GPU_OK(GPU(StreamSynchronize)(rank.stream));
    (void)GPU(GetLastError)();
    REQUIRE(state == ncclSuccess, "rank %d: %s", rank.index, ncclGetLastError(NULL));
    REQUIRE(!stuck, "rank %d: the kernel did not end in %d s", rank.index, PATIENCE_SECONDS);
}

inline void rank_copy(const Rank &rank, void *to, const void *from, size_t bytes)
{
    GPU_OK(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), rank.stream));
    GPU_OK(GPU(StreamSynchronize)(rank.stream));
}

/* Memory that is registered as a window. Opening is collective. */
struct Window {
    void *memory;
    ncclWindow_t handle;
};

inline void window_open(const Rank &rank, const void *contents, size_t bytes, Window *window)
{
    NCCL_OK(ncclMemAlloc(&window->memory, bytes));
    rank_copy(rank, window->memory, contents, bytes);
    NCCL_OK(
        ncclCommWindowRegister(rank.comm, window->memory, bytes, &window->handle, NCCL_WIN_COLL_SYMMETRIC));
}

inline void window_close(const Rank &rank, const Window &window)
{
    NCCL_OK(ncclCommWindowDeregister(rank.comm, window.handle));
    NCCL_OK(ncclMemFree(window.memory));
}

/* Rank 0 writes the id into the pipe, once for every other rank. */
inline void rank_join(Rank *rank, char node, const int pipe_ends[2])
{
    char host[] = {'n', 'o', 'd', 'e', '-', node, 0};
    ncclUniqueId id;

    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (rank->index == 0)
        NCCL_OK(ncclGetUniqueId(&id));
    for (int other = 1; rank->index == 0 && other < rank->count; other++)
        REQUIRE(write(pipe_ends[1], &id, sizeof id) == sizeof id, "cannot pass the id on");
    close(pipe_ends[1]);
    REQUIRE(rank->index == 0 || read(pipe_ends[0], &id, sizeof id) == sizeof id, "rank 0 made no id");
    rank_choose_device(rank);
    NCCL_OK(ncclCommInitRank(&rank->comm, rank->count, id, rank->index));
}

/* Forks a rank for each character of `nodes`. Equal characters share an emulated node. Tells if all
 * succeeded. */
inline bool ranks_run(const char *nodes, void (*body)(Rank &rank))
{
    int count = (int)strlen(nodes), pipe_ends[2], failures = 0;

    REQUIRE(pipe(pipe_ends) == 0, "cannot make a pipe");
    for (int index = 0; index < count; index++) {
        pid_t child = fork();
        REQUIRE(child >= 0, "cannot fork");
        if (child > 0)
            continue;
        Rank rank = {index, count, 0, NULL, NULL};
        alarm(2 * PATIENCE_SECONDS);
        rank_join(&rank, nodes[index], pipe_ends);
        body(rank);
        NCCL_OK(ncclCommDestroy(rank.comm));
        exit(0);
    }
    close(pipe_ends[1]);
    for (int status; wait(&status) > 0; failures += status != 0)
        if (WIFSIGNALED(status))
            fprintf(stderr, "a rank was ended by: %s\n", strsignal(WTERMSIG(status)));
    return failures == 0;
}
