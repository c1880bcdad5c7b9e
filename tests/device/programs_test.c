/* Runs the examples and this folder's programs: on the GPU that FERRY_BACKEND names, or else emulated. */
#include "tests/support/check.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Either argument may be NULL, and so may `says`, which it must print. */
static void program_check(const char *name, const char *first, const char *second, const char *says)
{
    char relative[64];

    snprintf(relative, sizeof relative, "examples/%s/%s",
             gpu_is_emulated() ? "emulated" : getenv("FERRY_BACKEND"), name);
    struct path program = build_path(relative);
    if (access(program.text, X_OK) != 0)
        cr_skip_test("%s was not built, for want of that runtime's libraries", relative);

    struct path emulator = build_path("tests/emulator/run");
    const char *words[] = {emulator.text, program.text, first, second, NULL};
    struct command ran = command_run(gpu_is_emulated() ? words : words + 1);
    CHECKF(ran.status == 0, "%s %s %s gave %d: %s%s", relative, first ? first : "", second ? second : "",
           ran.status, ran.out, ran.err);
    if (says)
        CHECK_CONTAINS(*ran.out ? ran.out : ran.err, says);
    command_free(&ran);
}

#define SCENARIO(suite, name, program, scenario, nodes)                                                      \
    Test(suite, name)                                                                                        \
    {                                                                                                        \
        program_check(program, scenario, nodes, NULL);                                                       \
    }

TestSuite(examples, .init = gpu_require, .timeout = 90);

Test(examples, two_ranks_of_one_thread_read_each_others_window)
{
    program_check("lsa_neighbours", NULL, NULL, "read the other's window");
}

Test(examples, a_kernel_reduces)
{
    program_check("lsa_all_reduce", "aaa", NULL, "has the sums");
}

Test(examples, a_kernel_drives_an_all_to_all_between_two_nodes)
{
    program_check("gin_all_to_all", "aabb", NULL, "has its blocks");
}

TestSuite(kernels, .init = gpu_require, .timeout = 90);

SCENARIO(kernels, pointers_on_unequal_nodes, "calls", "pointers", "aaaabb")
SCENARIO(kernels, lsa_barriers, "calls", "lsa_barriers", "aaaa")
SCENARIO(kernels, lsa_barrier_times_out, "calls", "timeout", "aa")
SCENARIO(kernels, gin_barriers_on_two_nodes, "calls", "gin_barriers", "aabb")
SCENARIO(kernels, gin_barriers_on_alternating_nodes, "calls", "gin_barriers", "aba")
SCENARIO(kernels, operations_to_itself, "calls", "operations", "a")
SCENARIO(kernels, operations_on_one_node, "calls", "operations", "aa")
SCENARIO(kernels, operations_on_two_nodes, "calls", "operations", "aab")
SCENARIO(kernels, device_communicators_come_and_go, "calls", "churn", "ab")

Test(kernels, a_collective_waits_for_a_producer_that_lets_it_start_early)
{
    const char *backend = getenv("FERRY_BACKEND");

    if (!backend || strcmp(backend, "cuda") != 0)
        cr_skip_test("only NVIDIA GPUs start a kernel before its predecessor has ended");
    program_check("producer", "late_writes", "aa", NULL);
    program_check("producer", "late_writes", "ab", NULL);
    setenv("FERRY_EARLY_LAUNCH", "0", 1);
    program_check("producer", "late_writes", "aa", NULL);
}

Test(kernels, without_peer_access_gin_serves_the_node)
{
    setenv("NCCL_P2P_DISABLE", "1", 1);
    program_check("calls", "pointers", "aa", NULL);
    program_check("gin_all_to_all", "aa", NULL, NULL);
}

TestSuite(faults, .init = gpu_require, .timeout = 90);

SCENARIO(faults, a_death_on_the_node_ends_a_barrier, "failures", "dies_in_barrier", "aaa")
SCENARIO(faults, a_death_on_another_node_ends_every_ranks_barrier, "failures", "dies_in_barrier", "aabb")
SCENARIO(faults, a_death_ends_a_wait_for_a_signal, "failures", "dies_before_signal", "ab")
SCENARIO(faults, a_peer_of_the_node_that_left_ends_a_barrier, "failures", "leaves", "aa")
SCENARIO(faults, a_peer_of_another_node_that_left_ends_a_barrier, "failures", "leaves", "ab")
SCENARIO(faults, a_put_outside_its_window_ends_a_flush, "failures", "bad_put", "a")
SCENARIO(faults, an_abort_ends_the_ranks_own_kernel_and_its_peers, "failures", "own_abort", "aa")

Test(faults, a_program_that_never_asks_gets_a_faulted_stream)
{
    setenv("FERRY_ERROR_GRACE", "1s", 1);
    program_check("failures", "never_asks", "aa", "died, or exited");
}
