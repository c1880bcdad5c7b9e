/* `ferryctl drain`: waits until no communicator is left that needs the daemon to run. */
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/monotonic.h"

enum { POLL_MS = 200 };

static const struct column columns[] = {
    {"comm", "COMM", false},
    {"uid", "UID", true},
    {"pid", "PID", true},
    {"nranks", "RANKS", true},
    {"local_ranks", "HERE", true},
    {"name", "NAME", false},
    {0},
};

static json_t *multi_node_comms(const struct ctl_options *options)
{
    json_t *comms = activities_get(options), *rows = json_array();
    OBJECT_EACH (comms, at)
        if (json_is_true(json_object_get(json_object_iter_value(at), "crosses_nodes")))
            json_array_append(rows, json_object_iter_value(at));
    json_decref(comms);
    return rows;
}

static void drain_run(const struct ctl_options *options)
{
    json_t *status = status_get(options);
    bool system = strcmp(json_string_value(json_object_get(status, "mode")), "system") == 0;
    json_decref(status);
    if (system && geteuid() != 0)
        die("only root sees every user's jobs, so only root can drain the system daemon");

    int64_t start = monotonic_ms();
    for (size_t shown = 0;; poll(NULL, 0, POLL_MS)) {
        json_t *rows = multi_node_comms(options);
        size_t count = json_array_size(rows);
        if (count && count != shown) {
            printf("Waiting for %zu communicator%s:\n", count, count == 1 ? "" : "s");
            table_print(rows, columns, "  ");
            fflush(stdout);
        }
        json_decref(rows);
        if (!(shown = count))
            break;
        if (options->timeout_ms >= 0 && monotonic_ms() - start >= options->timeout_ms)
            die("communicators still cross nodes after %g s", (double)options->timeout_ms / 1000);
    }
    puts("No communicator crosses nodes.");
}

const struct command drain_command = {"drain", "wait until no communicator crosses nodes",
                                      TAKES_TIMEOUT | TEXT_ONLY, drain_run};
