/* Bad arguments are refused by name, and leave the communicator as it was. */
#include "tests/conformance/conformance.h"

TestSuite(arguments, .timeout = TEST_SECONDS);

#define CHECK_INVALID(call, name) CHECK_REFUSED(call, ncclInvalidArgument, name)

struct arguments {
    const void *in;
    void *out;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root; /* or peer */
    ncclComm_t comm;
    void *stream;
};

/* Each of these makes every call that has a certain parameter, and expects `name` in the refusal. */

static void reductions_refuse(struct arguments a, const char *name)
{
    CHECK_INVALID(ncclAllReduce(a.in, a.out, 1, a.type, a.op, a.comm, a.stream), name);
    CHECK_INVALID(ncclAllReduceWithBias(a.in, a.out, 1, a.type, a.op, a.comm, a.stream, a.in ? a.in : a.out),
                  name);
    CHECK_INVALID(ncclReduce(a.in, a.out, 1, a.type, a.op, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclReduceScatter(a.in, a.out, 1, a.type, a.op, a.comm, a.stream), name);
}

static void rooted_refuse(struct arguments a, const char *name)
{
    CHECK_INVALID(ncclReduce(a.in, a.out, 1, a.type, a.op, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclBroadcast(a.in, a.out, 1, a.type, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclGather(a.in, a.out, 1, a.type, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclScatter(a.in, a.out, 1, a.type, a.root, a.comm, a.stream), name);
}

static void collectives_refuse(struct arguments a, const char *name)
{
    static const size_t counts[] = {1, 1}, starts[] = {0, 1};
    reductions_refuse(a, name);
    rooted_refuse(a, name);
    CHECK_INVALID(ncclAllGather(a.in, a.out, 1, a.type, a.comm, a.stream), name);
    CHECK_INVALID(ncclAlltoAll(a.in, a.out, 1, a.type, a.comm, a.stream), name);
    CHECK_INVALID(ncclAllToAll(a.in, a.out, 1, a.type, a.comm, a.stream), name);
    CHECK_INVALID(ncclAlltoAllv(a.in, counts, starts, a.out, counts, starts, a.type, a.comm, a.stream), name);
    CHECK_INVALID(ncclAllToAllv(a.in, counts, starts, a.out, counts, starts, a.type, a.comm, a.stream), name);
}

/* The calls with a single buffer. */
static void singles_refuse(struct arguments a, const char *name, const char *bcast_name)
{
    CHECK_INVALID(ncclSend(a.out, 1, a.type, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclRecv(a.out, 1, a.type, a.root, a.comm, a.stream), name);
    CHECK_INVALID(ncclBcast(a.out, 1, a.type, a.root, a.comm, a.stream), bcast_name);
}

static void operations_check(const struct arguments good)
{
    struct arguments bad = good;
    bad.comm = NULL;
    collectives_refuse(bad, "comm ");
    singles_refuse(bad, "comm ", "comm ");
    bad = good;
    bad.in = NULL;
    collectives_refuse(bad, "sendbuff");
    bad = good;
    bad.out = NULL;
    collectives_refuse(bad, "recvbuff");
    singles_refuse(bad, "buff", "buff");
    for (int high = 0; high <= 1; high++) {
        bad = good;
        bad.type = high ? ncclNumTypes : (ncclDataType_t)-1;
        collectives_refuse(bad, "datatype");
        singles_refuse(bad, "datatype", "datatype");
        bad = good;
        bad.op = high ? ncclNumOps : (ncclRedOp_t)-1;
        reductions_refuse(bad, "op ");
        bad = good;
        bad.root = high ? 2 : -1;
        rooted_refuse(bad, "root");
        singles_refuse(bad, "peer", "root");
    }
}

static void oddities_check(const struct arguments a)
{
    static const size_t counts[] = {1, 1};
    CHECK_INVALID(ncclAllReduceWithBias(a.in, a.out, 1, a.type, a.op, a.comm, a.stream, NULL), "acc");
    CHECK_INVALID(ncclAlltoAllv(a.in, NULL, counts, a.out, counts, counts, a.type, a.comm, a.stream),
                  "sendcounts");
    CHECK_INVALID(ncclAlltoAllv(a.in, counts, counts, a.out, counts, NULL, a.type, a.comm, a.stream),
                  "rdispls");
    CHECK_INVALID(ncclAllGather(a.in, a.out, SIZE_MAX / 2, a.type, a.comm, a.stream), "count");
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "group");
    CHECK_REFUSED(ncclSend(a.in, 1, a.type, a.root, a.comm, a.stream), ncclInvalidUsage, "recv");
}

static void operators_check(const struct arguments good, ncclComm_t other)
{
    struct arguments bad = good;
    double scalar = 2;
    CHECK_INVALID(ncclRedOpCreatePreMulSum(&bad.op, NULL, good.type, ncclScalarHostImmediate, good.comm),
                  "scalar");
    CHECK_INVALID(
        ncclRedOpCreatePreMulSum(&bad.op, &scalar, ncclNumTypes, ncclScalarHostImmediate, good.comm),
        "datatype");
    CHECK_INVALID(ncclRedOpCreatePreMulSum(&bad.op, &scalar, good.type, ncclScalarHostImmediate, NULL),
                  "comm ");
    CHECK_INVALID(ncclRedOpDestroy(ncclSum, good.comm), "op ");

    CHECK_NCCL(ncclRedOpCreatePreMulSum(&bad.op, &scalar, ncclFloat64, ncclScalarHostImmediate, good.comm));
    reductions_refuse(bad, "datatype");
    bad.type = ncclFloat64;
    bad.comm = other;
    reductions_refuse(bad, "op ");
    bad.comm = good.comm;
    CHECK_NCCL(ncclRedOpDestroy(bad.op, good.comm));
    reductions_refuse(bad, "op ");
    CHECK_INVALID(ncclRedOpDestroy(bad.op, good.comm), "op ");
}

/* As in NCCL, a group with a refused call ends with that error, and runs nothing. */
static void spoilt_group_check(const struct arguments a)
{
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(a.in, a.out, 1, a.type, a.op, a.comm, a.stream));
    CHECK_INVALID(ncclBroadcast(a.in, a.out, 1, a.type, 9, a.comm, a.stream), "root");
    CHECK_INVALID(ncclGroupEnd(), "root");
}

static void queries_check(ncclComm_t comm)
{
    int value = 0;
    ncclResult_t state = ncclSuccess;
    CHECK_INVALID(ncclGetVersion(NULL), "version");
    CHECK_INVALID(ncclCommCount(NULL, &value), "comm ");
    CHECK_INVALID(ncclCommCount(comm, NULL), "count is");
    CHECK_INVALID(ncclCommUserRank(NULL, &value), "comm ");
    CHECK_INVALID(ncclCommUserRank(comm, NULL), "rank is");
    CHECK_INVALID(ncclCommCuDevice(NULL, &value), "comm ");
    CHECK_INVALID(ncclCommCuDevice(comm, NULL), "device is");
    CHECK_INVALID(ncclCommGetAsyncError(NULL, &state), "comm ");
    CHECK_INVALID(ncclCommGetAsyncError(comm, NULL), "asyncError is");
    CHECK_INVALID(ncclMemAlloc(NULL, 1), "ptr");
    CHECK_CONTAINS(ncclGetLastError(comm), "ptr");
    for (ncclResult_t result = ncclSuccess; result <= ncclNumResults; result++)
        for (ncclResult_t earlier = ncclSuccess; earlier < result; earlier++)
            CHECK(strcmp(ncclGetErrorString(result), ncclGetErrorString(earlier)) != 0);
}

static void inits_check(void)
{
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    ncclConfig_t config = {0};
    CHECK_INVALID(ncclGetUniqueId(NULL), "uniqueId is");
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_INVALID(ncclCommInitRank(NULL, 1, id, 0), "comm ");
    CHECK_INVALID(ncclCommInitRank(&comm, 0, id, 0), "nranks");
    CHECK_INVALID(ncclCommInitRank(&comm, 2, id, 2), "rank ");
    CHECK_INVALID(ncclCommInitRank(&comm, 2, id, -1), "rank ");
    CHECK_INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "nId");
    CHECK_INVALID(ncclCommInitAll(&comm, -1, NULL), "ndev");
    CHECK_INVALID(ncclCommSplit(NULL, 0, 0, &comm, NULL), "comm ");
    CHECK_INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "NCCL_CONFIG_INITIALIZER");
    config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
    config.blocking = 2;
    CHECK_INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking");
    config.blocking = 1;
    config.minCTAs = 8;
    config.maxCTAs = 4;
    CHECK_INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "minCTAs");
    CHECK(comm == NULL);
    CHECK_NCCL(ncclCommInitRank(&comm, 1, id, 0));
    CHECK_NCCL(ncclCommDestroy(comm));
}

/* Only rank 1 errs, so a refused call that still counted would put it out of step with rank 0. */
static void refusals_check(struct rank *rank)
{
    struct context context = context_open(rank), other = context_open(rank);
    char *memory = context_take(&context, 512);
    const struct arguments good = {memory, memory + 256, ncclFloat32,   ncclSum,
                                   1,      context.comm, context.stream};
    if (rank->index == 1) {
        operations_check(good);
        oddities_check(good);
        operators_check(good, other.comm);
        spoilt_group_check(good);
        queries_check(context.comm);
        inits_check();
    }
    context_exercise(&context);
    context_exercise(&other);
    CHECK_EQ(device_take_last_error(), 0);
    context_close(&other);
    context_close(&context);
}

Test(arguments, that_are_bad_are_named_and_do_no_harm)
{
    processes_run(2, refusals_check);
}
