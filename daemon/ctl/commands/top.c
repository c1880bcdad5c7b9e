/* `ferryctl top`: what changed between two samples, per second. */
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/monotonic.h"

static const struct column nic_columns[] = {
    {"nic", "NIC", false},
    {"transport", "TRANSPORT", false},
    {"put_text", "PUT/S", true},
    {"get_text", "GOT/S", true},
    {0},
};

static const struct column comm_columns[] = {
    {"comm", "COMM", false},
    {"uid", "UID", true},
    {"pid", "PID", true},
    {"nranks", "RANKS", true},
    {"local_ranks", "HERE", true},
    {"operations_per_second", "OPS/S", true},
    {"zero_copy_per_second", "ZERO-COPY/S", true},
    {"put_text", "PUT/S", true},
    {"get_text", "GOT/S", true},
    {"name", "NAME", false},
    {0},
};

static json_int_t number_of(const json_t *row, const char *key)
{
    return json_integer_value(json_object_get(row, key));
}

static json_t *bytes_describe(json_int_t count)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double amount = (double)count;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < sizeof units / sizeof *units; unit++)
        amount /= 1024;
    return text_format("%.*f %s", unit ? 1 : 0, amount, units[unit]);
}

/* A sum falls when a rank or a queue leaves it. */
static json_t *row_rate(json_t *now, const json_t *before, int64_t milliseconds, bool json)
{
    static const char *const counters[] = {"operations", "zero_copy", "put_bytes", "get_bytes"};
    json_t *row = json_copy(now);
    for (size_t i = 0; i < sizeof counters / sizeof *counters; i++) {
        char key[64];
        double change = (double)MAX(number_of(now, counters[i]) - number_of(before, counters[i]), 0);
        snprintf(key, sizeof key, "%s_per_second", counters[i]);
        if (json_object_get(now, counters[i]))
            json_object_set_new(
                row, key, json_integer((json_int_t)MIN(change * 1000 / (double)milliseconds + 0.5, 1e18)));
    }
    if (!json) {
        json_object_set_new(row, "put_text", bytes_describe(number_of(row, "put_bytes_per_second")));
        json_object_set_new(row, "get_text", bytes_describe(number_of(row, "get_bytes_per_second")));
    }
    return row;
}

static bool row_is_busier(const json_t *row, const json_t *other)
{
    json_int_t bytes = number_of(row, "put_bytes_per_second") + number_of(row, "get_bytes_per_second");
    json_int_t others = number_of(other, "put_bytes_per_second") + number_of(other, "get_bytes_per_second");
    return bytes != others
               ? bytes > others
               : number_of(row, "operations_per_second") > number_of(other, "operations_per_second");
}

/* The busiest come first. */
static json_t *rows_rate(json_t *now, const json_t *before, const char *part, int64_t milliseconds, bool json)
{
    json_t *rows = json_array(), *counted = json_object_get(now, part);
    OBJECT_EACH (counted, each) {
        const json_t *earlier = json_object_get(json_object_get(before, part), json_object_iter_key(each));
        json_t *row = row_rate(json_object_iter_value(each), earlier, milliseconds, json);
        size_t at = json_array_size(rows);
        while (at && row_is_busier(row, json_array_get(rows, at - 1)))
            at--;
        json_array_insert_new(rows, at, row);
    }
    return rows;
}

/* A terminal is redrawn, with as many communicators as fit. */
static void view_print(const char *host, json_t *comms, json_t *nics, bool first)
{
    struct winsize window;
    size_t count = json_array_size(comms);
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0) {
        fputs("\033[H\033[J", stdout);
        while (window.ws_row && json_array_size(comms) > 1 &&
               json_array_size(comms) + json_array_size(nics) + 6 > window.ws_row)
            json_array_remove(comms, json_array_size(comms) - 1);
    } else if (!first) {
        putchar('\n');
    }
    text_print(stdout, host);
    printf(": %zu communicator%s\n\n", count, count == 1 ? "" : "s");
    table_print(nics, nic_columns, "");
    if (count)
        putchar('\n');
    table_print(comms, comm_columns, "");
    json_decref(comms);
    json_decref(nics);
}

static void top_run(const struct ctl_options *options)
{
    json_t *before = sample_collect(options);
    int64_t then = monotonic_ms();
    for (uint64_t views = 0; (!options->count || views < options->count) && fflush(stdout) == 0; views++) {
        poll(NULL, 0, options->interval_ms ? (int)MIN(options->interval_ms, INT_MAX) : 1000);
        json_t *now = sample_collect(options);
        int64_t span = MAX(monotonic_ms() - then, 1);
        json_t *comms = rows_rate(now, before, "comms", span, options->json);
        json_t *nics = rows_rate(now, before, "nics", span, options->json);
        if (options->json)
            object_print(
                json_pack("{sI so so}", "milliseconds", (json_int_t)span, "comms", comms, "nics", nics),
                true);
        else
            view_print(daemon_connect(options)->welcome->host, comms, nics, views == 0);
        json_decref(before);
        before = now;
        then += span;
    }
    json_decref(before);
}

const struct command top_command = {"top", "a live view of each communicator's and NIC's traffic",
                                    TAKES_INTERVAL, top_run};
