/* How ranks on distinct emulated devices reach each other's memory, in each version of the runtime. */
#include "tests/amd/amd.h"
#include "tests/support/command.h"
#include "tests/support/sandbox.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(sharing, .timeout = TEST_SECONDS);

enum { EVENT_NO_NAMESPACES };

/* Registers the buffer, and checks what becomes of it. */
static struct listing buffer_check(struct context *context, struct buffer buffer, const char *state)
{
    void *handle = buffer_register(context, &buffer);
    struct listing listing = listing_await(buffer.base, state);

    CHECK_EQ(halves_lend(context, &buffer), *state == 'r');
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    rank_barrier(context->rank);
    buffer_free(&buffer);
    CHECK_EQ(device_take_last_error(), 0);
    return listing;
}

static struct buffer buffer_large(struct context *context, enum memory_kind kind)
{
    return buffer_new(kind, 2 * large_room(context));
}

static void legacy_check(struct context *context)
{
    context_exercise(context);
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "ready").kind, "ipc");
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_PLAIN), "ready").kind, "ipc");
    CHECK_EQ(hip_shim.calls("hipMemCreate"), 0);
    CHECK(hip_shim.calls("hipIpcOpenMemHandle") >= 3);

    buffer_check(context, buffer_large(context, MEMORY_SEGMENTS), "staged");
    buffer_check(context, buffer_of_segments(4, large_room(context) / 2, 0), "staged");
    CHECK_EQ(hip_shim.calls("hipMemRetainAllocationHandle"), 0);
    CHECK_EQ(hip_shim.calls("hipMemImportFromShareableHandle"), 0);
}

Test(sharing, hip_6_3_uses_legacy_ipc_and_stages_vmm)
{
    hip_shim_use("6.3");
    ranks_run(2, legacy_check);
}

Test(sharing, hip_7_12_does_so_even_if_vmm_is_asked_for)
{
    hip_shim_use("7.12");
    setenv("NCCL_CUMEM_ENABLE", "1", 1);
    ranks_run(2, legacy_check);
}

static void default_check(struct context *context)
{
    struct buffer buffer = buffer_large(context, MEMORY_LIBRARY);
    ncclWindow_t window = buffer_window(context, &buffer);

    CHECK_CONTAINS(listing_await(buffer.base, "ready").kind, "ipc");
    CHECK(halves_lend(context, &buffer));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    CHECK_EQ(hip_shim.calls("hipMemCreate"), 0);
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_SEGMENTS), "staged").reason, "VMM");
    buffer_free(&buffer);
}

Test(sharing, hip_7_14_uses_legacy_ipc_by_default_for_windows_too)
{
    hip_shim_use("7.14");
    ranks_run(2, default_check);
}

/* As PyTorch's expandable segments are. */
static void captured_vmm_check(struct context *context)
{
    struct buffer buffer = buffer_large(context, MEMORY_SEGMENTS);
    struct buffer in = buffer_half(&buffer, 0), out = buffer_half(&buffer, 1);
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &in, &out);

    test.replays = 2;
    case_check(context, &test);
    CHECK_EQ(log_count("WARN", NULL), log_count("WARN", "xGMI")); /* the shim shows no topology */
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(sharing, capturing_the_applications_vmm_memory_gives_no_warning)
{
    log_keep();
    hip_shim_use("6.3");
    ranks_run(2, captured_vmm_check);
}

static void vmm_check(struct context *context)
{
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "ready").kind, "vmm");
    CHECK_EQ(hip_shim.calls("hipIpcOpenMemHandle"), 0);
    rank_barrier(context->rank);
    context_exercise(context);
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_PLAIN), "ready").kind, "ipc");

    uint64_t imports = hip_shim.calls("hipMemImportFromShareableHandle");
    rank_barrier(context->rank);
    struct listing elastic =
        buffer_check(context, buffer_of_segments(5, large_room(context) / 2, 0xa), "ready");
    CHECK_CONTAINS(elastic.kind, "elastic");
    CHECK_EQ(elastic.segments, 5);
    CHECK_EQ(hip_shim.calls("hipMemImportFromShareableHandle") - imports, 5);
}

