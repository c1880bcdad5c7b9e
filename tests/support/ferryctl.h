/* Asks the test's daemon through the built ferryctl. A suite that uses this links with -ljansson. */
#pragma once

#include "tests/support/command.h"

#include <jansson.h>
#include <sys/types.h>

/* ferryctl("comms", "--help") runs just that. */
#define ferryctl(...) ferryctl_run((const char *const[]){__VA_ARGS__, NULL}, NULL)
/* ferryctl_json("status") adds --json, and fails unless that succeeds and parses. The caller calls
 * json_decref(). */
#define ferryctl_json(...) ferryctl_parse((const char *const[]){__VA_ARGS__, NULL})

struct command ferryctl_run(const char *const words[], const char *last_word);
json_t *ferryctl_parse(const char *const words[]);

pid_t ferryctl_daemon_pid(void);

/* The same, once a daemon answers after a restart. */
pid_t ferryctl_daemon_await(void);

/*
 * Kills the daemon of an emulated node, or with -1 of the machine. No other starts there until the returned
 * descriptor is closed.
 */
int daemon_lock_out(pid_t daemon, int node);

/* Stops a daemon. Unlike a rank, it would outlive a failed test in that state, so a guard continues it then.
 */
void daemon_stop(pid_t daemon);

/* These fail, showing the object, unless it has such a member. */
long long json_member_integer(const json_t *object, const char *key);
const char *json_member_string(const json_t *object, const char *key);
