/* The programs that turn measurements into docs/performance.json, and that into tables. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdlib.h>

__asm__(".pushsection .rodata\n"
        "page: .incbin \"docs/reference/performance.md\"\n.byte 0\n"
        "fresh_page: .incbin \"" FRESH_PAGE "\"\n.byte 0\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const char page[], fresh_page[];

TestSuite(tables, .timeout = 60);

static json_t *record_of(const char *library, int size, double time)
{
    return json_pack("{ss ss ss ss si ss ss si si sb si sf s{sf} sn}", "name", "all_reduce", "type", "float",
                     "device", "a device", "library", library, "version", 23203, "backend", "cuda", "buffers",
                     "plain", "ranks", 2, "emulated_nodes", 0, "graph", true, "size", size, "floor_us", 1.5,
                     "out_of_place", "time_us", time, "in_place");
}

/* Collects the records as one run, and reports it. */
static const struct command *reported(int status, json_t *records, const char *option)
{
    char *text = json_dumps(records, 0);
    setenv("INPUT", text, 1);
    setenv("TABLES", build_path("lib/ferry-bench").text, 1);
    setenv("OPTION", option, 1);
    free(text);
    json_decref(records);
    return shell(status,
                 "folder=$(mktemp -d) && trap 'rm -r \"$folder\"' EXIT && printf %s \"$INPUT\" | "
                 "\"$TABLES\"/collect \"$folder/data\" /dev/stdin --commit abc1234 --method 'a command' && "
                 "\"$TABLES\"/report $OPTION \"$folder/data\"");
}

static const struct command *piped(int status, const char *input, const char *program)
{
    setenv("INPUT", input, 1);
    setenv("TABLES", build_path("lib/ferry-bench").text, 1);
    setenv("PROGRAM", program, 1);
    return shell(status, "printf %s \"$INPUT\" | \"$TABLES\"/$PROGRAM /dev/stdin");
}

static json_t *one_won_and_one_lost(void)
{
    return json_pack("[oooo]", record_of("ferry", 1024, 100), record_of("nccl", 1024, 800),
                     record_of("ferry", 1048560, 400), record_of("nccl", 1048560, 200));
}

Test(tables, a_lost_cell_is_marked)
{
    const char *table = reported(0, one_won_and_one_lost(), "--tables")->out;

    CHECK_CONTAINS(table, "| Call | Type | Buffers | 1 KiB | 1 MiB |");
    CHECK_CONTAINS(table, "| all_reduce | float | plain | 100 / 800 | **400 / 200** |");
}

Test(tables, the_summary_has_the_source_the_mean_and_the_worst_cell)
{
    const char *summary = reported(0, one_won_and_one_lost(), "")->out;

    CHECK_CONTAINS(summary, "commit abc1234 on a device, beside NCCL 2.32.3");
    CHECK_CONTAINS(summary, "| 2 ranks, cuda, graphs | 1 of 2 | 2.0 | 0.50 (all_reduce, plain, 1 MiB) |");
}

static json_t *with(json_t *record, const char *key, json_t *value)
{
    json_object_set_new(record, key, value);
    return record;
}

Test(tables, the_headline_leaves_out_alltoall_but_the_targets_do_not)
{
    json_t *records = json_pack("[oooo]", record_of("ferry", 1024, 100), record_of("nccl", 1024, 300),
                                with(record_of("ferry", 1024, 104), "name", json_string("alltoall")),
                                with(record_of("nccl", 1024, 100), "name", json_string("alltoall")));
    const char *summary = reported(0, records, "")->out;

    CHECK_CONTAINS(summary, "wins 1 of 1 cells, and is 3.0 times");
    CHECK_CONTAINS(
        summary,
        "the peer's time | **missed** in 1 of 2 | 1.04 (2 ranks, cuda, graphs: alltoall, plain, 1 KiB) |");
    CHECK_CONTAINS(summary, "| `collectives`: twice the peer's speed in the geometric mean | met | 3.00 |");
    CHECK_CONTAINS(summary, "the baseline's time | not measured |");
}

Test(tables, a_baseline_and_a_group_have_their_verdicts)
{
    json_t *records = json_pack("[oooo]", record_of("ferry", 1024, 100), record_of("ferry#1", 1024, 96),
                                with(record_of("ferry", 1024, 160), "group", json_integer(8)),
                                with(record_of("ferry#1", 1024, 900), "group", json_integer(8)));
    const char *summary = reported(0, json_incref(records), "")->out;

    CHECK_CONTAINS(summary, "the baseline's time | met in all 2 | 1.04 (");
    CHECK_CONTAINS(summary, "one call of its size | **missed** in 1 of 1 | 1.60 (");
    CHECK_CONTAINS(reported(0, records, "--tables")->out,
                   "| all_reduce, group of 8 | float | plain | 160 / – / 900 |");
}

Test(tables, a_run_has_at_most_one_peer)
{
    json_t *records = one_won_and_one_lost();
    json_array_append_new(records, record_of("mpi", 1024, 900));

    CHECK_CONTAINS(reported(2, records, "")->err, "at most one peer");
    CHECK_CONTAINS(reported(0, json_pack("[o]", record_of("ferry", 64, 2)), "--tables")->out,
                   "plain | 2.0 |");
}

Test(tables, the_published_summary_is_up_to_date)
{
    cr_assert(strstr(fresh_page, "| Run | Cells won |"));
    cr_assert_str_eq(page, fresh_page, "docs/reference/performance.md is stale: run `make docs`");
}

Test(tables, a_profile_has_the_medians_of_each_call_in_microseconds)
{
    const char *table =
        piped(0,
              "# a heading\n"
              "profile kind 5 type 9 count 64 zero_copy 2 waits 2 cycles 2000 400 0 9000 0 200 600\n"
              "profile kind 1 type 7 count 8 zero_copy 0 waits 1 cycles 200 0 400 0 800 1000 1200\n"
              "profile kind 5 type 9 count 64 zero_copy 2 waits 2 cycles 3000 400 0 1000 0 200 600\n"
              "profile kind 5 type 9 count 64 zero_copy 2 waits 2 cycles 9000 400 0 2000 0 200 600\n",
              "phases 2000")
            ->out;

    CHECK_CONTAINS(table, "| all_gather | bfloat16 | 64 | zero-copy | 2 | 1.5 | 0.2 | 1.0 | 0.1 | 0.3 |");
    CHECK_CONTAINS(table, "| all_reduce | float | 8 | staged | 1 | 0.1 | 0.0 | 0.2 + 0.4 | 0.5 | 0.6 |");
    CHECK_CONTAINS(piped(1, "# a heading\n", "phases 2000")->err, "GPU_PROFILE=1");
}
