/* ferry-bench's flags, table and JSON. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"
#include "tests/support/ferryctl.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

TestSuite(output, .timeout = 90);

static bool is_close(double a, double b)
{
    return fabs(a - b) <= 1e-4 * fabs(b);
}

Test(output, bad_flags_are_named)
{
    static const char *const cases[][2] = {
        {"", "name what to time"},
        {"allreduce", "unknown collective \"allreduce\"; use all_reduce, "},
        {"all_reduce --frobnicate", "--frobnicate"},
        {"all_reduce -b", "requires an argument"},
        {"all_reduce -b 1X", "-b takes a size"},
        {"all_reduce -e -1", "-e takes a size"},
        {"all_reduce -e nan", "-e takes a size"},
        {"all_reduce --sizes 1K,,2K", "--sizes takes a size"},
        {"all_reduce -b 2K -e 1K", "-b (2048) is larger than -e (1024)"},
        {"all_reduce -b 1 -e 1G -i 1", "take larger steps"},
        {"all_reduce -i 0", "-i must be at least 1"},
        {"all_reduce -b 1K --sizes 2K", "either --sizes or -b"},
        {"all_reduce -n 0", "-n takes a whole number from 1"},
        {"all_reduce --ranks 2x", "--ranks takes a whole number"},
        {"all_reduce -d float,quad", "unknown type \"quad\""},
        {"all_reduce -o xor", "unknown operator \"xor\""},
        {"all_reduce -R 3", "-R takes a whole number from 0 to 2"},
        {"all_reduce --group 0", "--group takes a whole number from 1"},
        {"all_reduce -g 8", "use --ranks"},
        {"all_reduce -G 1 -z 1", "a graph (-G) cannot"},
        {"all_reduce --env NCCL_DEBUG", "--env takes NAME=VALUE"},
        {"all_reduce --ranks 2 --nodes 3", "only 2 ranks"},
        {"all_reduce --ranks 2 --lib mpi", "mpirun"},
        {"broadcast --ranks 2 -r 2", "the last rank is 1"},
    };
    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        char line[128];
        snprintf(line, sizeof(line), "$BENCH %s", cases[i][0]);
        const struct command *command = shell(2, line);
        CHECK_CONTAINS(command->err, cases[i][1]);
        CHECK(!*command->out);
    }
    CHECK_CONTAINS(shell(0, "$BENCH --help")->out, "--local_register");
}

Test(output, what_cannot_be_done_is_named)
{
    CHECK_CONTAINS(shell(1, "$BENCH all_reduce --ranks 2 -G 1")->err, "-G needs a GPU");
    CHECK_CONTAINS(shell(1, "$BENCH init --ranks 2 --lib /no/such.so")->err, "/no/such.so");
    CHECK_CONTAINS(shell(1, "$BENCH init --ranks 2 --lib libm.so.6")->err, "has no ncclGetVersion");
    CHECK_CONTAINS(shell(1, "$BENCH init --ranks 2 --lib $FAULTY --lib $FAULTY")->err, "loaded already");
    CHECK_CONTAINS(shell(1, "$BENCH init --ranks 2 -J /no/such.json")->err, "cannot write /no/such.json");
}

Test(output, the_table_has_the_columns_of_nccl_tests)
{
    const char *table = shell(0, "$BENCH all_reduce --ranks 4 -b 1K -e 64K -f 4 -n 2")->out;
    CHECK_CONTAINS(table, "# Out of bounds values : 0 OK\n");
    CHECK_CONTAINS(table, "\n        1024          256     float     sum     -1 ");
    const char *rows = shell(0, "$BENCH all_reduce --ranks 2 -b 1K -e 3K -i 1K -n 2 |"
                                "awk '!/^#/ { print $1, $9, $13, NF }'")
                           ->out;
    cr_assert_str_eq(rows, "1024 0 0 14\n2048 0 0 14\n3072 0 0 14\n");
}

Test(output, json_has_the_shape_and_the_bandwidths)
{
    const json_t *rows = shell_json(
        0, "NCCL_DEBUG=INFO $BENCH all_reduce,all_gather --ranks 4 --sizes 4100 -d half -n 3 --json");
    rows_check_right(rows, 2);
    static const struct {
        const char *name, *redop;
        int size, count;
        double bus_factor;
    } expected[] = {{"all_reduce", "sum", 4100, 2050, 1.5}, {"all_gather", "none", 4096, 512, 0.75}};
    for (size_t i = 0; i < 2; i++) {
        const json_t *row = json_array_get(rows, i);
        cr_assert_str_eq(json_member_string(row, "name"), expected[i].name);
        cr_assert_str_eq(json_member_string(row, "redop"), expected[i].redop);
        cr_assert_str_eq(json_member_string(row, "type"), "half");
        cr_assert_str_eq(json_member_string(row, "library"), "ferry");
        CHECK_EQ(json_member_integer(row, "ranks"), 4);
        CHECK_EQ(json_member_integer(row, "size"), expected[i].size);
        CHECK_EQ(json_member_integer(row, "count"), expected[i].count);
        CHECK_EQ(row_number(row, "in_place", "iterations"), 3);
        CHECK(row_number(row, NULL, "floor_us") > 0);
        double algbw = row_number(row, "in_place", "algbw");
        CHECK(is_close(algbw, expected[i].size / row_number(row, "in_place", "time_us") / 1e3));
        CHECK(is_close(row_number(row, "in_place", "busbw"), algbw * expected[i].bus_factor));
    }
}

Test(output, json_can_go_to_a_file_beside_the_table)
{
    CHECK_CONTAINS(shell(0, "$BENCH sendrecv --ranks 2 --sizes 1K -J $FERRY_RUNTIME_DIR/rows" QUICK)->out,
                   "N/A");
    rows_check_right(shell_json(0, "cat $FERRY_RUNTIME_DIR/rows"), 1);
}

Test(output, a_peer_has_its_ratio)
{
    const json_t *rows = shell_json(0, "$BENCH all_reduce --ranks 2 --sizes 1K --lib $FAULTY --json");
    rows_check_right(rows, 2);
    const json_t *ours = json_array_get(rows, 0), *peers = json_array_get(rows, 1);
    cr_assert_str_eq(json_member_string(peers, "library"), "faulty");
    CHECK(is_close(row_number(peers, "in_place", "ratio"),
                   row_number(peers, "in_place", "time_us") / row_number(ours, "in_place", "time_us")));
}

Test(output, init_and_register_have_a_row_for_each_library)
{
    const json_t *rows =
        shell_json(0, "$BENCH init,register --ranks 2 -e 2M --repeats 2 --lib $FAULTY --json");
    CHECK_EQ(json_array_size(rows), 4);
    for (size_t i = 0; i < 2; i++) {
        const json_t *init = json_array_get(rows, i), *registration = json_array_get(rows, 2 + i);
        CHECK(row_number(init, NULL, "second_ms") > 0);
        CHECK_EQ(row_number(init, NULL, "first_threads"), 2); /* the service and monitor threads */
        CHECK_EQ(row_number(init, NULL, "second_threads"), 0);
        CHECK_EQ(row_number(registration, NULL, "size_mib"), 2);
        CHECK(row_number(registration, NULL, "cached_us") > 0);
        CHECK(row_number(registration, NULL, "window_us") > 0);
    }
}
