/* Makes the namespaces with iproute2. */
#include "tests/namespaces/wire.h"

#include "tests/support/clock.h"
#include "tests/support/command.h"

#include <criterion/criterion.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void wire_require(void)
{
    struct command probe =
        command_run((const char *const[]){"sh", "-c", "unshare --net ip link add type veth", NULL});
    int status = probe.status;
    command_free(&probe);
    if (status != 0)
        cr_skip_test("making a network namespace with a veth pair takes root and iproute2");
}

void tool_run(const char *const argv[])
{
    struct command command = command_run(argv);
    CHECKF(command.status == 0, "%s %s %s: %s", argv[0], argv[1], argv[2], command.err);
    command_free(&command);
}

static bool wire_is_up(void)
{
    struct command command = command_run((const char *const[]){"ip", "link", "show", "wire", NULL});
    bool up = strstr(command.out, "state UP");
    command_free(&command);
    return up;
}

void wire_make(struct rank *rank, const char *address)
{
    char peer[16];
    CHECKF(!unshare(CLONE_NEWNET), "cannot make a network namespace: %m");
    rank_barrier(rank);
    snprintf(peer, sizeof(peer), "%d", job_pid(rank->job, 1));
    if (rank->index == 0)
        IP("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", peer);
    rank_barrier(rank);
    if (strchr(address, ':')) {
        IP("link", "set", "wire", "addrgenmode", "none");
        IP("address", "add", address, "dev", "wire", "nodad");
    } else {
        IP("address", "add", address, "dev", "wire");
    }
    IP("link", "set", "lo", "up");
    IP("link", "set", "wire", "up");
    CHECK_EVENTUALLY(wire_is_up(), 20);
    CHECK(!setenv("NCCL_SOCKET_IFNAME", "wire", 1) && !setenv("FERRY_BACKEND", "host", 1));
    rank_barrier(rank);
}
