/* The command line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MAX_RANKS = 1024, MAX_LIBRARIES = 8, MAX_LIBRARY_SETTINGS = 16, MAX_REPEATS = 101 };

enum memory { MEMORY_PLAIN, MEMORY_REGISTERED, MEMORY_WINDOW };
enum place { OUT_OF_PLACE, IN_PLACE, PLACES };
enum average { AVERAGE_RANK_0, AVERAGE_MEAN, AVERAGE_FASTEST, AVERAGE_SLOWEST };

struct list {
    size_t *items;
    int count;
};

struct library_choice {
    const char *path; /* NULL for Ferry, "mpi" for the adapter */
    struct {
        const char *name;
        const char *value;
    } settings[MAX_LIBRARY_SETTINGS];
    int setting_count;
};

struct options {
    /* What to run. All but `roots`, `groups` and `sizes` hold indices into a table, or values of an enum. */
    struct list collectives, types, operators, roots, groups, memories, places, sizes;
    bool init, registration, idle, tune;
    size_t registration_bytes;
    struct library_choice libraries[MAX_LIBRARIES];
    int library_count;

    /* How to time it. */
    int iterations; /* 0 to fit the budget */
    int warmups;    /* -1 to fit the budget */
    int repeats, graph_launches, checks, cycles, unalign, average, blocking, cpu_time, floor;
    int budget_ms, late_ms, pause_ms, timeout_s;

    int ranks; /* 0 unless --ranks was given */
    int nodes, port;
    bool json;
    const char *json_path;

    /* For tune. */
    const char *tuning_path;
    int any_order;
};

extern struct options options;

/* Fills `options`, or exits. */
void options_parse(int argc, char **argv);

/* Replaces "all" in the roots, and refuses a root beyond the last rank. */
void options_fit_ranks(int ranks);

bool options_name_mpi(const struct library_choice *choice);

/* Reports a mistake in how the program was started, and exits with status 2. */
__attribute__((noreturn, format(printf, 1, 2))) void usage_fail(const char *format, ...);

/* `what` names the flag or variable in the error. */
int integer_parse(const char *what, const char *text, int least, int most);
