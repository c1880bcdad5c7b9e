/* The part of NCCL's API that ferry-bench calls, on top of MPI and host memory. Each collective is one MPI
 * call. MPI's default handler ends the job on an error. */
#include <mpi.h>
#include <nccl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define UNUSED __attribute__((unused))

enum { MAX_REQUESTS = 2 };

struct ncclComm {
    MPI_Comm mpi;
    int rank;
};

static const char *last_error = "";
static int live_comms;
static MPI_Request requests[MAX_REQUESTS];
static int request_count;

static ncclResult_t refuse(const char *cause)
{
    last_error = cause;
    return ncclInvalidUsage;
}

/* Floats that MPI lacks travel as integers of their size. */
static MPI_Datatype type_of(ncclDataType_t type)
{
    const MPI_Datatype types[ncclNumTypes] = {
        [ncclInt8] = MPI_INT8_T,       [ncclUint8] = MPI_UINT8_T,      [ncclInt32] = MPI_INT32_T,
        [ncclUint32] = MPI_UINT32_T,   [ncclInt64] = MPI_INT64_T,      [ncclUint64] = MPI_UINT64_T,
        [ncclFloat16] = MPI_UINT16_T,  [ncclFloat32] = MPI_FLOAT,      [ncclFloat64] = MPI_DOUBLE,
        [ncclBfloat16] = MPI_UINT16_T, [ncclFloat8e4m3] = MPI_UINT8_T, [ncclFloat8e5m2] = MPI_UINT8_T,
    };
    return types[type];
}

static MPI_Op op_of(ncclRedOp_t op)
{
    const MPI_Op ops[] = {
        [ncclSum] = MPI_SUM, [ncclProd] = MPI_PROD, [ncclMax] = MPI_MAX, [ncclMin] = MPI_MIN};
    return ops[op];
}

__attribute__((visibility("default"))) bool adapter_reduces(ncclDataType_t type, ncclRedOp_t op)
{
    return op < ncclAvg && type <= ncclFloat64 && type != ncclFloat16;
}

static size_t bytes_of(size_t count, ncclDataType_t type)
{
    int size = 0;
    MPI_Type_size(type_of(type), &size);
    return count * (size_t)size;
}

static bool is_own_block(const void *block, const void *whole, size_t count, ncclDataType_t type,
                         ncclComm_t comm)
{
    return block == (const char *)whole + (size_t)comm->rank * bytes_of(count, type);
}

/* Makes the call unless `count` is too large for it. */
#define COUNTED(count, call)                                                                                 \
    ((count) > INT_MAX ? refuse("MPI takes counts below 2^31") : (call) ? ncclSystemError : ncclSuccess)

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION);
    return ncclSuccess;
}

const char *ncclGetLastError(UNUSED ncclComm_t comm)
{
    return last_error;
}

