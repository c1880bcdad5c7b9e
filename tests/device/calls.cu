/* Every call of nccl_device.h, in kernels that check what they see. */
#include "tests/device/expect.h"

enum { THREADS = 128, ROUNDS = 6, MOST_RANKS = 16 };

constexpr cuda::memory_order BOTH = cuda::memory_order_acq_rel;

__device__ static uint64_t mark(int rank, int round)
{
    return 1000 * (uint64_t)(round + 1) + (uint64_t)rank;
}

/* Pointers. */

__global__ void pointers_kernel(KernelArgs args, ncclDevResourceHandle buffer, void *own,
                                void *next_from_host)
{
    const ncclDevComm &comm = args.comm;
    ncclTeam world = ncclTeamWorld(comm), lsa = ncclTeamLsa(comm), rail = ncclTeamRail(comm);
    ncclWindow_t window = args.words.window;
    int first = comm.rank - comm.lsaRank;

    EXPECT(lsa.nRanks * rail.nRanks == world.nRanks &&
           ncclTeamRankToWorld(comm, rail, rail.rank) == comm.rank);
    EXPECT(ncclGetLocalPointer(window, 8) == (char *)own + 8 &&
           (args.words + 3 - 2).localPtr() == (uint64_t *)own + 1);
    EXPECT(ncclGetLsaPointer(window, 8, (lsa.rank + 1) % lsa.nRanks) == next_from_host);
    EXPECT(!ncclGetLsaMultimemPointer(window, 0, comm) &&
           !ncclGetResourceBufferLsaMultimemPointer(comm, buffer));
    EXPECT((uintptr_t)ncclGetResourceBufferLocalPointer(comm, buffer) % 1024 == 0);
    if (threadIdx.x == 0) {
        args.words.localPtr()[1] = mark(comm.rank, 0);
        *(uint64_t *)ncclGetResourceBufferLocalPointer(comm, buffer) += mark(comm.rank, 1);
    }
    ncclBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), ncclTeamTagLsa(), comm, 0);
    barrier.sync(ncclCoopCta(), BOTH);
    for (int peer = 0; peer < world.nRanks; peer++) {
        uint64_t *word = (args.words + 1).peerPtr(peer);
        EXPECT(word == ncclGetPeerPointer(window, 8, world, peer));
        EXPECT(ncclTeamRankIsMember(lsa, world, peer) ? word && *word == mark(peer, 0) : !word);
    }
    for (int peer = 0; peer < lsa.nRanks; peer++) {
        uint64_t *word = (uint64_t *)ncclGetResourceBufferLsaPointer(comm, buffer, peer);
        EXPECT(*word == mark(first + peer, 1) &&
               word == ncclGetResourceBufferPeerPointer(comm, buffer, lsa, peer));
    }
    barrier.lsaBarrier().sync(ncclCoopCta(), BOTH);
}

static void pointers(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevResourceRequirements resource = {};
    ncclDevResourceHandle buffer;
    ncclTeam lsa = ncclTeamLsa(rank.comm);
    void *next;

    resource.bufferSize = 8;
    resource.bufferAlign = 1024;
    resource.outBufferHandle = &buffer;
    requirements.resourceRequirementsList = &resource;
    requirements.barrierCount = 1;
    Fixture fixture(rank, requirements);
    NCCL_OK(ncclGetLsaDevicePointer(fixture.window.handle, 8, (lsa.rank + 1) % lsa.nRanks, &next));
    LAUNCH(pointers_kernel, 1, THREADS, rank.stream, fixture.args, buffer, fixture.window.memory, next);
    fixture.check();
    fixture.close();
}

/* Barriers. In each round every rank of a team marks a word of every other, and after the barrier finds all.
 */

template <typename Coop, typename Write, typename Barrier>
__device__ static void rounds_run(const KernelArgs &args, Coop coop, ncclTeam team, int place, Write write,
                                  Barrier barrier)
{
    for (int round = 0; round < ROUNDS; round++) {
        ncclSymPtr<uint64_t> marks = args.words + (2 * place + round % 2) * MOST_RANKS;
        for (int peer = coop.size() - 1 - coop.thread_rank(); peer < team.nRanks; peer += coop.size())
            write(team, peer, marks + team.rank, mark(team.rank, round));
        barrier();
        for (int peer = 0; peer < team.nRanks; peer++)
            EXPECT(marks.localPtr()[peer] == mark(peer, round));
    }
    barrier();
    if (coop.thread_rank() == 0)
        for (int word = 0; word < 2 * MOST_RANKS; word++)
            args.words.localPtr()[2 * place * MOST_RANKS + word] = 0;
    barrier();
}

