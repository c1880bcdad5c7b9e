/*
 * What ferryctl's files share. A command builds JSON, and its text table is drawn from that.
 *
 * To add a command, define a `struct command` in commands/, declare it below, and list it in main.c.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "ipc/location.h"
#include "ipc/protocol.h"

#define OBJECT_EACH(object, at)                                                                              \
    for (void *(at) = json_object_iter(object); (at); (at) = json_object_iter_next(object, at))

enum abi { ABI_UNKNOWN, ABI_NCCL, ABI_RCCL };

struct ctl_options {
    bool json;
    const char *socket; /* NULL for the daemon that the library would use */
    Ferry__Query filter;
    int64_t interval_ms, timeout_ms; /* the latter is negative for none */
    int64_t patience_ms;             /* negative for the default */
    uint64_t count;                  /* 0 for no end */
    enum abi abi;
    const char *job;  /* or NULL */
    char **arguments; /* a program and its arguments */
};

enum command_flag {
    TAKES_FILTERS = 1 << 0,  /* --pid, --comm */
    TAKES_INTERVAL = 1 << 1, /* --interval, --count */
    TAKES_TIMEOUT = 1 << 2,
    TAKES_PROGRAM = 1 << 3, /* --as, and further words */
    TEXT_ONLY = 1 << 4,     /* no --json */
    TAKES_PATIENCE = 1 << 5,
    TAKES_JOB = 1 << 6,
    NO_SOCKET = 1 << 7,
};

struct command {
    const char *name, *help;
    unsigned flags;
    void (*run)(const struct ctl_options *options);
};

extern const struct command status_command, comms_command, buffers_command, nics_command, queues_command,
    users_command, top_command, metrics_command, doctor_command, drain_command, run_command, settings_command,
    history_command, trace_command;

/* main.c */

/* Prints the message, made safe for a terminal, and exits with status 1. */
__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

/* The same, but it returns. */
__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);

/* sample.c */

/* The current counters, for top and metrics: `comms` and `nics` hold rows by id and by name. */
json_t *sample_collect(const struct ctl_options *options);

/* Adds to an integer member. */
void counter_add(json_t *row, const char *key, uint64_t amount);

/* Just the `comms`, without their traffic. */
json_t *activities_get(const struct ctl_options *options);

/* commands/status.c and commands/users.c: what those commands print. */

json_t *status_get(const struct ctl_options *options);
json_t *usages_get(const struct ctl_options *options);

/* commands/comms.c: by id, the diagnosis of each communicator that this node reports in its metrics. */
json_t *diagnoses_get(const struct ctl_options *options);

/* commands/run.c */

/* Finds the library under NCCL's or RCCL's name, relative to this program. Returns whether it is readable. */
bool abi_find(enum abi abi, char path[PATH_MAX]);

/* commands/settings.c */

/* `errmsg` holds LOCATION_ERROR_BYTES. */
bool settings_are_good(char *errmsg);

/* query.c. All but daemon_try_connect() exit on failure. */

struct daemon_connection {
    struct location location;
    int socket;
    const Ferry__Welcome *welcome;
};

/* Returns 0, or a negative errno with `errmsg`. Either way, `*daemon` has the location that was tried. */
int daemon_try_connect(const struct ctl_options *options, const struct daemon_connection **daemon,
                       char *errmsg);

/* The connection lasts until the program ends. */
const struct daemon_connection *daemon_connect(const struct ctl_options *options);

/* Calls `on_page` with each page of the reply. */
void daemon_query(const struct ctl_options *options, Ferry__Query__Subject subject,
                  void (*on_page)(const Ferry__Report *report, void *context), void *context);

/* output.c */

enum { MAX_COLUMNS = 16, CELL_BYTES = 2048 };

/* Copies what fits of `text` as UTF-8, perhaps with escapes. Returns how many characters that makes. */
size_t text_clean(const char *text, bool escape, char clean[CELL_BYTES]);

/* A JSON string of any bytes: those that are not UTF-8 become U+FFFD. NULL gives null. */
json_t *text_json(const char *text);
__attribute__((format(printf, 1, 2))) json_t *text_format(const char *format, ...);

/* Objects have all their members, and unknown values are null. */
json_t *number_if(bool known, uint64_t number);

/* Writes `text` with escapes for all that a terminal would not simply show. */
void text_print(FILE *file, const char *text);

struct column {
    const char *key, *title;
    bool number; /* aligned right */
};

/* Prints an array of objects under `columns`, of which the last has no key. */
void table_print(const json_t *rows, const struct column *columns, const char *indent);

/* Collects rows for a table, or with --json prints each at once as part of an array. */
struct listing {
    bool json;
    const struct column *columns;
    size_t count;

    FILE *cells;
    char *text;
    size_t size, widths[MAX_COLUMNS];
};

/* Takes over `row`. */
void listing_add(struct listing *listing, json_t *row);

/* Ends the array or prints the table; or prints `if_empty` in place of a table without rows. */
void listing_finish(struct listing *listing, const char *if_empty);

/* Prints an object, as JSON or with a line for each member, and frees it. */
void object_print(json_t *object, bool json);
