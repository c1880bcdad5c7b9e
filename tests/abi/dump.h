/* Calls ncclCommDump() for tests written in C. */
#pragma once

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The symbol that programs built against RCCL import. */
#define DUMP_SYMBOL                                                                                          \
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_"   \
    "St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE"

/* Writes the map as "key=value " pairs, in the order of their keys. */
ncclResult_t dump_call(void *function, ncclComm_t comm, char *text, size_t size);

#ifdef __cplusplus
}
#endif
