/* How ranks on distinct emulated devices reach each other's memory, in each version of the runtime. */
#include "tests/amd/amd.h"

#include <stdio.h>

TestSuite(sharing, .timeout = TEST_SECONDS);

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
    CHECK_EQ(standin.calls("hipMemCreate"), 0);
    CHECK(standin.calls("hipIpcOpenMemHandle") >= 3);

    buffer_check(context, buffer_large(context, MEMORY_SEGMENTS), "staged");
    buffer_check(context, buffer_of_segments(4, large_room(context) / 2, 0), "staged");
    CHECK_EQ(standin.calls("hipMemRetainAllocationHandle"), 0);
    CHECK_EQ(standin.calls("hipMemImportFromShareableHandle"), 0);
}

Test(sharing, hip_6_3_uses_legacy_ipc_and_stages_vmm)
{
    standin_use("6.3");
    ranks_run(2, legacy_check);
}

Test(sharing, hip_7_1_uses_legacy_ipc_and_stages_vmm)
{
    standin_use("7.1");
    ranks_run(2, legacy_check);
}

static void vmm_check(struct context *context)
{
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "ready").kind, "vmm");
    CHECK_EQ(standin.calls("hipIpcOpenMemHandle"), 0);
    rank_barrier(context->rank);
    context_exercise(context);
    CHECK_CONTAINS(buffer_check(context, buffer_large(context, MEMORY_PLAIN), "ready").kind, "ipc");

    uint64_t imports = standin.calls("hipMemImportFromShareableHandle");
    rank_barrier(context->rank);
    struct listing elastic =
        buffer_check(context, buffer_of_segments(5, large_room(context) / 2, 0xa), "ready");
    CHECK_CONTAINS(elastic.kind, "elastic");
    CHECK_EQ(elastic.segments, 5);
    CHECK_EQ(standin.calls("hipMemImportFromShareableHandle") - imports, 5);
}

Test(sharing, hip_7_12_imports_each_segment_by_its_descriptor)
{
    standin_use("7.12");
    ranks_run(2, vmm_check);
}

/* A kernel that touches another device's memory without leave aborts the stand-in. */
static void threads_check(struct context *context)
{
    context_exercise(context);
    buffer_check(context, buffer_large(context, MEMORY_LIBRARY), "ready");
    buffer_check(context, buffer_large(context, MEMORY_PLAIN), "ready");
    CHECK_EQ(standin.calls("hipIpcOpenMemHandle"), 0);
    CHECK(standin.calls("hipDeviceEnablePeerAccess") >= 2);
}

Test(sharing, devices_of_one_process_are_given_access_to_each_other)
{
    standin_use("7.1");
    threads_run(2, threads_check);
    standin_use("7.12");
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
    setenv("STANDIN_PEERS", "0", 1);
    standin_use("7.1");
    ranks_run(3, apart_check);
    threads_run(2, apart_check);
    standin_use("7.12");
    ranks_run(2, apart_check);
}

Test(sharing, with_broken_ipc_data_goes_through_host_memory)
{
    log_keep();
    standin_use("7.1");
    setenv("STANDIN_BROKEN", "hipIpcOpenMemHandle", 1);
    ranks_run(2, apart_check);
    setenv("STANDIN_BROKEN", "hipIpcGetMemHandle", 1);
    ranks_run(2, apart_check);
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
    log_keep();
    standin_use("7.1");
    job_run(2, hidden_check, "ready");
    setenv("STANDIN_PEERS", "0", 1);
    job_run(2, hidden_check, "staged");
}

static void refusal_check(struct rank *rank)
{
    ncclComm_t comm;

    CHECK_REFUSED(ncclCommInitAll(&comm, 1, NULL), ncclSystemError, rank->argument);
}

Test(sharing, an_old_runtime_and_an_unknown_architecture_are_named)
{
    standin_use("6.1");
    job_run(1, refusal_check, "version 6.1");
    standin_use("7.1");
    setenv("STANDIN_ARCH", "gfx803", 1);
    job_run(1, refusal_check, "no kernels for gfx803");
}