Test(sharing, vmm_imports_each_segment_by_its_descriptor)
{
    hip_shim_use_vmm();
    ranks_run(2, vmm_check);
}

/* A kernel that touches another device's memory without leave ends the process. */
static void threads_check(struct context *context)
{
    context_exercise(context);
    buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "ready");
    buffer_check(context, buffer_large(context, MEMORY_PLAIN), "ready");
    CHECK_EQ(hip_shim.calls("hipIpcOpenMemHandle"), 0);
    CHECK(hip_shim.calls("hipDeviceEnablePeerAccess") >= 2);
}

Test(sharing, devices_of_one_process_are_given_access_to_each_other)
{
    hip_shim_use("7.1");
    threads_run(2, threads_check);
    hip_shim_use_vmm();
    threads_run(2, threads_check);
}

static void apart_check(struct context *context)
{
    context_exercise(context);
    buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "staged");
    rank_barrier(context->rank);
    CHECK(context->index != 0 || log_count("through host memory", NULL) > 0);
}

Test(sharing, without_peer_access_data_goes_through_host_memory)
{
    log_keep();
    setenv("EMULATOR_PEERS", "0", 1);
    hip_shim_use("7.1");
    ranks_run(3, apart_check);
    threads_run(2, apart_check);
    hip_shim_use_vmm();
    ranks_run(2, apart_check);
}

/* Only a preloaded emulator shows its topology to the library. */
Test(sharing, xgmi_links_are_found)
{
    struct path run = build_path("tests/emulator/run"), bench = build_path("bin/ferry-bench");

    hip_shim_use("7.1");
    sandbox_open();
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_P2P_LEVEL", "NVL", 1);
    setenv("EMULATOR_GPUS", "3", 1);
    struct command command =
        command_run((const char *[]){run.text, bench.text, "all_reduce", "--ranks=3", "--sizes=4", "-n1",
                                     "-w0", "--repeats=1", "--place=out", NULL});
    CHECK_EQ(command.status, 0);
    CHECK_CONTAINS(command.out, "rank 1 links: mesh; ring 0 1 2; to each local rank: direct LOC direct");
    command_free(&command);
}

static void level_check(struct context *context)
{
    apart_check(context);
    CHECK(context->index != 0 || log_count("farther apart than NCCL_P2P_LEVEL on rank 0 allows", NULL) > 0);
}

/* Under the shim the library finds no links. */
Test(sharing, gpus_beyond_the_level_do_without_peer_access)
{
    log_keep();
    setenv("NCCL_P2P_LEVEL", "PHB", 1);
    hip_shim_use("7.1");
    ranks_run(2, level_check);
}

