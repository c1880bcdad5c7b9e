/* What the tests of Ferry as a service share. They use it as an administrator would, mostly from a shell. */
#pragma once

#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEST_SECONDS = 240, SOON = 60 /* seconds, on a loaded machine */ };

/* A suite's `.init`. It enters the sandbox, puts the built programs on PATH, and sets $TREE and $SOURCES. */
void service_open(void);

/* Runs a bash command line, which must end with `status`. Returns all it printed, until the next call. */
__attribute__((format(printf, 2, 3))) const char *shell(int status, const char *format, ...);
__attribute__((format(printf, 1, 2))) bool shell_succeeds(const char *format, ...);

/* Starts one program by a command line. It is killed if the test ends first. */
__attribute__((format(printf, 1, 2))) pid_t shell_start(const char *format, ...);

/* Returns its status as a shell would. */
int shell_wait(pid_t pid);

/* Tests run side by side, so each has a port of its own, below the kernel's ephemeral ones. */
int port_own(void);

/* Starts a system daemon in the sandbox with these settings, and opens that to all users. */
void system_daemon_start(const char *settings);

/* Skips the test unless `program` is on PATH. */
void program_require(const char *program);
