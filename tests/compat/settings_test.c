/* Settings as programs and job scripts give them to NCCL. */
#include <stdio.h>
#include <unistd.h>

#include "tests/compat/compat.h"

TestSuite(settings, .init = compat_open, .timeout = TEST_SECONDS);

static void variables_set(const char *assignments)
{
    char text[1024], *rest = text;
    snprintf(text, sizeof text, "%s", assignments);
    for (char *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        CHECK(value && !setenv(name, value, 1));
    }
}

static void late_check(struct rank *rank)
{
    ncclUniqueId id;
    ncclComm_t comm;
    ncclResult_t state;
    void *memory;

    output_keep(rank);
    CHECK_NCCL(ncclMemAlloc(&memory, 1));
    CHECK_NCCL(ncclGetUniqueId(&id));
    ncclParamDumpAll();
    for (int round = 0; round < 2; round++) {
        id = context_share_id(rank);
        setenv("NCCL_COMM_BLOCKING", round ? "1" : "0", 1);
        CHECK_EQ(ncclCommInitRank(&comm, rank->count, id, rank->index), ncclInProgress);
        while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress)
            usleep(1000);
        CHECK_NCCL(state);
        comm_check_and_destroy(rank, comm);
    }
    CHECK_NCCL(ncclMemFree(memory));
}

Test(settings, are_read_when_first_needed_and_then_kept)
{
    job_run(2, late_check, NULL);
}

static void late_registration_check(struct rank *rank)
{
    ncclComm_t comm;
    void *memory, *handle;

    output_keep(rank);
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    CHECK_NCCL(ncclMemAlloc(&memory, 4096));
    setenv("NCCL_LOCAL_REGISTER", "0;", 1);
    CHECK_NCCL(ncclCommRegister(comm, memory, 4096, &handle));
    CHECK(output_count("NCCL_LOCAL_REGISTER is 0") > 0);
    CHECK_EQ(output_count("counts as 0"), 1);
    comm_check_and_destroy(rank, comm);
    CHECK_NCCL(ncclMemFree(memory));
}

Test(settings, of_registration_can_follow_init)
{
    variables_set("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG");
    job_run(2, late_registration_check, NULL);
}

struct script {
    const char *assignments;
    const char *warning; /* the only one, or NULL */
};

static void script_check(struct rank *rank)
{
    const struct script *script = rank->argument;
    ncclComm_t comm;

    variables_set("NCCL_DEBUG=NONE NCCL_IB_DISABLE=0");
    variables_set(script->assignments);
    output_keep(rank);
    for (int round = 0; round < 2; round++) {
        CHECK_NCCL(comm_init(rank, &comm, NULL));
        comm_check_and_destroy(rank, comm);
    }
    CHECK_EQ(output_count("\n"), script->warning != NULL);
    CHECK(!script->warning || output_count(script->warning) == 1);
}

