/* Collectives behind a kernel that admits its successor at once, and writes their input much later. */
#include "tests/device/expect.h"

enum { COUNT = 1 << 20, THREADS = 256, ROUNDS = 4 };

__global__ void producer_kernel(float *input, float value)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    for (int naps = 0; naps < 100; naps++)
        __nanosleep(10000);
#endif
    for (unsigned at = threadIdx.x; at < COUNT; at += THREADS)
        input[at] = value;
}

/* One call makes a quick launch, and a group of several runs in the interpreter. */
static void sums_check(Rank &rank, float *input, size_t count, int calls, float value)
{
    float *output = input + COUNT;
    std::vector<float> sums(count * calls);

    LAUNCH(producer_kernel, 1, THREADS, rank.stream, input, value);
    NCCL_OK(ncclGroupStart());
    for (size_t at = 0; at < sums.size(); at += count)
        NCCL_OK(ncclAllReduce(input + at, output + at, count, ncclFloat32, ncclSum, rank.comm, rank.stream));
    NCCL_OK(ncclGroupEnd());
    rank_wait(rank);
    rank_copy(rank, sums.data(), output, sums.size() * sizeof(float));
    for (float sum : sums)
        REQUIRE(sum == value * (float)rank.count, "%d calls of %zu gave %g for %g on each rank", calls, count,
                sum, value);
}

static void late_writes(Rank &rank)
{
    std::vector<float> zeros(2 * COUNT);
    Window window;
    float value = 0;

    window_open(rank, zeros.data(), zeros.size() * sizeof(float), &window);
    for (int round = 0; round < ROUNDS; round++)
        for (size_t count : {(size_t)16, (size_t)COUNT / 2})
            for (int calls : {1, 2})
                sums_check(rank, (float *)window.memory, count, calls, ++value);
    window_close(rank, window);
}

int main(int argc, char **argv)
{
    return scenarios_main(argc, argv, {{"late_writes", late_writes}});
}
