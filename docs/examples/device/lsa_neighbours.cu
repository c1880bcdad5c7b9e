/* One thread makes two ranks. Each reads the other's window of 4 bytes, between two LSA barriers. */
#include "example.h"

enum { RANKS = 2 };

/* After the first barrier the peer's value is there. After the second the peer has read ours, so it may go.
 */
__global__ void neighbour_read(ncclDevComm comm, ncclWindow_t window)
{
    ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), 0);
    int *own = (int *)ncclGetLocalPointer(window, 0);

    if (threadIdx.x == 0)
        *own = 100 + comm.rank;
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    int theirs = *(int *)ncclGetLsaPointer(window, 0, 1 - comm.lsaRank);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    if (threadIdx.x == 0)
        *own = theirs;
}

int main()
{
    Rank ranks[RANKS];
    ncclComm_t comms[RANKS];
    ncclDevComm views[RANKS];
    Window windows[RANKS];
    int devices[RANKS];

    for (int index = 0; index < RANKS; index++) {
        ranks[index] = {index, RANKS, 0, NULL, NULL};
        rank_choose_device(&ranks[index]);
        devices[index] = ranks[index].device;
        NCCL_OK(ncclMemAlloc(&windows[index].memory, sizeof(int)));
    }
    NCCL_OK(ncclCommInitAll(comms, RANKS, devices));
    REQUIRE(ncclTeamLsa(comms[0]).nRanks == RANKS, "the GPUs cannot map each other's memory");

    /* These calls wait for the other rank, so one thread makes them in a group. */
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaBarrierCount = 1;
    NCCL_OK(ncclGroupStart());
    for (Rank &rank : ranks) {
        Window &window = windows[rank.index];
        rank.comm = comms[rank.index];
        NCCL_OK(ncclCommWindowRegister(rank.comm, window.memory, sizeof(int), &window.handle,
                                       NCCL_WIN_COLL_SYMMETRIC));
        NCCL_OK(ncclDevCommCreate(rank.comm, &requirements, &views[rank.index]));
    }
    NCCL_OK(ncclGroupEnd());

    for (Rank &rank : ranks) {
        GPU_OK(GPU(SetDevice)(rank.device));
        LAUNCH(neighbour_read, 1, 64, rank.stream, views[rank.index], windows[rank.index].handle);
    }
    for (Rank &rank : ranks)
        rank_wait(rank);

    for (Rank &rank : ranks) {
        int value;
        GPU_OK(GPU(SetDevice)(rank.device));
        rank_copy(rank, &value, windows[rank.index].memory, sizeof value);
        REQUIRE(value == 101 - rank.index, "rank %d read %d", rank.index, value);
        NCCL_OK(ncclDevCommDestroy(rank.comm, &views[rank.index]));
        window_close(rank, windows[rank.index]);
        NCCL_OK(ncclCommDestroy(rank.comm));
    }
    printf("Each rank read the other's window.\n");
}
