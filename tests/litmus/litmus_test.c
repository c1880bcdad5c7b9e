/*
 * Tests each assumption of the kernels about memory ordering, between each ordered pair of GPUs, and prints a
 * line for it. With one GPU, the pair is two streams of it. A test can refute an assumption, but cannot prove
 * it.
 */
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/litmus/run.h"
#include "tests/support/gpu.h"
#include "tests/support/job.h"

TestSuite(litmus, .init = gpu_require, .timeout = 250);

enum direction { GPU_TO_GPU, GPU_TO_CPU, CPU_TO_GPU };

static const struct assumption {
    const char *name;
    enum direction direction;
    enum memory memory;
    enum handover handover;
} assumptions[] = {
    {"a kernel's end releases its writes (KERNEL_END_RELEASES)", GPU_TO_GPU, WRITERS_ORDINARY, BY_KERNEL_END},
    {"so does waiting for it in a kernel that starts early", GPU_TO_GPU, WRITERS_ORDINARY, BY_EARLY_LAUNCH},
    {"one thread's fence releases earlier kernels' writes", GPU_TO_GPU, WRITERS_ORDINARY, BY_LATER_FENCE},
    {"a fence hands over the writer's ordinary memory", GPU_TO_GPU, WRITERS_ORDINARY, BY_FENCE},
    {"a fence hands over the writer's coherent memory", GPU_TO_GPU, WRITERS_COHERENT, BY_FENCE},
    {"a fence hands over the reader's ordinary memory", GPU_TO_GPU, READERS_ORDINARY, BY_FENCE},
    {"a fence hands over the reader's coherent memory", GPU_TO_GPU, READERS_COHERENT, BY_FENCE},
    {"a fence hands over pinned host memory", GPU_TO_GPU, HOST_PINNED, BY_FENCE},
    {"8-byte words arrive whole, without a fence", GPU_TO_GPU, READERS_COHERENT, BY_TAG_IN_THE_DATA},
    {"so they do through pinned host memory", GPU_TO_GPU, HOST_PINNED, BY_TAG_IN_THE_DATA},
    {"a fence hands pinned host memory to the CPU", GPU_TO_CPU, HOST_PINNED, BY_FENCE},
    {"a GPU acquires pinned host memory from the CPU", CPU_TO_GPU, HOST_PINNED, BY_FENCE},
};

/* Returns on how many pairs it failed. After a timeout, the other pairs are left out. */
static int assumption_try(const struct assumption *assumption, int gpus, bool relied_on)
{
    int counts[NOT_APPLICABLE + 1] = {0};
    char *failures;
    FILE *list = open_memstream(&failures, &(size_t){0});

    for (int pair = 0; pair < gpus * gpus && !counts[TIMED_OUT]; pair++) {
        int writer = pair / gpus, reader = pair % gpus;
        if ((writer == reader) != (gpus == 1 || assumption->direction != GPU_TO_GPU))
            continue;
        enum outcome outcome = litmus_run(assumption->direction == CPU_TO_GPU ? CPU : writer,
                                          assumption->direction == GPU_TO_CPU ? CPU : reader,
                                          assumption->memory, assumption->handover);
        counts[outcome]++;
        if (outcome == STALE || outcome == TIMED_OUT)
            fprintf(list, " %d>%d%s", writer, reader, outcome == STALE ? "" : " (timed out)");
    }
    fclose(list);
    int failed = counts[STALE] + counts[TIMED_OUT];
    printf("%-58s held on %d of %d pairs%s%s%s\n", assumption->name, counts[HELD], counts[HELD] + failed,
           relied_on ? "" : "; not relied on", failed && relied_on ? "; FAILED on" : "",
           relied_on ? failures : "");
    fflush(stdout);
    free(failures);
    return failed;
}

static void assumptions_check(struct rank *rank)
{
    int gpus = litmus_open(), failed = 0;
    bool kernel_end = kernel_end_is_relied_on();

    (void)rank;
    for (size_t index = 0; index < sizeof assumptions / sizeof *assumptions; index++) {
        enum handover handover = assumptions[index].handover;
        bool relied_on = kernel_end || (handover != BY_KERNEL_END && handover != BY_EARLY_LAUNCH);
        failed += assumption_try(&assumptions[index], gpus, relied_on) && relied_on;
    }
    CHECKF(!failed, "%d assumptions of the kernels do not hold here", failed);
}

Test(litmus, the_assumptions_of_the_kernels_hold)
{
    job_finish(job_start(&(struct job_options){.ranks = 1, .body = assumptions_check, .seconds = 240}));
}

struct mutant {
    const char *dropped;
    enum memory memory;
    enum handover handover;
};

static void mutant_check(struct rank *rank)
{
    const struct mutant *mutant = rank->argument;

    setenv("EMULATOR_GPUS", "2", 1);
    setenv("EMULATOR_DROP", mutant->dropped, 1);
    litmus_open();
    CHECKF(litmus_run(0, 1, mutant->memory, mutant->handover) == STALE, "nothing is stale without \"%s\"",
           mutant->dropped);
}

/* This checks both the litmus tests and the emulator's caches. */
Test(litmus, a_missing_fence_is_seen)
{
    static const struct mutant mutants[] = {
        {"", WRITERS_ORDINARY, BY_KERNEL_END},
        {"buffer_wbl2", WRITERS_ORDINARY, BY_FENCE},
        {"buffer_inv", WRITERS_COHERENT, BY_FENCE},
        {"s_waitcnt", WRITERS_COHERENT, BY_FENCE},
    };

    if (!gpu_is_emulated())
        cr_skip_test("only the emulator can leave an instruction out");
    for (size_t index = 0; index < sizeof mutants / sizeof *mutants; index++)
        job_run(1, mutant_check, &mutants[index]);
}
