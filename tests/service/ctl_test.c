/* ferryctl's top, metrics, drain and doctor. */
#include "tests/service/service.h"

#include <regex.h>

TestSuite(ctl, .timeout = TEST_SECONDS, .init = service_open);

enum { COUNT = 16384 };
enum { EVENT_RUNNING, EVENT_STOP };

static void reduce_until_stopped(struct rank *rank)
{
    static int values[COUNT];
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "a \"b\"\n\\c";
    CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config));
    for (int round = 0; !values[0]; round++, clock_sleep(0.005)) {
        values[0] = (int)job_posted(rank->job, EVENT_STOP);
        CHECK_NCCL(ncclAllReduce(values, values, COUNT, ncclInt32, ncclMax, comm, NULL));
        if (round == 0)
            job_post(rank->job, EVENT_RUNNING);
    }
    CHECK_NCCL(ncclCommDestroy(comm));
}

static struct job *reducing_start(int nodes)
{
    node_enter(0);
    struct job *job = job_start(
        &(struct job_options){.ranks = 2, .nodes = nodes, .body = reduce_until_stopped, .seconds = 180});
    job_await(job, EVENT_RUNNING, 2);
    return job;
}

static void reducing_stop(struct job *job)
{
    job_post(job, EVENT_STOP);
    job_finish(job);
}

/* Of the first communicator, or of the first NIC, which is the busiest. */
static long long rate_get(const char *part, const char *key)
{
    json_t *view = ferryctl_json("top", "--count", "1", "--interval", "0.2");
    long long rate = json_member_integer(json_array_get(json_object_get(view, part), 0), key);
    json_decref(view);
    return rate;
}

Test(ctl, top_shows_rates_while_a_job_moves_and_none_while_it_is_stopped)
{
    struct job *job = reducing_start(2);
    CHECK_EVENTUALLY(rate_get("comms", "operations_per_second") > 0, SOON);
    CHECK_EVENTUALLY(rate_get("comms", "put_bytes_per_second") > COUNT, SOON);
    CHECK_EVENTUALLY(rate_get("nics", "put_bytes_per_second") > COUNT, SOON);
    cr_assert_str_eq(shell(0, "ferryctl top --count 2 --interval 0.01 | grep -cF 'a \"b\"\\x0a\\c'"), "2\n");
    job_stop(job, 1);
    CHECK_EVENTUALLY(rate_get("comms", "operations_per_second") == 0, SOON);
    CHECK_EVENTUALLY(rate_get("nics", "put_bytes_per_second") == 0, SOON);
    job_continue(job, 1);
    reducing_stop(job);
}

/* Every sample is well-formed, and follows the TYPE line of its name. */
static void exposition_check(char *text)
{
    regex_t sample;
    char type[128] = "";
    CHECK(!regcomp(&sample, "^[a-z_]+(\\{([a-z]+=\"([^\"\\]|\\\\[\"\\n])*\",?)+\\})? [0-9]+(\\.[0-9]+)?$",
                   REG_EXTENDED));
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        if (sscanf(line, "# TYPE %127s", type) == 1 || strncmp(line, "# HELP ", 7) == 0)
            continue;
        CHECKF(!regexec(&sample, line, 0, NULL, 0), "malformed: %s", line);
        CHECKF(strcspn(line, "{ ") == strlen(type) && !strncmp(line, type, strlen(type)), "not %s: %s", type,
               line);
    }
    regfree(&sample);
}

Test(ctl, metrics_are_well_formed_and_count)
{
    struct job *job = reducing_start(2);
    char *text = strdup(shell(0, "ferryctl metrics | tee metrics"));
    CHECK_CONTAINS(text, "\nferry_ranks 1\n");
    CHECK_CONTAINS(text, "name=\"a \\\"b\\\"\\\\x0a\\\\c\"} 2\n");
    CHECK_CONTAINS(text, "# TYPE ferry_comm_put_bytes_total counter\n");
    CHECK_CONTAINS(text, "\nferry_peer_dropped_total{reason=\"silent\"} 0\n");
    shell(0, "grep '^ferry_comm_operations_total{.* [1-9]' metrics && grep '^ferry_comm_crosses_nodes{.* 1$' "
             "metrics");
    shell(0, "grep '^ferry_nic_put_bytes_total{nic=\"lo\",transport=\"tcp\"} [1-9]' metrics");
    exposition_check(text);
    free(text);
    reducing_stop(job);
}

Test(ctl, promtool_accepts_the_metrics_and_the_alerts)
{
    program_require("promtool");
    struct job *job = reducing_start(2);
    shell(0, "ferryctl metrics >metrics && grep '^ferry_comm_verdict{' metrics && promtool check metrics "
             "<metrics");
    reducing_stop(job);
    shell(0, "promtool check rules --lint-fatal \"$SOURCES/docs/examples/alerts.yml\"");
    shell(0, "for name in $(grep -o 'ferry_[a-z_]*' \"$SOURCES/docs/examples/alerts.yml\"); do "
             "grep \"^# TYPE $name \" metrics || exit; done");
}