template <typename Coop>
__device__ static void lsa_rounds(const KernelArgs &args, Coop coop, ncclTeam team,
                                  ncclLsaBarrierHandle handle, int index, int place)
{
    ncclLsaBarrierSession<Coop> barrier(coop, args.comm, team, handle, index);

    rounds_run(
        args, coop, team, place,
        [](ncclTeam in, int peer, ncclSymPtr<uint64_t> to, uint64_t value) { *to.peerPtr(in, peer) = value; },
        [&] {
            barrier.arrive(coop, cuda::memory_order_release);
            barrier.wait(coop, cuda::memory_order_acquire);
        });
}

__global__ void lsa_barriers_kernel(KernelArgs args, ncclTeam column, ncclLsaBarrierHandle own)
{
    ncclTeam lsa = ncclTeamLsa(args.comm);
    int warp = (int)threadIdx.x / ncclCoopWarp().size();

    if (blockIdx.x == 0)
        lsa_rounds(args, ncclCoopCta(), lsa, args.comm.lsaBarrier, 0, 0);
    else if (blockIdx.x == 1)
        lsa_rounds(args, ncclCoopCta(), column, own, 1, 1);
    else if (warp == 0)
        lsa_rounds(args, ncclCoopWarp(), lsa, args.comm.lsaBarrier, 1, 2);
    else if (threadIdx.x == THREADS - 1)
        lsa_rounds(args, ncclCoopThread(), lsa, args.comm.lsaBarrier, 2, 3);
}

static void lsa_barriers(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclTeam lsa = ncclTeamLsa(rank.comm), column = ncclTeamOuterFactor(lsa, lsa.nRanks % 2 ? 1 : 2);
    ncclDevResourceRequirements resource;
    ncclLsaBarrierHandle own;

    NCCL_OK(ncclLsaBarrierCreateRequirement(column, 2, &own, &resource));
    requirements.resourceRequirementsList = &resource;
    requirements.lsaBarrierCount = 3;
    Fixture fixture(rank, requirements);
    REQUIRE(fixture.args.comm.ginContextCount == 0, "LSA barriers took GIN contexts");
    for (int launch = 0; launch < 2; launch++)
        LAUNCH(lsa_barriers_kernel, 3, THREADS, rank.stream, fixture.args, column, own);
    fixture.check();
    fixture.close();
}

__global__ void gin_barriers_kernel(KernelArgs args, ncclGinBarrierHandle own)
{
    const ncclDevComm &comm = args.comm;
    ncclTeam world = ncclTeamWorld(comm), rail = ncclTeamRail(comm);
    ncclGin gin(comm, (int)blockIdx.x);
    ncclCoopCta cta;
    int place = (int)blockIdx.x;
    auto put = [&](ncclTeam team, int peer, ncclSymPtr<uint64_t> to, uint64_t value) {
        ncclGin(comm, place == 3 ? peer : place).putValue(team, peer, to, value);
    };

    if (place == 0) {
        rounds_run(args, cta, world, place, put, [&] { ncclBarrier(cta, ncclTeamTagWorld(), gin, 0); });
    } else if (place == 1) {
        ncclBarrierSession<ncclCoopCta> barrier(cta, ncclTeamTagRail(), gin, 1);
        rounds_run(args, cta, rail, place, put, [&] { barrier.sync(cta, BOTH, ncclGinFenceLevel::Put); });
        rounds_run(args, cta, rail, place, put, [&] { ncclGinBarrier(cta, gin, ncclTeamTagRail(), 0); });
    } else if (place == 2) {
        rounds_run(args, cta, world, place, put, [&] { ncclGinBarrier(cta, gin, world, own, 0); });
    } else {
        ncclGinBarrierSession<ncclCoopCta> barrier(cta, ncclGinAllContexts(comm), ncclTeamTagWorld(), 0);
        rounds_run(args, cta, world, place, put,
                   [&] { EXPECT(barrier.sync(cta, BOTH, Put, ~0ull) == ncclSuccess); });
    }
}

