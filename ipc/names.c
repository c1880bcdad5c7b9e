/* The names of operations, types, operators and failures. */
#include "ipc/names.h"

#include <errno.h>

#include "ipc/status_page.h"

const char *operation_name(unsigned kind)
{
    static const char *const names[OPERATION_KIND_COUNT] = {
        "none",   "AllReduce",     "AllReduceWithBias", "AllReduceRmsNorm",
        "Reduce", "ReduceScatter", "AllGather",         "Broadcast",
        "Gather", "Scatter",       "AlltoAll",          "AlltoAllv",
        "Send",   "Recv",
    };
    return NAME_IN(names, kind);
}

const char *type_name(unsigned type)
{
    static const char *const names[] = {
        "int8",    "uint8",   "int32",   "uint32",   "int64",      "uint64",
        "float16", "float32", "float64", "bfloat16", "float8e4m3", "float8e5m2",
    };
    return NAME_IN(names, type);
}

const char *operator_name(unsigned op)
{
    static const char *const names[] = {"sum", "prod", "max", "min", "avg", "premulsum"};
    return NAME_IN(names, op);
}

const char *failure_cause_text(unsigned cause)
{
    static const char aborted[] = "aborted the communicator",
                      died[] = "died, or exited without destroying the communicator",
                      left[] = "destroyed the communicator while an operation still needed it";
    static const char *const texts[] = {
        [FAILURE_NONE] = "failed",
        [FAILURE_ABORTED] = aborted,
        [FAILURE_DIED] = died,
        [FAILURE_MISMATCH] = "found a mismatch between its call and a peer's, and reports the details",
        [FAILURE_LEFT] = left,
        [FAILURE_PEER_ABORTED] = aborted,
        [FAILURE_PEER_DIED] = died,
        [FAILURE_PEER_LEFT] = left,
        [FAILURE_UNREACHABLE] = "cannot be reached: the link to its node failed, or its daemon ended",
        [FAILURE_DAEMON_LOST] = "lost its daemon, and with it the network",
        [FAILURE_DESCRIPTOR] = "asked for a one-sided operation on a rank, key or range that does not exist",
        [FAILURE_SKIPPED] = "skipped its operations in a group, after one on another communicator failed",
        [FAILURE_UNSERVED] = "could not copy or add for a one-sided operation on its memory",
        [FAILURE_DEADLOCK] = "is in a deadlock",
    };
    return NAME_IN(texts, cause);
}

const char *queue_failure_text(unsigned failure)
{
    switch (failure) {
    case EINVAL:
        return "a work queue entry has a bad operation, rank, key or size";
    case ENOENT:
        return "a work queue entry names memory that is not registered";
    case ERANGE:
        return "a work queue entry's range is outside its memory, or its word is not aligned";
    case ESRCH:
        return "a peer has exited or left";
    case EHOSTUNREACH:
        return "a link failed";
    case EIO:
        return "a rank could not copy through its bounce buffer";
    case ECONNRESET:
        return "the daemon was lost";
    default:
        return "unknown";
    }
}
