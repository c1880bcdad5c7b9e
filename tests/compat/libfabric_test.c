/* When libfabric is used, with which provider and NIC, and what users are told. */
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/compat/compat.h"
#include "tests/fabric_shim/use.h"
#include "tests/support/ferryctl.h"

TestSuite(libfabric, .init = compat_open, .timeout = TEST_SECONDS);

/* Returns the communicator, which keeps the daemon and its environment. */
static ncclComm_t comm_open_on(struct rank *rank, const char *transport, const char *nic)
{
    ncclComm_t comm;
    char pid[16];
    int value = 1;
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    CHECK_NCCL(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(value, rank->count);
    snprintf(pid, sizeof pid, "%d", getpid());
    json_t *queues = ferryctl_json("queues", "--pid", pid), *queue = NULL;
    for (size_t i = 0; i < json_array_size(queues); i++)
        if (strcmp(json_member_string(json_array_get(queues, i), "nic"), nic) == 0)
            queue = json_array_get(queues, i);
    CHECKF(queue, "no queue is on %s", nic);
    CHECK_CONTAINS(json_member_string(queue, "transport"), transport);
    json_decref(queues);
    return comm;
}

static void refusal_check(struct rank *rank, const char *text)
{
    ncclComm_t comm;
    CHECK_REFUSED(comm_init(rank, &comm, NULL), ncclInvalidUsage, text);
}

static void output_check(const char *command, const char *text)
{
    struct command result = ferryctl(command);
    CHECK_CONTAINS(result.out, text);
    command_free(&result);
}

static void software_body(struct rank *rank)
{
    static const char *const names[] = {"Libfabric", "AWS Libfabric", "ofi"};
    output_keep(rank);
    ncclComm_t first = comm_open_on(rank, "tcp", "lo");
    CHECK_EQ(output_count("TCP"), 0);
    for (size_t i = 0; i < LENGTH(names); i++) {
        setenv("NCCL_NET", names[i], 1);
        comm_check_and_destroy(rank, comm_open_on(rank, "libfabric", "tcp/lo"));
    }
    output_check("nics", "libfabric");
    comm_check_and_destroy(rank, first);
}

Test(libfabric, a_software_provider_needs_its_name_and_that_of_the_network)
{
    setenv("FI_PROVIDER", "absent,TCP", 1);
    job_run_on(2, 2, software_body, NULL);
}

/* The first rank starts the daemon, and the second plays a later job. */
static void later_job_body(struct rank *rank)
{
    if (rank->index == 0) {
        setenv("FI_PROVIDER", "tcp", 1);
        ncclComm_t comm;
        CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
        job_post(rank->job, 0);
        job_await(rank->job, 1, 1);
        CHECK_NCCL(ncclCommDestroy(comm));
        return;
    }
    job_await(rank->job, 0, 1);
    unsetenv("FI_PROVIDER");
    CHECK_REFUSED(ncclCommInitAll(&(ncclComm_t){0}, 1, NULL), ncclInvalidUsage,
                  "NCCL_NET asks for the network \"AWS Libfabric\", but libfabric finds no usable EFA");
    job_post(rank->job, 1);
}

Test(libfabric, one_jobs_provider_is_not_the_next_ones)
{
    setenv("NCCL_NET", "AWS Libfabric", 1);
    job_run_on(1, 2, later_job_body, NULL);
}

static void system_body(struct rank *rank)
{
    setenv("FI_PROVIDER", "tcp", 1);
    refusal_check(rank, "no usable NIC for the daemon's FI_PROVIDER=absent");
}

Test(libfabric, a_system_daemon_keeps_to_its_own_providers)
{
    setenv("FI_PROVIDER", "absent", 1);
    setenv("NCCL_NET", "Libfabric", 1);
    node_enter(0);
    struct path daemon = build_path("bin/ferryd");
    struct command started = command_run((const char *const[]){
        daemon.text, "--system", "--detach", "--folder", sandbox_dir(), "--name", "ferryd+host=node0", NULL});
    CHECKF(started.status == 0, "the daemon failed: %s", started.err);
    command_free(&started);
    job_run_on(1, 1, system_body, NULL);
}

/* The second NIC is down. */
static void hardware_body(struct rank *rank)
{
    output_keep(rank);
    ncclComm_t first = comm_open_on(rank, "libfabric", rank->index % 2 ? "efa2" : "efa0");
    output_check("nics", "efa-direct");
    output_check("doctor", "efa0 (efa-direct) is up at 0x10, with GPUDirect");
    output_check("doctor", "efa1 is down");
    setenv("NCCL_NET", "Socket", 1);
    comm_check_and_destroy(rank, comm_open_on(rank, "tcp", "lo"));
    comm_check_and_destroy(rank, first);
    CHECK_EQ(output_count("TCP"), 0);
}

Test(libfabric, ranks_spread_over_the_nics_that_are_up)
{
    shim_use("efa-direct");
    job_run_on(2, 4, hardware_body, NULL);
}

static void one_sided_body(struct rank *rank)
{
    if (rank->index == 1)
        setenv("FI_PROVIDER", "cxi", 1);
    output_keep(rank);
    comm_check_and_destroy(rank, comm_open_on(rank, "tcp", "lo"));
    CHECK_EQ(output_count(rank->index ? "TCP, because libfabric finds no usable NIC for FI_PROVIDER=cxi"
                                      : "TCP, because another rank can use no RDMA NIC"),
             1);
}

Test(libfabric, all_fall_back_with_a_warning_if_one_has_no_nic)
{
    shim_use("efa");
    job_run_on(2, 2, one_sided_body, NULL);
}

static void slingshot_body(struct rank *rank)
{
    static const char *const cases[][2] = {{"7,8,9", NULL},
                                           {"9,8,7", "cannot open a domain on cxi0"},
                                           {"7,8", "give no service and VNI for cxi0"}};
    const char *const *own = cases[rank->index];
    setenv("SLINGSHOT_SVC_IDS", own[0], 1);
    ncclComm_t comm;
    ncclResult_t result = ncclCommInitAll(&comm, 1, NULL);
    if (own[1])
        CHECK_REFUSED(result, ncclInvalidUsage, own[1]);
    else
        CHECK_NCCL(result);
    rank_barrier(rank);
    CHECK(own[1] || ncclCommDestroy(comm) == ncclSuccess);
}

Test(libfabric, each_job_has_its_own_slingshot_service)
{
    shim_use("cxi");
    setenv("NCCL_NET", "OFI", 1);
    setenv("FABRIC_SHIM_AUTH", "9:4034", 1);
    setenv("SLINGSHOT_DEVICES", "cxi2,cxi01,cxi0", 1);
    setenv("SLINGSHOT_VNIS", "4034,4035", 1);
    job_run_on(1, 3, slingshot_body, NULL);
}

/* In a mount namespace, the kernel seems to have one Slingshot NIC. */
static void sysfs_fake(void)
{
    if (unshare(CLONE_NEWNS) != 0)
        cr_skip_test("a mount namespace takes root");
    CHECK(!mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
          !mount("none", "/sys/class", "tmpfs", 0, NULL));
    CHECK(!mkdir("/sys/class/cxi", 0755) && !mkdir("/sys/class/cxi/cxi0", 0755));
    setenv("FI_PROVIDER", "", 1);
}

static void present_body(struct rank *rank)
{
    ncclComm_t comm = comm_open_on(rank, "libfabric", "cxi0");
    output_check("doctor", "cxi0 (cxi) is up at 0x10, without GPUDirect");
    comm_check_and_destroy(rank, comm);
}

Test(libfabric, a_nic_is_used_unasked)
{
    shim_use("cxi");
    sysfs_fake();
    job_run_on(2, 2, present_body, NULL);
}

static void unusable_body(struct rank *rank)
{
    output_keep(rank);
    ncclComm_t comm = comm_open_on(rank, "tcp", "lo");
    CHECK_EQ(output_count("TCP, because the daemon cannot load libfabric"), 1);
    output_check("doctor", "the daemon cannot open cxi0");
    output_check("doctor", "put a libfabric with the efa or cxi provider");
    setenv("NCCL_NET", "Libfabric", 1);
    refusal_check(rank, "cannot load libfabric");
    comm_check_and_destroy(rank, comm);
}

Test(libfabric, a_nic_without_the_library_brings_advice)
{
    sysfs_fake();
    CHECK(!symlink("/dev/null", sandbox_path("libfabric.so.1").text));
    setenv("LD_LIBRARY_PATH", sandbox_dir(), 1);
    job_run_on(2, 2, unusable_body, NULL);
}