ncclResult_t ncclGetUniqueId(UNUSED ncclUniqueId *id)
{
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, UNUSED ncclUniqueId id, int rank)
{
    int world_size = 0, world_rank = 0, threading = 0;
    if (!live_comms++)
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    if (world_size != ranks || world_rank != rank)
        return refuse("MPI sees other ranks than ferry-bench does; start them with mpirun");
    struct ncclComm *made = malloc(sizeof(*made));
    if (!made)
        return refuse("out of memory");
    made->rank = rank;
    MPI_Comm_dup(MPI_COMM_WORLD, &made->mpi);
    *comm = made;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    MPI_Comm_free(&comm->mpi);
    free(comm);
    if (!--live_comms)
        MPI_Finalize();
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(UNUSED ncclComm_t comm, ncclResult_t *error)
{
    *error = ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void **memory, size_t size)
{
    return MPI_Alloc_mem((MPI_Aint)size, MPI_INFO_NULL, (void *)memory) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory)
{
    return MPI_Free_mem(memory) ? ncclSystemError : ncclSuccess;
}

/* MPI's collectives take no registration. */
ncclResult_t ncclCommRegister(UNUSED ncclComm_t comm, UNUSED void *buffer, UNUSED size_t size, void **handle)
{
    *handle = NULL;
    return ncclSuccess;
}

/* The handle is the MPI window itself, which in Open MPI is a pointer. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, ncclWindow_t *window,
                                    UNUSED int flags)
{
    MPI_Win made = MPI_WIN_NULL;
    MPI_Win_create(buffer, (MPI_Aint)size, 1, MPI_INFO_NULL, comm->mpi, &made);
    *window = (ncclWindow_t)made;
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(UNUSED ncclComm_t comm, ncclWindow_t window)
{
    MPI_Win made = (MPI_Win)window;
    return MPI_Win_free(&made) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, UNUSED cudaStream_t stream)
{
    input = input == output ? MPI_IN_PLACE : input;
    return COUNTED(count, MPI_Allreduce(input, output, (int)count, type_of(type), op_of(op), comm->mpi));
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, UNUSED cudaStream_t stream)
{
    input = input == output && comm->rank == root ? MPI_IN_PLACE : input;
    return COUNTED(count, MPI_Reduce(input, output, (int)count, type_of(type), op_of(op), root, comm->mpi));
}

/* In place, MPI leaves the result at the start of the buffer and NCCL in the rank's own block. */
ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, UNUSED cudaStream_t stream)
{
    bool in_place = is_own_block(output, input, count, type, comm);
    ncclResult_t result = COUNTED(
        count, MPI_Reduce_scatter_block(in_place ? MPI_IN_PLACE : input, in_place ? (void *)input : output,
                                        (int)count, type_of(type), op_of(op), comm->mpi));
    if (result == ncclSuccess && in_place && output != input)
        memcpy(output, input, bytes_of(count, type));
    return result;
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, UNUSED cudaStream_t stream)
{
    input = is_own_block(input, output, count, type, comm) ? MPI_IN_PLACE : input;
    return COUNTED(
        count, MPI_Allgather(input, (int)count, type_of(type), output, (int)count, type_of(type), comm->mpi));
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          UNUSED cudaStream_t stream)
{
    return COUNTED(
        count, MPI_Alltoall(input, (int)count, type_of(type), output, (int)count, type_of(type), comm->mpi));
}

/* MPI_Bcast has one buffer, so out of place the root copies too. */
ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, UNUSED cudaStream_t stream)
{
    void *buffer = comm->rank == root ? (void *)input : output;
    ncclResult_t result = COUNTED(count, MPI_Bcast(buffer, (int)count, type_of(type), root, comm->mpi));
    if (result == ncclSuccess && buffer != output)
        memcpy(output, input, bytes_of(count, type));
    return result;
}

ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, UNUSED cudaStream_t stream)
{
    input = comm->rank == root && is_own_block(input, output, count, type, comm) ? MPI_IN_PLACE : input;
    return COUNTED(count, MPI_Gather(input, (int)count, type_of(type), output, (int)count, type_of(type),
                                     root, comm->mpi));
}

ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, UNUSED cudaStream_t stream)
{
    output = comm->rank == root && is_own_block(output, input, count, type, comm) ? MPI_IN_PLACE : output;
    return COUNTED(count, MPI_Scatter(input, (int)count, type_of(type), output, (int)count, type_of(type),
                                      root, comm->mpi));
}

/* A group holds a send and a receive, and they come in no other way. */
ncclResult_t ncclGroupStart(void)
{
    request_count = 0;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      UNUSED cudaStream_t stream)
{
    if (request_count == MAX_REQUESTS)
        return refuse("the group is full");
    return COUNTED(
        count, MPI_Isend(input, (int)count, type_of(type), peer, 0, comm->mpi, &requests[request_count++]));
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      UNUSED cudaStream_t stream)
{
    if (request_count == MAX_REQUESTS)
        return refuse("the group is full");
    return COUNTED(
        count, MPI_Irecv(output, (int)count, type_of(type), peer, 0, comm->mpi, &requests[request_count++]));
}

ncclResult_t ncclGroupEnd(void)
{
    return MPI_Waitall(request_count, requests, MPI_STATUSES_IGNORE) ? ncclSystemError : ncclSuccess;
}