Test(ctl, drain_waits_for_a_job_across_nodes_and_not_for_one_within)
{
    struct job *within = reducing_start(1);
    CHECK_CONTAINS(shell(0, "ferryctl drain"), "No communicator crosses nodes");
    struct job *across = reducing_start(2);
    CHECK_CONTAINS(shell(1, "ferryctl drain --timeout 0.1"), "still cross nodes after 0.1 s");
    pid_t drain = shell_start("ferryctl drain >output");
    CHECK_EVENTUALLY(shell_succeeds("grep 'Waiting for 1 communicator' output"), SOON);
    CHECK(process_alive(drain));
    reducing_stop(across);
    CHECK_EQ(shell_wait(drain), 0);
    reducing_stop(within);
}

Test(ctl, doctor_names_faults_with_their_remedies_and_starts_no_daemon)
{
    CHECK_CONTAINS(shell(0, "ferryctl doctor"), "a job starts a private one");
    CHECK(access("ferryd" PROTOCOL_SUFFIX ".lock", F_OK) != 0);
    CHECK_CONTAINS(shell(1, "FERRY_BACKEND=abacus ferryctl doctor"), "FERRY_BACKEND=abacus");
    CHECK_CONTAINS(shell(1, "ferryctl doctor --socket absent.sock"), "no daemon listens");
    CHECK_CONTAINS(shell(0, "ulimit -n 512; ferryctl doctor"), "-> raise `ulimit -Hn`");

    system_daemon_start("ulimit -n 600;");
    json_t *findings = ferryctl_json("doctor"), *found = NULL;
    for (size_t at = 0; at < json_array_size(findings); at++)
        if (!strcmp(json_member_string(json_array_get(findings, at), "check"), "descriptors"))
            found = json_array_get(findings, at);
    CHECK_CONTAINS(json_member_string(found, "verdict"), "warning");
    CHECK_CONTAINS(json_member_string(found, "finding"), "limit is 600");
    CHECK_CONTAINS(json_member_string(found, "remedy"), "LimitNOFILE=");
    json_decref(findings);
}

Test(ctl, doctor_finds_a_gpu_runtime_that_is_too_old)
{
    shell(0, "echo 'int hipGetDeviceCount(int *n) { *n = 8; return 0; } int hipRuntimeGetVersion(int *n) "
             "{ *n = 50700000; return 0; }' | cc -shared -fPIC -x c - -o libamdhip64.so.7");
    CHECK_CONTAINS(shell(1, "LD_LIBRARY_PATH=$PWD ferryctl doctor"), "hip 5.7 is too old");
}

Test(ctl, doctor_says_that_peermem_is_no_substitute_for_dma_bufs)
{
    static const char loaded[] =
        "unshare -rm sh -c 'mount -t tmpfs none /sys/module && mkdir /sys/module/nvidia_peermem && "
        "LD_LIBRARY_PATH=$PWD EXPORTS=%d ferryctl doctor || true'";
    if (*shell(0, "unshare -rm true 2>/dev/null || echo refused"))
        cr_skip_test("it cannot make a mount namespace");
    shell(0, "echo 'char *getenv(const char *); int cuDeviceGetCount(int *n) { *n = 1; return 0; } "
             "int cuDeviceGetAttribute(int *v, int a, int d) { *v = a == 124 && *getenv(\"EXPORTS\") & 1; "
             "return 0; }' | "
             "cc -w -shared -fPIC -x c - -o libcuda.so.1");
    CHECK_CONTAINS(shell(0, loaded, 0), "-> install NVIDIA's open kernel modules");
    CHECK_CONTAINS(shell(0, loaded, 1), "GPUDirect needs NICs that take dma-bufs");
}

Test(ctl, mistakes_in_options_are_named)
{
    CHECK_CONTAINS(shell(2, "ferryctl run"), "needs a program");
    CHECK_CONTAINS(shell(2, "ferryctl run --as mpi true"), "nccl or rccl");
    CHECK_CONTAINS(shell(2, "ferryctl top --interval 0"), "from 0.01 up");
    CHECK_CONTAINS(shell(2, "ferryctl top --count 0"), "from 1 up");
    CHECK_CONTAINS(shell(2, "ferryctl drain --timeout nan"), "takes seconds");
    CHECK_CONTAINS(shell(2, "ferryctl status --timeout 1"), "does not take --timeout");
    CHECK_CONTAINS(shell(2, "ferryctl metrics --json"), "does not take --json");
}