static void gin_barriers(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevResourceRequirements resource;
    ncclGinBarrierHandle own;

    NCCL_OK(ncclGinBarrierCreateRequirement(rank.comm, ncclTeamWorld(rank.comm), 1, &own, &resource));
    requirements.resourceRequirementsList = &resource;
    requirements.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    requirements.barrierCount = 2;
    requirements.railGinBarrierCount = requirements.worldGinBarrierCount = 1;
    Fixture fixture(rank, requirements);
    LAUNCH(gin_barriers_kernel, 4, THREADS, rank.stream, fixture.args, own);
    fixture.check();
    fixture.close();
}

/* Rank 1 arrives only once rank 0 has timed out, and says so by a store. */
__global__ void timeout_kernel(KernelArgs args)
{
    ncclCoopThread thread;
    ncclLsaBarrierSession<ncclCoopThread> barrier(thread, args.comm, ncclTeamTagLsa(), 0);

    if (args.comm.rank == 0) {
        EXPECT(barrier.sync(thread, BOTH, 100000) == ncclTimeout);
        FERRY_STORE(args.words.lsaPtr(1), (uint64_t)1);
        EXPECT(barrier.wait(thread, BOTH, ~0ull) == ncclSuccess);
    } else {
        ncclGin(args.comm, 0).waitSignal(thread, args.words.window, 0, 1);
        barrier.sync(thread, BOTH);
    }
}

static void timeout(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;

    requirements.lsaBarrierCount = 1;
    Fixture fixture(rank, requirements);
    LAUNCH(timeout_kernel, 1, 1, rank.stream, fixture.args);
    fixture.check();
    fixture.close();
}

/* Operations, each to the next rank. */

enum { SOURCE = 0, TARGET = 1000, FETCHED = 2000, VALUES = 3000, WORD_SIGNAL = 3010, LENGTH = 777 };
enum : ncclGinSignal_t { LANDED, ADDED, FLOOD, WRAPPING, SIGNALS };
enum { FLOOD_EACH = 20 }; /* from all threads, more than twice what a queue holds */

struct Ring {
    ncclGin gin;
    ncclTeam world;
    int next, previous;
    ncclCoopCta cta;

    __device__ void meet() const
    {
        ncclBarrier(cta, ncclTeamTagWorld(), gin, 0);
    }
};

__device__ static void transfers_check(const KernelArgs &args, const Ring &ring)
{
    const ncclGin &gin = ring.gin;
    ncclWindow_t window = args.words.window;
    uint64_t *own = args.words.localPtr();
    ncclGinRequest_t request;

    for (int at = threadIdx.x; at < LENGTH; at += THREADS)
        own[SOURCE + at] = mark(ring.world.rank, at);
    gin.put(ring.world, ring.next, args.words + TARGET, args.words + SOURCE, LENGTH, ncclGin_None(),
            ncclGin_CounterInc{1}, ring.cta, ncclGin_None(), cuda::thread_scope_thread,
            cuda::thread_scope_device);
    gin.signal(ring.world, ring.next, ncclGin_StrongSignalInc{LANDED}, ring.cta);
    gin.waitSignal(ring.cta, LANDED, 1);
    for (int at = threadIdx.x; at <= LENGTH; at += THREADS)
        EXPECT(own[TARGET + at] == (at < LENGTH ? mark(ring.previous, at) : 0));
    gin.waitCounter(ring.cta, 1, 1);
    EXPECT(gin.readCounter(0) == 0 && gin.readCounter(1) == 1 &&
           ncclGin(args.comm, 0).readSignal(LANDED) == 0);

    ring.meet();
    gin.get(ring.world, ring.next, window, SOURCE * 8, window, FETCHED * 8, LENGTH * 8, ring.cta);
    gin.flushAsync(ring.world, ring.next, &request, ring.cta);
    gin.wait(request, ring.cta);
    for (int at = threadIdx.x; at <= LENGTH; at += THREADS)
        EXPECT(own[FETCHED + at] == (at < LENGTH ? mark(ring.next, at) : 0));
}

__device__ static void values_check(const KernelArgs &args, const Ring &ring)
{
    const ncclGin &gin = ring.gin;
    ncclWindow_t window = args.words.window;
    const uint64_t *own = args.words.localPtr();

    if (threadIdx.x == 0) {
        gin.putValue(ring.world, ring.next, window, VALUES * 8 + 1, (uint8_t)0x11);
        gin.putValue(ring.world, ring.next, window, VALUES * 8 + 2, (uint16_t)0x3322);
        gin.putValue(ring.world, ring.next, window, VALUES * 8 + 4, 0x77665544u);
        gin.putValue(ring.world, ring.next, window, VALUES * 8 + 9, 0x44332211u,
                     ncclGin_VASignalInc{window, WORD_SIGNAL * 8});
        gin.signal(ring.world, ring.next, ncclGin_VASignalAdd{window, WORD_SIGNAL * 8, 40});
    }
    gin.waitSignal(ring.cta, window, WORD_SIGNAL * 8, 41);
    EXPECT(own[VALUES] == 0x7766554433221100 && own[VALUES + 1] == 0x4433221100);
    EXPECT(gin.readSignal(window, WORD_SIGNAL * 8) == 41);
}

