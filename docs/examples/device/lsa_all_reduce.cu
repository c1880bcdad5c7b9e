/* An AllReduce in a kernel of the application's. Usage: lsa_all_reduce [NODES], as in "aaaa" for four ranks.
 */
#include <vector>

#include "example.h"

enum { BLOCKS = 4, THREADS = 256, COUNT = 100003, CALLS = 3 };

/* In place: each element is read from all ranks, and written to all, by one thread of one rank. */
__global__ void all_reduce(ncclDevComm comm, ncclSymPtr<float> data, size_t count)
{
    ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
    size_t threads = (size_t)gridDim.x * blockDim.x;

    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    for (size_t at = comm.lsaRank * threads + blockIdx.x * blockDim.x + threadIdx.x; at < count;
         at += comm.lsaSize * threads) {
        float sum = 0;
        for (int peer = 0; peer < comm.lsaSize; peer++)
            sum += data.lsaPtr(peer)[at];
        for (int peer = 0; peer < comm.lsaSize; peer++)
            data.lsaPtr(peer)[at] = sum;
    }
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

static float element(int rank, size_t at)
{
    return (float)(at % 251 * (rank + 1));
}

static void rank_main(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    std::vector<float> data(COUNT);
    ncclDevComm comm;
    Window window;

    REQUIRE(ncclTeamLsa(rank.comm).nRanks == rank.count, "the ranks cannot all map each other's memory");
    for (size_t at = 0; at < COUNT; at++)
        data[at] = element(rank.index, at);
    window_open(rank, data.data(), COUNT * sizeof(float), &window);
    requirements.lsaBarrierCount = BLOCKS;
    NCCL_OK(ncclDevCommCreate(rank.comm, &requirements, &comm));

    for (int call = 0; call < CALLS; call++)
        LAUNCH(all_reduce, BLOCKS, THREADS, rank.stream, comm, ncclSymPtr<float>(window.handle),
               (size_t)COUNT);
    rank_wait(rank);

    rank_copy(rank, data.data(), window.memory, COUNT * sizeof(float));
    for (size_t at = 0; at < COUNT; at++) {
        float expected = 0;
        for (int peer = 0; peer < rank.count; peer++)
            expected += element(peer, at);
        for (int call = 1; call < CALLS; call++)
            expected *= (float)rank.count;
        REQUIRE(data[at] == expected, "rank %d has %g at %zu, not %g", rank.index, data[at], at, expected);
    }
    NCCL_OK(ncclDevCommDestroy(rank.comm, &comm));
    window_close(rank, window);
}

int main(int argc, char **argv)
{
    if (!ranks_run(argc > 1 ? argv[1] : "aa", rank_main))
        return 1;
    printf("Every rank has the sums.\n");
}