/* After what OCI, CoreWeave and AMD publish, with names of NICs that no machine has. */
Test(settings, of_published_job_scripts_start)
{
    static const struct script scripts[] = {
        {"NCCL_CUMEM_ENABLE=0 NCCL_IB_SPLIT_DATA_ON_QPS=0 NCCL_IB_QPS_PER_CONNECTION=4 NCCL_IB_GID_INDEX=3 "
         "NCCL_IB_TC=41 NCCL_IB_SL=0 NCCL_IB_TIMEOUT=22 NCCL_NET_PLUGIN=none NCCL_IGNORE_CPU_AFFINITY=1 "
         "NCCL_SOCKET_NTHREADS=16 NCCL_IB_HCA==mlx0_0,mlx0_3,mlx0_4",
         "matches no RDMA NIC"},
        {"NCCL_COLLNET_ENABLE=0 NCCL_IB_HCA=eth0 NCCL_IB_ADDR_FAMILY=AF_INET6 NCCL_IB_ADDR_RANGE=fd02::/16 "
         "NCCL_IB_TC=96 NCCL_NET_GDR_C2C=1 NCCL_SHM_DISABLE=0",
         "NCCL_IB_HCA=eth0 matches no RDMA NIC"},
        {"NCCL_MIN_NCHANNELS=112 NCCL_CHECKS_DISABLE=1 NCCL_CROSS_NIC=0 NCCL_IB_GID_INDEX=3 "
         "RCCL_MSCCL_ENABLE=0 "
         "NCCL_NET_GDR_LEVEL=3 NCCL_IB_HCA=bnxt0_re0:1,bnxt0_re1:1",
         "matches no RDMA NIC"},
        {"NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=NVL", "NCCL_P2P_DISABLE=NVL in the environment"},
        {"NCCL_IB_DISABLE=1; NCCL_P2P_LEVEL=NVL", "counts as 1"},
    };
    for (size_t i = 0; i < LENGTH(scripts); i++)
        job_run_on(2, 2, script_check, &scripts[i]);
}

static void long_list_check(struct rank *rank)
{
    char list[2048] = "";
    ncclComm_t comm;

    while (strlen(list) + 16 < sizeof list)
        snprintf(list + strlen(list), sizeof list - strlen(list), "no_such_nic:1,");
    setenv("NCCL_IB_HCA", list, 1);
    CHECK(comm_init(rank, &comm, NULL) != ncclSuccess);
    CHECK_CONTAINS(ncclGetLastError(NULL), "999 bytes");
}

Test(settings, a_list_of_nics_is_never_cut)
{
    job_run_on(2, 2, long_list_check, NULL);
}

struct bounds {
    const char *assignments;
    int max_ctas; /* of the config, or 0 */
    const char *channels;
    int warnings;
};

static void bounds_check(struct rank *rank)
{
    const struct bounds *bounds = rank->argument;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;

    variables_set(bounds->assignments);
    if (bounds->max_ctas)
        config.maxCTAs = bounds->max_ctas;
    output_keep(rank);
    for (int round = 0; round < 2; round++) {
        CHECK_NCCL(comm_init(rank, &comm, &config));
        comm_check_and_destroy(rank, comm);
    }
    CHECKF(output_count(bounds->channels) == 2, "%s does not give \"%s\"", bounds->assignments,
           bounds->channels);
    CHECK_EQ(output_count("NCCL WARN") - output_count("are ignored"), bounds->warnings);
}

Test(settings, bound_the_thread_blocks_in_nccls_order)
{
    static const struct bounds cases[] = {
        {"NCCL_MAX_NCHANNELS=2", 0, "from 1 to 2 thread", 0},
        {"NCCL_MAX_NRINGS=3 NCCL_MIN_NRINGS=2", 0, "from 2 to 3 thread", 0},
        {"NCCL_MAX_NRINGS=3 NCCL_MAX_NCHANNELS=5", 0, "from 1 to 5 thread", 0},
        {"NCCL_MAX_NCHANNELS=8", 4, "from 1 to 4 thread", 0},
        {"NCCL_MAX_NCHANNELS=8 NCCL_MAX_CTAS=16 NCCL_MIN_CTAS=3 NCCL_MIN_NCHANNELS=2", 4,
         "from 3 to 8 thread", 0},
        {"NCCL_MAX_NCHANNELS=0", 0, "from 1 to 1 thread", 1},
        {"NCCL_MIN_CTAS=8", 4, "from 4 to 4 thread", 1},
        {"NCCL_MIN_NCHANNELS=8", 4, "from 8 to 8 thread", 1},
        {"NCCL_MIN_CTAS=8 NCCL_MAX_NCHANNELS=2", 0, "from 8 to 8 thread", 1},
    };
    variables_set("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT");
    for (size_t i = 0; i < LENGTH(cases); i++)
        job_run(1, bounds_check, &cases[i]);
}
