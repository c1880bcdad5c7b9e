/*
 * Rounds of all-to-all between emulated nodes, driven by one kernel with puts and signals. The host makes no
 * call until all have ended. Usage: gin_all_to_all [NODES], as in "aabb" for two ranks on each of two nodes.
 */
#include <vector>

#include "example.h"

enum { THREADS = 128, WORDS = 4099, ROUNDS = 21, ARRIVED = 0 };

__host__ __device__ static unsigned seed(int from, int to, unsigned at)
{
    return at * 4096 + from * 64 + to;
}

/* In each round a rank sends every block that it has, and then takes what it received, plus one, as its own.
 */
__global__ void all_to_all(ncclDevComm comm, ncclSymPtr<unsigned> send, ncclSymPtr<unsigned> receive)
{
    ncclGin gin(comm, 0);
    ncclBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), ncclTeamTagWorld(), gin, 0);
    uint64_t arrived = gin.readSignal(ARRIVED);

    for (int round = 0; round < ROUNDS; round++) {
        /* Every rank is done with what it received, and has read the signal's first value. */
        barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel, ncclGinFenceLevel::None);
        for (int peer = threadIdx.x; peer < comm.nRanks; peer += blockDim.x)
            gin.put(ncclTeamWorld(comm), peer, receive + comm.rank * WORDS, send + peer * WORDS, WORDS,
                    ncclGin_SignalInc{ARRIVED});
        gin.waitSignal(ncclCoopCta(), ARRIVED, arrived += comm.nRanks);
        gin.flush(ncclCoopCta()); /* `send` may be written again */
        for (int at = threadIdx.x; at < comm.nRanks * WORDS; at += blockDim.x)
            send.localPtr()[at] = receive.localPtr()[at] + 1;
    }
}

static void rank_main(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    std::vector<unsigned> data(rank.count * WORDS);
    size_t bytes = data.size() * sizeof(unsigned);
    Window send, receive;
    ncclDevComm comm;

    window_open(rank, data.data(), bytes, &receive);
    for (unsigned at = 0; at < data.size(); at++)
        data[at] = seed(rank.index, at / WORDS, at % WORDS);
    window_open(rank, data.data(), bytes, &send);
    requirements.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    requirements.ginContextCount = 1;
    requirements.ginSignalCount = 1;
    requirements.barrierCount = 1;
    NCCL_OK(ncclDevCommCreate(rank.comm, &requirements, &comm));

    LAUNCH(all_to_all, 1, THREADS, rank.stream, comm, ncclSymPtr<unsigned>(send.handle),
           ncclSymPtr<unsigned>(receive.handle));
    rank_wait(rank);

    static_assert(ROUNDS % 2 == 1, "so that each block ends away from where it began");
    rank_copy(rank, data.data(), send.memory, bytes);
    for (unsigned at = 0; at < data.size(); at++) {
        unsigned expected = seed(at / WORDS, rank.index, at % WORDS) + ROUNDS;
        REQUIRE(data[at] == expected, "rank %d has %u at %u, not %u", rank.index, data[at], at, expected);
    }
    NCCL_OK(ncclDevCommDestroy(rank.comm, &comm));
    window_close(rank, send);
    window_close(rank, receive);
}

int main(int argc, char **argv)
{
    if (!ranks_run(argc > 1 ? argv[1] : "ab", rank_main))
        return 1;
    printf("Every rank has its blocks after %d rounds.\n", ROUNDS);
}
