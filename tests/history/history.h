/* What the tests of `ferryctl history` and `ferryctl trace` share. Ranks run on `host`. */
#pragma once

#include <criterion/criterion.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/sandbox.h"

enum { TEST_SECONDS = 120, SOON = 40, VALUES = 64 };
enum { EVENT_READY, EVENT_PROCEED };

/* Valid as the name of a communicator, and as nothing else. */
#define HOSTILE_NAME "a\"}],\n\033[2J<b>\xff"
#define HOSTILE_IN_JSON "a\"}],\n\033[2J<b>\xef\xbf\xbd"

/* A suite's `.init`. */
void history_open(void);

/* Collective over the job. `name` may be NULL. */
ncclComm_t comm_open(struct rank *rank, const char *name);
void all_reduce_repeat(ncclComm_t comm, int times);

/* A job's body: `argument`, if any, points to a number of AllReduces. */
void job_completing(struct rank *rank);

/* A job's body: after one AllReduce, it posts EVENT_READY and awaits EVENT_PROCEED. */
void job_pausing(struct rank *rank);

/* Follows a path such as "0/comms/1/name", which must exist. The result belongs to `json`. */
const json_t *json_at(const json_t *json, const char *path);
#define CHECK_TEXT(json, path, text)                                                                         \
    CHECKF(json_is_string(json_at(json, path)) && strcmp(json_string_value(json_at(json, path)), text) == 0, \
           "%s is not \"%s\" in %s", path, text, json_dumps(json, 0))
#define CHECK_NUMBER(json, path, number)                                                                     \
    CHECKF(json_is_integer(json_at(json, path)) && json_integer_value(json_at(json, path)) == (number),      \
           "%s is not %lld in %s", path, (long long)(number), json_dumps(json, 0))

/* Waits until `ferryctl history --json` lists that many jobs, of which the last has at least `ranks` in its
 * first communicator, and returns the list. */
json_t *history_await(size_t jobs, size_t ranks);

/* This user's folder in the sandbox, and how many history files it has. `first` may be NULL. */
struct path history_folder(void);
size_t history_files(struct path *first);

/* Writes a file in that folder. */
void history_file_put(const char *name, const void *bytes, size_t size);
