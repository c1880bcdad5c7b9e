/* What the tests of NCCL's settings and config share. Their ranks run on `host`, with buffers on the stack.
 */
#pragma once

#include "tests/support/context.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { TEST_SECONDS = 120 };

/* A suite's `.init`. */
void compat_open(void);

/* Collective over the job. `config` may be NULL. */
ncclResult_t comm_init(struct rank *rank, ncclComm_t *comm, ncclConfig_t *config);

/* Checks an AllReduce over all of the job's ranks, and destroys the communicator. */
void comm_check_and_destroy(struct rank *rank, ncclComm_t comm);

/* Sends this rank's stdout and stderr to a file, in which output_count() counts a text. */
void output_keep(struct rank *rank);
int output_count(const char *text);
