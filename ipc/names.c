/* The words for what a signature holds. */
#include "ipc/names.h"

#include "ipc/status_page.h"

const char *operation_name(unsigned kind)
{
    static const char *const names[OPERATION_KIND_COUNT] = {
        "none",   "AllReduce", "AllReduceWithBias", "Reduce",    "ReduceScatter", "AllGather", "Broadcast",
        "Gather", "Scatter",   "AlltoAll",          "AlltoAllv", "Send",          "Recv",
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
