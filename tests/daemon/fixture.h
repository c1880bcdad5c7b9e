/* What the daemon's tests share. They drive the session layer against the built ferryd and ferryctl. */
#pragma once

#include "libclient/rpc/member.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/job.h"
#include "tests/support/process.h"
#include "tests/support/reset.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEST_SECONDS = 120, SOON = 20 /* seconds, on a loaded machine */ };

#define CHECK_OK(call) CHECKF((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))
#define CHECK_FAILS(call, result, text)                                                                      \
    do {                                                                                                     \
        CHECK_EQ(call, result);                                                                              \
        CHECK_CONTAINS(ncclGetLastError(NULL), text);                                                        \
    } while (0)

/* Collective: rank 0 makes an id for all. */
ncclUniqueId id_share(struct rank *rank);

struct member *member_make(void);

/* Makes a member and joins it. After a failure it frees the member. `joined` may be NULL if it must fail. */
ncclResult_t join_try(const ncclUniqueId *id, int rank, int nranks, struct member **joined);

/* Collective: a communicator of the whole job. */
struct member *join_all(struct rank *rank);

/* A communicator of one rank. */
struct member *join_alone(const struct member_info *info);

/* Collective: exchanges a number that depends on rank and `round`, and checks everyone's. */
void exchange_check(struct member *member, int rank, int nranks, int round);

/* Waits until the member's page says that `rank` is gone, and returns why. */
enum failure_cause departure_await(const struct member *member, int rank);

/* A sealed memfd of `size` bytes that begins with `mark`. */
int memfd_marked(size_t size, uint64_t mark);
uint64_t memfd_mark(int fd);

/* A number of `ferryctl status`, or -1 while no daemon answers. */
long long status_number(const char *key);

/* Sends the daemon a signal that ends it, and returns once it has ended. */
void daemon_end(pid_t daemon, int signal);

/* Runs `ferryd --detach` with one more option, or NULL, and returns its pid. */
pid_t daemon_start(const char *option);

/* Skips a test that may not call connections_reset(). */
void reset_require(void);

/* Starts a system daemon in the sandbox, and opens that to all. Skips the test unless it runs as root. */
void users_prepare(void);

void descriptors_limit(unsigned soft, bool hard_too);

/* Changes the environment, which the library then reads again. NULL removes the name. */
void setting_put(const char *name, const char *value);
