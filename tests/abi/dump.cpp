/* Calls ncclCommDump() as PyTorch does, and flattens its map. */
#include "tests/abi/dump.h"

#include <cstdio>
#include <map>

#include "rccl/rccl.h"

ncclResult_t dump_call(void *function, ncclComm_t comm, char *text, size_t size)
{
    std::unordered_map<std::string, std::string> map;
    ncclResult_t result = reinterpret_cast<decltype(&ncclCommDump)>(function)(comm, map);
    std::string pairs;
    for (const auto &[key, value] : std::map<std::string, std::string>(map.begin(), map.end()))
        pairs.append(key).append("=").append(value).append(" ");
    snprintf(text, size, "%s", pairs.c_str());
    return result;
}
