/* Asks ferryctl, and reads the log. */
#include "tests/registration/observe.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static json_t *own_rows(const char *subject)
{
    char pid[16];

    snprintf(pid, sizeof(pid), "%d", getpid());
    return ferryctl_json(subject, "--pid", pid);
}

long long counter_total(const char *name)
{
    json_t *comms = own_rows("comms"), *comm, *rank;
    long long total = 0;
    size_t i, j;

    json_array_foreach(comms, i, comm)
    {
        json_array_foreach(json_object_get(comm, "ranks"), j, rank)
        {
            if (json_integer_value(json_object_get(rank, "pid")) == getpid())
                total += json_integer_value(json_object_get(rank, name)); /* null once the rank has left */
        }
    }
    json_decref(comms);
    return total;
}

static struct listing listing_parse(const json_t *row)
{
    struct listing listing = {.size = json_member_integer(row, "size"),
                              .segments = json_member_integer(row, "segments"),
                              .uses = json_member_integer(row, "uses")};
    const char *reason = json_string_value(json_object_get(row, "reason"));

    snprintf(listing.state, sizeof(listing.state), "%s", json_member_string(row, "state"));
    snprintf(listing.kind, sizeof(listing.kind), "%s", json_member_string(row, "kind"));
    snprintf(listing.reason, sizeof(listing.reason), "%s", reason ? reason : "");
    return listing;
}

/* Counts the rows that match, and describes the last one that matches `address`. */
static size_t listings_find(const void *address, const char *state, struct listing *last)
{
    json_t *rows = own_rows("buffers"), *row;
    size_t count = 0, i;

    json_array_foreach(rows, i, row)
    {
        if (address && strtoull(json_member_string(row, "address"), NULL, 0) != (uintptr_t)address)
            continue;
        bool matches = !state || strcmp(json_member_string(row, "state"), state) == 0;
        if (matches == (address != NULL) || count == 0)
            *last = listing_parse(row);
        count += matches;
    }
    json_decref(rows);
    return count;
}

static bool service_thread_sleeps(void)
{
    glob_t threads;
    bool sleeps = false;

    if (glob("/proc/self/task/*/stat", 0, NULL, &threads) != 0)
        return false;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char *stat = file_read(threads.gl_pathv[i]);
        sleeps |= stat && strstr(stat, " (ferry) S ");
        free(stat);
    }
    globfree(&threads);
    return sleeps;
}

/* The daemon lists a peer's answer as it passes it on. The library has it once its thread has gone idle. */
static void answers_await(void)
{
    CHECK_EVENTUALLY(service_thread_sleeps(), SETTLE_SECONDS);
}

struct listing listing_await(const void *address, const char *state)
{
    struct listing listing = {.state = "not listed"};

    for (double deadline = clock_now() + SETTLE_SECONDS; !listings_find(address, state, &listing);
         clock_sleep(0.002))
        CHECKF(clock_now() < deadline, "%p is %s, not %s (kind \"%s\", reason \"%s\")", address,
               listing.state, state, listing.kind, listing.reason);
    answers_await();
    return listing;
}

void listings_await(const char *state, size_t count)
{
    struct listing other = {0};
    double deadline = clock_now() + SETTLE_SECONDS;

    for (size_t found; (found = listings_find(NULL, state, &other)) != count; clock_sleep(0.002))
        CHECKF(clock_now() < deadline,
               "%zu registrations are %s, not %zu; one is %s (kind \"%s\", reason \"%s\")", found,
               state ? state : "listed", count, other.state, other.kind, other.reason);
    answers_await();
}

void log_keep(void)
{
    sandbox_open();
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "REG", 1);
    setenv("NCCL_DEBUG_FILE", sandbox_path("log.%p").text, 1);
}

int log_count(const char *phrase, const char *also)
{
    char name[32];
    int count = 0;

    snprintf(name, sizeof(name), "log.%d", getpid());
    char *text = file_read(sandbox_path(name).text), *rest = text;
    for (const char *line; (line = strsep(&rest, "\n"));)
        count += strstr(line, phrase) && (!also || strstr(line, also));
    free(text);
    return count;
}
