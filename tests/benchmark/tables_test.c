/* The programs that turn measurements into the tables of docs/performance.md. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdlib.h>

TestSuite(tables, .timeout = 60);

struct cell {
    const char *backend, *buffers;
    int nodes, graph, size;
    double floor, peer; /* Ferry takes 100 */
    const char *expected;
};

static json_t *record_of(const struct cell *cell, const char *library, double time)
{
    return json_pack("{ss ss ss ss ss ss si si sb si sf s{sf} sn}", "name", "all_reduce", "type", "float",
                     "device", "a device", "library", library, "backend", cell->backend, "buffers",
                     cell->buffers, "ranks", 2, "emulated_nodes", cell->nodes, "graph", cell->graph, "size",
                     cell->size, "floor_us", cell->floor, "out_of_place", "time_us", time, "in_place");
}

static const struct command *piped(int status, const char *input, const char *program)
{
    setenv("INPUT", input, 1);
    setenv("TABLES", build_path("lib/ferry-bench").text, 1);
    setenv("PROGRAM", program, 1);
    return shell(status, "printf %s \"$INPUT\" | \"$TABLES\"/$PROGRAM /dev/stdin");
}

Test(tables, a_cell_is_marked_if_it_is_lost_or_short_of_its_aim)
{
    static const struct cell cells[] = {
        {"cuda", "plain", 0, 1, 1024, 10, 121, "| 100 / 121 |"},
        {"cuda", "plain", 0, 1, 1024, 86, 119, "| *100 / 119* |"},
        {"cuda", "plain", 0, 1, 1024, 88, 119, "| 100 / 119 |"},
        {"cuda", "plain", 0, 1, 1024, 88, 99, "| **100 / 99** |"},
        {"cuda", "plain", 0, 0, 1024, 99, 199, "| *100 / 199* |"},
        {"cuda", "plain", 0, 0, 65536, 10, 121, "| 100 / 121 |"},
        {"cuda", "plain", 2, 0, 1024, 99, 149, "| *100 / 149* |"},
        {"cuda", "plain", 2, 0, 1024, 10, 151, "| 100 / 151 |"},
        {"host", "plain", 0, 0, 65536, 10, 101, "| 100 / 101 |"},
        {"host", "registered", 0, 0, 2048, 10, 101, "| 100 / 101 |"},
        {"host", "registered", 0, 0, 65536, 99, 299, "| *100 / 299* |"},
    };

    for (const struct cell *cell = cells; cell < cells + sizeof cells / sizeof *cells; cell++) {
        json_t *records =
            json_pack("[oo]", record_of(cell, "ferry", 100), record_of(cell, "peer", cell->peer));
        char *text = json_dumps(records, 0);
        CHECK_CONTAINS(piped(0, text, "report")->out, cell->expected);
        free(text);
        json_decref(records);
    }
}

Test(tables, a_profile_has_the_medians_of_each_call_in_microseconds)
{
    const char *table =
        piped(0,
              "# a heading\n"
              "profile kind 5 type 9 count 64 lent 2 waits 2 cycles 2000 400 0 9000 0 200 600\n"
              "profile kind 1 type 7 count 8 lent 0 waits 1 cycles 200 0 400 0 800 1000 1200\n"
              "profile kind 5 type 9 count 64 lent 2 waits 2 cycles 3000 400 0 1000 0 200 600\n"
              "profile kind 5 type 9 count 64 lent 2 waits 2 cycles 9000 400 0 2000 0 200 600\n",
              "phases 2000")
            ->out;

    CHECK_CONTAINS(table, "| all_gather | bfloat16 | 64 | lent | 2 | 1.5 | 0.2 | 1.0 | 0.1 | 0.3 |");
    CHECK_CONTAINS(table, "| all_reduce | float | 8 | copied | 1 | 0.1 | 0.0 | 0.2 + 0.4 | 0.5 | 0.6 |");
    CHECK_CONTAINS(piped(1, "# a heading\n", "phases 2000")->err, "GPU_PROFILE=1");
}