/* Only ranks 0 and 1 lack a link, so both can map the memory of rank 2. */
static void cut_check(struct context *context)
{
    struct buffer buffer = buffer_large(context, MEMORY_LIBRARY);
    void *handle = buffer_register(context, &buffer);
    struct test_case send = case_between(TRANSFER, large_bytes(), &buffer, NULL);
    uint64_t device_bytes;

    context_exercise(context);
    CHECK_NCCL(ncclCommMemStats(context->comm, ncclStatGpuMemSuspend, &device_bytes));
    CHECK_EQ(device_bytes > 0, context->index == 2);
    CHECK_NCCL(ncclCommSuspend(context->comm, NCCL_SUSPEND_MEM));
    CHECK_NCCL(ncclCommResume(context->comm));

    listing_await(buffer.base, context->index == 2 ? "ready" : "staged");
    CHECK_EQ(halves_lend(context, &buffer), context->index == 2);
    for (send.peer = 1; send.peer <= 2; send.peer++)
        CHECK_EQ(case_lends(context, &send), context->index == 0 && send.peer == 2);
    CHECK_EQ(log_count("links: host", NULL), 1);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(sharing, one_pair_without_peer_access_leaves_the_others_theirs)
{
    log_keep();
    setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
    setenv("EMULATOR_GPUS", "3", 1);
    setenv("EMULATOR_CUT", "1", 1);
    hip_shim_use_vmm();
    neighbours_run(3, cut_check);
}

Test(sharing, with_broken_ipc_data_goes_through_host_memory)
{
    log_keep();
    hip_shim_use("7.1");
    setenv("HIP_SHIM_BROKEN", "hipIpcOpenMemHandle", 1);
    ranks_run(2, apart_check);
    setenv("HIP_SHIM_BROKEN", "hipIpcGetMemHandle", 1);
    ranks_run(2, apart_check);
}

static void incoherent_check(struct context *context)
{
    context_exercise(context);
    CHECK(context->index != 0 || log_count("through host memory", "neither uncached nor fine-grained") == 1);
}

Test(sharing, without_coherent_memory_data_goes_through_host_memory)
{
    log_keep();
    hip_shim_use("7.1");
    setenv("HIP_SHIM_COARSE", "uncached,fine", 1);
    ranks_run(2, incoherent_check);
}

static void fine_grained_check(struct context *context)
{
    context_exercise(context);
    CHECK_EQ(log_count("through host memory", NULL), 0);
    CHECK_EQ(hip_shim.calls("hipFree"), 1);
}

Test(sharing, without_uncached_memory_flags_are_fine_grained)
{
    log_keep();
    hip_shim_use("7.1");
    setenv("HIP_SHIM_COARSE", "uncached", 1);
    ranks_run(2, fine_grained_check);
}

static void hidden_check(struct rank *rank)
{
    char visible[16];

    snprintf(visible, sizeof(visible), "%d", rank->index);
    setenv("HIP_VISIBLE_DEVICES", visible, 1);
    struct context context = context_open(rank);
    context_exercise(&context);
    buffer_check(&context, buffer_large(&context, MEMORY_LIBRARY), rank->argument);
    CHECK_EQ(log_count("share the GPU", NULL), 0);
    context_close(&context);
}

Test(sharing, ranks_that_each_see_one_device_find_out_by_trying)
{
    setenv("NCCL_ALGO", "^push", 1); /* which would not read registered buffers */
    log_keep();
    hip_shim_use("7.1");
    job_run(2, hidden_check, "ready");
    setenv("EMULATOR_PEERS", "0", 1);
    job_run(2, hidden_check, "staged");
}

/* HIP, ROCr and the library all see one pid in every rank, as they may in containers. */
static void same_pid_check(struct rank *rank)
{
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comm;
    int status;

    if (unshare(CLONE_NEWPID) != 0) {
        job_post(rank->job, EVENT_NO_NAMESPACES);
        return;
    }
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        context_choose_device(rank->index);
        CHECK_NCCL(ncclCommInitRank(&comm, rank->count, id, rank->index));
        struct context context = context_adopt(rank, comm);
        context_exercise(&context);
        context_close(&context);
        _exit(getpid() != 1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

Test(sharing, ranks_with_the_same_pid_map_each_others_memory)
{
    hip_shim_use("6.3");
    setenv("FERRY_REQUIRE", "p2p", 1);
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = same_pid_check});
    job_wait(job);
    if (job_posted(job, EVENT_NO_NAMESPACES))
        cr_skip_test("making a PID namespace needs CAP_SYS_ADMIN");
    job_free(job);
}

static void refusal_check(struct rank *rank)
{
    ncclComm_t comm;

    CHECK_REFUSED(ncclCommInitAll(&comm, 1, NULL), ncclSystemError, rank->argument);
}

Test(sharing, an_old_runtime_and_an_unknown_architecture_are_named)
{
    hip_shim_use("6.1");
    job_run(1, refusal_check, "version 6.1");
    hip_shim_use("7.1");
    setenv("HIP_SHIM_ARCH", "gfx803", 1);
    job_run(1, refusal_check, "no kernels for gfx803");
}
