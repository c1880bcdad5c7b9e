/* Asks ferryctl and the kernel what the verbs transport has done. */
#include "tests/verbs/fabric.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/sandbox.h"

void fabric_require(void)
{
    if (!nodes_use_rdma())
        cr_skip_test("it needs RDMA NICs: see tests/vm/verbs");
    sandbox_open();
    unsetenv("FERRY_REQUIRE");
}

void nodes_run(int ranks, void (*body)(struct rank *rank), const void *argument)
{
    job_finish(job_start(&(struct job_options){
        .ranks = ranks, .nodes = 2, .body = body, .argument = argument, .seconds = JOB_SECONDS}));
}

void context_reduce(struct context *context)
{
    case_check(context, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 100000});
}

struct nic_name queues_check(const char *transport)
{
    struct nic_name nic = {""};
    long long bytes = 0;
    json_t *rows = ferryctl_json("queues"), *row;
    size_t index;
    json_array_foreach(rows, index, row)
    {
        if (json_member_integer(row, "pid") != getpid())
            continue;
        CHECK_CONTAINS(json_member_string(row, "transport"), transport);
        snprintf(nic.text, sizeof nic.text, "%s", json_member_string(row, "nic"));
        bytes += json_member_integer(row, "put_bytes");
    }
    CHECKF(bytes > 0, "this rank's queues have sent nothing: %s", json_dumps(rows, 0));
    json_decref(rows);
    return nic;
}

json_t *nic_row(const char *name)
{
    json_t *rows = ferryctl_json("nics"), *row, *found = NULL;
    size_t index;
    json_array_foreach(rows, index, row)
    {
        if (strcmp(json_member_string(row, "name"), name) == 0)
            found = json_incref(row);
    }
    CHECKF(found, "no NIC %s in %s", name, json_dumps(rows, 0));
    json_decref(rows);
    return found;
}

/* What the kernel lists as a pid is the thread that made the resource. */
int resources_count(const char *kind)
{
    pid_t daemon = ferryctl_daemon_pid();
    struct command listing = command_run((const char *const[]){"rdma", "resource", "show", kind, NULL});
    CHECKF(listing.status == 0, "rdma gave status %d: %s", listing.status, listing.err);
    int count = 0;
    for (const char *at = listing.out; (at = strstr(at, " pid ")); at++)
        count += tgkill(daemon, (pid_t)strtol(at + strlen(" pid "), NULL, 10), 0) == 0;
    command_free(&listing);
    return count;
}
