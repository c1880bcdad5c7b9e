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

static bool wire_is_up(const char *name)
{
    struct command command = command_run((const char *const[]){"ip", "link", "show", name, NULL});
    bool up = strstr(command.out, "state UP");
    command_free(&command);
    return up;
}

void wire_raise(const char *name)
{
    IP("link", "set", name, "up");
    CHECK_EVENTUALLY(wire_is_up(name), 20);
}

void wire_add(struct rank *rank, const char *name, const char *address)
{
    char peer[16];
    rank_barrier(rank);
    snprintf(peer, sizeof(peer), "%d", job_pid(rank->job, 1));
    if (rank->index == 0)
        IP("link", "add", name, "type", "veth", "peer", "name", name, "netns", peer);
    rank_barrier(rank);
    if (strchr(address, ':')) {
        IP("link", "set", name, "addrgenmode", "none");
        IP("address", "add", address, "dev", name, "nodad");
    } else {
        IP("address", "add", address, "dev", name);
    }
    wire_raise(name);
    rank_barrier(rank);
}

void wire_make(struct rank *rank, const char *address)
{
    CHECKF(!unshare(CLONE_NEWNET), "cannot make a network namespace: %m");
    IP("link", "set", "lo", "up");
    CHECK(!setenv("NCCL_SOCKET_IFNAME", "wire", 1) && !setenv("FERRY_BACKEND", "host", 1));
    wire_add(rank, "wire", address);
}