__device__ static void signals_check(const KernelArgs &args, const Ring &ring)
{
    const ncclGin &gin = ring.gin;
    uint32_t before, delta;

    gin.signal(ring.world, ring.next, ncclGin_SignalAdd{ADDED, 7}, ring.cta);
    gin.waitSignalFollowShadow(ring.cta, ADDED, 1u, &before, &delta);
    EXPECT(before == 0 && delta == 7 && *gin.getSignalShadowPtr(ADDED) == 7);

    for (int sent = 0; sent < FLOOD_EACH; sent++)
        gin.signal(ring.world, ring.next, ncclGin_SignalInc{FLOOD});
    gin.increaseSignalShadow(FLOOD, FLOOD_EACH);
    gin.waitSignalMeetShadow(ring.cta, FLOOD);

    gin.signal(ring.world, ring.next, ncclGin_SignalAdd{WRAPPING, 0xf0}, ring.cta);
    ring.meet();
    EXPECT(gin.readSignal(FLOOD) == FLOOD_EACH * THREADS);
    ring.meet();
    gin.signal(ring.world, ring.next, ncclGin_SignalAdd{WRAPPING, 0x20}, ring.cta);
    gin.waitSignal(ring.cta, WRAPPING, 0x10, 8);
    EXPECT(gin.readSignal(WRAPPING, 8) == 0x10 && gin.readSignal(WRAPPING) == 0x110);
}

__global__ void operations_kernel(KernelArgs args)
{
    ncclTeam world = ncclTeamWorld(args.comm);
    Ring ring = {ncclGin(args.comm, 1),
                 world,
                 (world.rank + 1) % world.nRanks,
                 (world.rank + world.nRanks - 1) % world.nRanks,
                 {}};

    transfers_check(args, ring);
    values_check(args, ring);
    signals_check(args, ring);
    ring.meet();
    if (threadIdx.x == 0) {
        for (ncclGinSignal_t signal = 0; signal < SIGNALS; signal++)
            ring.gin.resetSignal(signal);
        ring.gin.resetSignal(args.words.window, WORD_SIGNAL * 8);
        ring.gin.resetCounter(1);
    }
    ring.meet();
}

/* The second launch finds everything reset. */
static void operations(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;

    requirements.ginSignalCount = SIGNALS;
    requirements.ginCounterCount = 2;
    requirements.barrierCount = 1;
    Fixture fixture(rank, requirements);
    for (int launch = 0; launch < 2; launch++)
        LAUNCH(operations_kernel, 1, THREADS, rank.stream, fixture.args);
    fixture.check();
    fixture.close();
}

/* The kernel ends without a flush, so its signal may still be queued when the device communicator goes. */
__global__ void parting_kernel(KernelArgs args)
{
    ncclGin gin(args.comm, 15);

    if (args.comm.rank == 0)
        gin.signal(ncclTeamWorld(args.comm), 1, ncclGin_SignalAdd{0, 5});
    else
        gin.waitSignal(ncclCoopThread(), 0, 5);
    EXPECT(args.comm.ginContextCount == 16 && gin.readSignal(0) == 5u * args.comm.rank);
}

/* In all, more queues than a rank may have at once. */
static void churn(Rank &rank)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;

    requirements.ginSignalCount = 1;
    requirements.ginContextCount = 1000;
    for (int round = 0; round < 10; round++) {
        Fixture fixture(rank, requirements);
        LAUNCH(parting_kernel, 1, 1, rank.stream, fixture.args);
        fixture.check();
        fixture.close();
    }
}

int main(int argc, char **argv)
{
    return scenarios_main(argc, argv,
                          {{"pointers", pointers},
                           {"lsa_barriers", lsa_barriers},
                           {"gin_barriers", gin_barriers},
                           {"timeout", timeout},
                           {"operations", operations},
                           {"churn", churn}});
}
