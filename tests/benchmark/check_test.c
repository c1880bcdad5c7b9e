/* ferry-bench passes a right library, and catches one that is wrong, fails, dies or hangs. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"
#include "tests/support/clock.h"

#include <criterion/criterion.h>

#define FAULTY_RUN "$BENCH all_reduce --ranks 3 --lib $FAULTY" QUICK

TestSuite(check, .timeout = 90);

/* With 9 ranks, they take turns in the narrowest types. */
Test(check, every_type_and_operator_is_right)
{
    rows_check_right(shell_json(0, "$BENCH all_reduce --ranks 2 -d all -o all --sizes 9000 --json" QUICK),
                     72);
    rows_check_right(shell_json(0, "$BENCH reduce_scatter --ranks 9 -d int8,bf16,f8e4m3,f8e5m2 -o all "
                                   "--sizes 20000 --place out --json" QUICK),
                     24);
}

/* Five collectives have no root, and four have three each. */
Test(check, every_collective_is_right_in_every_kind_of_buffer)
{
    rows_check_right(shell_json(0, "$BENCH all --ranks 3 -r all -R 0,1,2 -u 1 --sizes 0,100K --json" QUICK),
                     (5 + 4 * 3) * 3 * 2);
    rows_check_right(shell_json(0, "$BENCH all --ranks 1 --sizes 1K --json" QUICK), 9);
}

Test(check, every_call_of_a_group_is_checked)
{
    const json_t *rows = shell_json(0, "$BENCH all,send --ranks 3 --group 2,64 --sizes 96K --json" QUICK);
    rows_check_right(rows, 10 * 2);
    CHECK_EQ(row_number(json_array_get(rows, 1), NULL, "size"), 96 << 10);
    CHECK_EQ(row_number(json_array_get(rows, 1), NULL, "count"), (96 << 10) / 64 / sizeof(float));

    rows = shell_json(1, FAULTY_RUN "--env FAULT=idle --group 8 --sizes 1K --json");
    CHECK_EQ(row_number(json_array_get(rows, 1), "out_of_place", "wrong"), 3 * 256);
}

Test(check, a_collective_waits_for_a_late_rank)
{
    const json_t *row = json_array_get(shell_json(0, "$BENCH all_reduce --ranks 2 --sizes 1K --late 100 -a 0 "
                                                     "--repeats 3 --floor 0 --place out --json"),
                                       0);
    CHECK_EQ(row_number(row, "out_of_place", "iterations"), 1);
    CHECK(row_number(row, "out_of_place", "time_us") > 10e3);
}

Test(check, a_pause_comes_before_each_repeat)
{
    double start = clock_now();
    const json_t *row = json_array_get(
        shell_json(
            0, "$BENCH all_reduce --ranks 2 --sizes 1K --pause 200 --repeats 3 --floor 0 --place out --json"),
        0);
    CHECK(clock_now() - start >= 3 * 0.2);
    CHECK_EQ(row_number(row, "out_of_place", "iterations"), 1);
    CHECK_EQ(json_integer_value(json_object_get(row, "pause_ms")), 200);
}

Test(check, sends_and_receives_stand_in_for_missing_calls)
{
    rows_check_right(
        shell_json(0, "$BENCH alltoall,gather,scatter --ranks 3 -r 1 --sizes 50K --lib $FAULTY --json" QUICK),
        6);
}

Test(check, one_wrong_bit_is_caught)
{
    const json_t *rows = shell_json(1, FAULTY_RUN "--env FAULT=bit --sizes 3M --json");
    CHECK_EQ(row_number(json_array_get(rows, 0), "out_of_place", "wrong"), 0);
    CHECK_EQ(row_number(json_array_get(rows, 1), "out_of_place", "wrong"), 1);
    CHECK_EQ(row_number(json_array_get(rows, 1), "in_place", "wrong"), 1);

    const struct command *command = shell(1, FAULTY_RUN "--env FAULT=bit --sizes 1K");
    CHECK_CONTAINS(command->out, "# Out of bounds values : 2 FAILED");
    CHECK_CONTAINS(command->err, "rank 2, all_reduce of 1024 bytes by faulty: element 255 is ");
}

Test(check, a_library_that_does_nothing_is_caught)
{
    const json_t *row = json_array_get(shell_json(1, FAULTY_RUN "--env FAULT=idle --sizes 1K --json"), 1);
    CHECK_EQ(row_number(row, "out_of_place", "wrong"), 3 * 256);
    CHECK_EQ(row_number(row, "in_place", "wrong"), 3 * 256);
}

Test(check, a_setting_reaches_its_own_library_alone)
{
    shell(0, "$BENCH all_reduce --ranks 2 --env FAULT=bit --lib $FAULTY --sizes 1K,2K" QUICK);
    shell(0, "FAULT=bit " FAULTY_RUN "--env FAULT=none --sizes 1K,2K");
    shell(1, "FAULT=bit $BENCH all_reduce --ranks 2 --env FAULT=none --lib $FAULTY --sizes 1K" QUICK);
}

Test(check, an_error_ends_the_run_and_leaves_whole_json)
{
    const char *error = shell(1, FAULTY_RUN "--env FAULT=error --sizes 1K")->err;
    CHECK_CONTAINS(error, "rank 2, all_reduce of 1024 bytes by faulty");
    CHECK_CONTAINS(error, "ncclAllReduce of faulty: ");
    rows_check_right(shell_json(1, FAULTY_RUN "--env FAULT=error --sizes 4,1K --json"), 2);
}

Test(check, a_dead_rank_ends_the_run)
{
    CHECK_CONTAINS(shell(1, FAULTY_RUN "--env FAULT=crash --sizes 1K")->err, "rank 2 was killed by signal 9");
}

Test(check, a_hang_ends_the_run)
{
    CHECK_CONTAINS(shell(1, FAULTY_RUN "--env FAULT=hang --sizes 1K -T 2")->err, "no progress for 2 s");
}
