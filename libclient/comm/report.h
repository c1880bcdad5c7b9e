/* Puts operations, ranks and the error word of a status page into words. */
#pragma once

#include "ipc/names.h"
#include "libclient/comm/comm.h"
#include "libclient/error.h"

struct rank_label {
    char text[LIMIT_NAME_BYTES + 48];
};

/* Such as "rank 2 (host b, pid 4711)", for a rank of the job. */
struct rank_label rank_label(const struct ncclComm *comm, int rank);

void failure_describe(const struct ncclComm *comm, uint64_t word, char text[static ERROR_BYTES]);

/* Reports the error word, if it is set, and lets a failed kernel end: the caller tells the application. */
ncclResult_t failure_report(struct ncclComm *comm);
