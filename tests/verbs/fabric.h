/* What the tests of the verbs transport ask of the RDMA NICs that they run on. */
#pragma once

#include <criterion/criterion.h>

#include "tests/support/ferryctl.h"
#include "tests/support/machine.h"
#include "tests/support/trial.h"

enum { TEST_SECONDS = 240, JOB_SECONDS = 120 };

#define SKIP_UNLESS_IN_GUESTS()                                                                              \
    if (machine_count() < 2)                                                                                 \
    cr_skip_test("it needs the NICs of two guests: see tests/vm/verbs")

/* A suite's `.init`. Skips unless NCCL_IB_DISABLE=0 allows traffic on this machine's RDMA NICs. */
void fabric_require(void);

void nodes_run(int ranks, void (*body)(struct rank *rank), const void *argument);

/* Runs a checked AllReduce that is large enough to be striped. */
void context_reduce(struct context *context);

/* Fails unless this process's queues have sent bytes, and by that transport. Returns their NIC. */
struct nic_name {
    char text[128];
};
struct nic_name queues_check(const char *transport);

/* A row of `ferryctl nics`, for json_decref(). */
json_t *nic_row(const char *name);

/* How many of the daemon's "qp", "pd", "mr" or "cq" the kernel knows. */
int resources_count(const char *kind);
