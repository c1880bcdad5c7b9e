/* RCCL's one function with C++ linkage, which PyTorch for ROCm calls when it dumps its flight recorder. */
#include <exception>

#include "rccl/rccl.h"

extern "C" {
#include "libclient/runtime/error.h"
}

ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string> &map)
{
    int rank, count, device;
    ncclResult_t state;
    TRY(ncclCommGetAsyncError(comm, &state));
    TRY(ncclCommUserRank(comm, &rank));
    TRY(ncclCommCount(comm, &count));
    TRY(ncclCommCuDevice(comm, &device));
    try {
        map["rank"] = std::to_string(rank);
        map["nRanks"] = std::to_string(count);
        map["device"] = std::to_string(device);
        map["asyncError"] = std::to_string(state);
    } catch (const std::exception &exception) {
        return error_set(ncclSystemError, "ncclCommDump: cannot fill the map: %s", exception.what());
    }
    return ncclSuccess;
}
