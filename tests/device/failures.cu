/* Kernels whose waits cannot end well. The last rank is the one that fails the others. */
#include <signal.h>

#include "tests/device/expect.h"

enum Wait { BARRIER, SIGNAL, BAD_PUT };

__global__ void waiting_kernel(KernelArgs args, Wait wait)
{
    ncclGin gin(args.comm, 0);
    ncclCoopCta cta;

    if (wait == BAD_PUT) {
        gin.put(ncclTeamWorld(args.comm), 0, args.words + 1000 * WORDS, args.words, 1, ncclGin_None(),
                ncclGin_None(), cta);
        gin.flush(cta);
    }
    for (int round = 0; round < 100; round++) {
        if (wait == SIGNAL)
            gin.waitSignal(cta, 0, 1);
        else
            ncclBarrier(cta, ncclTeamTagWorld(), gin, blockIdx.x);
        args.words.lsaPtr(0)[1] = 1; /* mapped until the kernel ends, even after an abort */
    }
}

static Fixture fixture_open(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;

    requirements.ginSignalCount = 1;
    requirements.barrierCount = 2;
    return Fixture(rank, requirements);
}

static bool is_last(const Rank &rank)
{
    return rank.index == rank.count - 1;
}

static void expect_running(const Rank &rank)
{
    usleep(300000);
    REQUIRE(GPU(StreamQuery)(rank.stream) == GPU(ErrorNotReady), "rank %d: the kernel looks complete",
            rank.index);
}

/* The kernel stays until the error has been read, and then ends. */
static void expect_failure(Fixture &fixture, Wait wait, int culprit, const char *deed)
{
    Rank &rank = fixture.rank;
    ncclResult_t state = ncclSuccess;
    char name[32];

    LAUNCH(waiting_kernel, wait == BAD_PUT ? 1 : 2, 64, rank.stream, fixture.args, wait);
    expect_running(rank);
    for (time_t deadline = time(NULL) + PATIENCE_SECONDS; !state && time(NULL) < deadline; usleep(1000))
        NCCL_OK(ncclCommGetAsyncError(rank.comm, &state));
    if (!state)
        ncclCommAbort(rank.comm);
    GPU_OK(GPU(StreamSynchronize)(rank.stream));
    snprintf(name, sizeof name, "rank %d ", culprit);
    REQUIRE(state == ncclRemoteError && strstr(ncclGetLastError(NULL), name) &&
                strstr(ncclGetLastError(NULL), deed),
            "rank %d got %d: %s", rank.index, state, ncclGetLastError(NULL));
    fixture.close();
}

template <Wait wait>
static void peer_dies(Rank &rank)
{
    Fixture fixture = fixture_open(rank);

    if (is_last(rank))
        exit(0);
    expect_failure(fixture, wait, rank.count - 1, "died");
}

static void peer_leaves(Rank &rank)
{
    Fixture fixture = fixture_open(rank);

    if (!is_last(rank))
        expect_failure(fixture, BARRIER, rank.count - 1, "destroyed the communicator");
}

static void bad_put(Rank &rank)
{
    Fixture fixture = fixture_open(rank);

    expect_failure(fixture, BAD_PUT, rank.index, "does not exist");
}

/* The device communicator is still alive, and the kernel still running, when the communicator goes. */
static void own_abort(Rank &rank)
{
    Fixture fixture = fixture_open(rank);

    if (!is_last(rank)) {
        expect_failure(fixture, SIGNAL, rank.count - 1, "aborted");
        return;
    }
    LAUNCH(waiting_kernel, 2, 64, rank.stream, fixture.args, SIGNAL);
    expect_running(rank);
    NCCL_OK(ncclCommAbort(rank.comm));
    rank.comm = NULL;
    GPU_OK(GPU(StreamSynchronize)(rank.stream));
}

static void never_asks(Rank &rank)
{
    Fixture fixture = fixture_open(rank);

    if (is_last(rank))
        exit(0);
#ifdef __HIP__ /* HIP 6.3 answers any fault of a kernel with abort(). */
    signal(SIGABRT, [](int) { _exit(0); });
#endif
    LAUNCH(waiting_kernel, 2, 64, rank.stream, fixture.args, BARRIER);
    REQUIRE(GPU(StreamSynchronize)(rank.stream) != GPU(Success), "the stream was not faulted");
    _exit(0);
}

int main(int argc, char **argv)
{
    return scenarios_main(argc, argv,
                          {{"dies_in_barrier", peer_dies<BARRIER>},
                           {"dies_before_signal", peer_dies<SIGNAL>},
                           {"leaves", peer_leaves},
                           {"bad_put", bad_put},
                           {"own_abort", own_abort},
                           {"never_asks", never_asks}});
}
