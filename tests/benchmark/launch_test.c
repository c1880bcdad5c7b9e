/* ferry-bench under launchers. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"
#include "tests/support/ferryctl.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <unistd.h>

/* Open MPI leaks. */
#define MPIRUN                                                                                               \
    "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 mpirun --allow-run-as-root --oversubscribe "                  \
    "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo "

TestSuite(launch, .init = port_choose, .timeout = 90);

/* Rank 0 comes last, so that the others have to try again. */
static void three_ranks_run(const char *variables, const char *flags)
{
    char line[512];
    snprintf(line, sizeof(line),
             "rank() { %s $BENCH all_reduce --sizes 1K --json %s" QUICK "; };"
             "rank 1 & one=$!; rank 2 & two=$!; sleep 0.1; rank 0 && wait $one && wait $two",
             variables, flags);
    const json_t *rows = shell_json(0, line);
    rows_check_right(rows, 1);
    CHECK_EQ(json_member_integer(json_array_get(rows, 0), "ranks"), 3);
}

Test(launch, with_the_variables_of_torchrun)
{
    three_ranks_run("RANK=$1 LOCAL_RANK=$1 WORLD_SIZE=3 MASTER_PORT=$((PORT - 1))", "");
}

Test(launch, with_the_variables_of_srun)
{
    three_ranks_run("SLURM_PROCID=$1 SLURM_LOCALID=$1 SLURM_STEP_NUM_TASKS=3", "--port $PORT");
}

Test(launch, a_missing_rank_is_reported)
{
    CHECK_CONTAINS(shell(1, "RANK=0 WORLD_SIZE=2 $BENCH init --port $PORT -T 1")->err,
                   "only 1 of 2 ranks came");
    CHECK_CONTAINS(shell(1, "RANK=1 WORLD_SIZE=2 $BENCH init --port $PORT -T 1")->err, "cannot reach rank 0");
    CHECK_CONTAINS(shell(2, "RANK=2 WORLD_SIZE=2 $BENCH init")->err, "RANK takes a whole number from 0 to 1");
}

Test(launch, nodes_take_blocks_of_ranks)
{
    const char *nodes = shell(0, "$BENCH all_reduce --ranks 5 --nodes 2 --sizes 1K --lib $FAULTY -T 5" QUICK
                                 "| grep '^on ' | sort | uniq -c | awk '{ print $1, $3 }'")
                            ->out;
    cr_assert_str_eq(nodes, "3 bench-node-0\n2 bench-node-1\n");
}

Test(launch, under_mpirun_beside_mpi)
{
    if (access(build_path("lib/ferry-bench/mpi.so").text, F_OK))
        cr_skip_test("Open MPI was not installed when this was built");
    rows_check_right(
        shell_json(0, MPIRUN "-n 3 $BENCH all -r 1 --sizes 40K --lib mpi --port $PORT --json" QUICK), 18);

    const json_t *rows =
        shell_json(0, MPIRUN "-n 2 $BENCH all_reduce -d half --sizes 1K --lib mpi --port $PORT --json" QUICK);
    cr_assert_str_eq(json_member_string(json_array_get(rows, 1), "library"), "mpi");
    CHECK(json_is_null(json_object_get(json_array_get(rows, 1), "out_of_place")));
}
