/* The libraries under test. Each is opened privately, so that several with the same symbols can coexist. */
#pragma once

#include "tests/bench/options.h"

#include <nccl.h>

#define LIBRARY_CALLS(X)                                                                                     \
    X(ncclGetVersion)                                                                                        \
    X(ncclGetErrorString)                                                                                    \
    X(ncclGetLastError)                                                                                      \
    X(ncclGetUniqueId)                                                                                       \
    X(ncclCommInitRank)                                                                                      \
    X(ncclCommDestroy)                                                                                       \
    X(ncclCommAbort)                                                                                         \
    X(ncclCommGetAsyncError)                                                                                 \
    X(ncclMemAlloc)                                                                                          \
    X(ncclMemFree)                                                                                           \
    X(ncclCommRegister)                                                                                      \
    X(ncclCommDeregister)                                                                                    \
    X(ncclCommWindowRegister)                                                                                \
    X(ncclCommWindowDeregister)                                                                              \
    X(ncclRedOpCreatePreMulSum)                                                                              \
    X(ncclRedOpDestroy)                                                                                      \
    X(ncclGroupStart)                                                                                        \
    X(ncclGroupEnd)                                                                                          \
    X(ncclGroupSimulateEnd)                                                                                  \
    X(ncclAllReduce)                                                                                         \
    X(ncclAllGather)                                                                                         \
    X(ncclReduceScatter)                                                                                     \
    X(ncclAlltoAll)                                                                                          \
    X(ncclBroadcast)                                                                                         \
    X(ncclReduce)                                                                                            \
    X(ncclGather)                                                                                            \
    X(ncclScatter)                                                                                           \
    X(ncclSend)                                                                                              \
    X(ncclRecv)

struct library {
    const struct library_choice *choice;
    char name[32];
    char path[PATH_MAX];
    int version;
    void *handle;
    ncclComm_t comm;

    /* NULL where the library lacks the function. */
#define LIBRARY_FIELD(function) __typeof__(function) *(function);
    LIBRARY_CALLS(LIBRARY_FIELD)
#undef LIBRARY_FIELD
    /* Only an adapter has this. It tells which reductions are on offer. */
    bool (*adapter_reduces)(ncclDataType_t type, ncclRedOp_t op);
};

/* Ferry comes first. */
extern struct library libraries[MAX_LIBRARIES];

/* Calls a function of the library, and ends the run if that is missing or fails. */
#define CALL(library, function, ...)                                                                         \
    ((library)->function ? library_check(library, #function, (library)->function(__VA_ARGS__))               \
                         : library_lacks(library, #function))

void library_check(const struct library *library, const char *function, ncclResult_t result);
__attribute__((noreturn)) void library_lacks(const struct library *library, const char *function);

void libraries_open(void);

/* Puts the library's --env settings into the environment, in place of the last one's. Comes before calls. */
void library_enter(struct library *library);

/* Makes a communicator of all ranks. */
ncclComm_t library_connect(const struct library *library);

/* Aborts the communicator that may have kernels running. */
void libraries_abort(void);

/* Memory from the library's allocator, registered or made a window; or plain memory. */
struct buffer {
    enum memory memory;
    size_t size;
    void *data;
    void *registration;
    ncclWindow_t window;
};

struct buffer buffer_alloc(const struct library *library, enum memory memory, size_t size);
void buffer_register(const struct library *library, struct buffer *buffer);
void buffer_deregister(const struct library *library, struct buffer *buffer);
/* Deregisters too. */
void buffer_free(const struct library *library, struct buffer *buffer);
