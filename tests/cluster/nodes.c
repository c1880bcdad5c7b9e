/* Looks at status pages and daemons of several nodes. */
#include "tests/cluster/nodes.h"

#include <netinet/in.h>

enum remote_departure remote_departure(const struct member *member, int rank)
{
    const uint64_t *words = STATUS_REMOTE_DEPARTURES(member_status(member));
    return __atomic_load_n(&words[rank / 32], __ATOMIC_ACQUIRE) >> rank % 32 * 2 & 3;
}

enum remote_departure remote_await(const struct member *member, int rank)
{
    CHECK_EVENTUALLY(remote_departure(member, rank), SOON);
    return remote_departure(member, rank);
}

uint64_t error_word(const struct member *member)
{
    return __atomic_load_n(&member_status(member)->error, __ATOMIC_ACQUIRE);
}

uint64_t error_await(const struct member *member)
{
    CHECK_EVENTUALLY(error_word(member), SOON);
    return error_word(member);
}

ncclResult_t exchange_try(struct member *member)
{
    struct allgather *all = NULL;
    ncclResult_t result = member_allgather(member, &(struct allgather_item){0}, &all);
    allgather_free(all);
    return result;
}

const pid_t *daemons_share(struct rank *rank)
{
    pid_t *daemons = job_shared(rank->job);
    daemons[rank->index] = ferryctl_daemon_pid();
    rank_barrier(rank);
    return daemons;
}

int daemon_port(void)
{
    json_t *status = ferryctl_json("status");
    const char *listening = json_member_string(status, "listening");
    CHECKF(!strchr(listening, ','), "the daemon listens at %s", listening);
    int port = (int)strtol(strrchr(listening, ' '), NULL, 10);
    json_decref(status);
    return port;
}

int port_reserve(int *port)
{
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK(!bind(fd, (struct sockaddr *)&name, sizeof(name)));
    CHECK(!getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof(name)}));
    *port = ntohs(name.sin_port);
    return fd;
}

void ipv6_require(void)
{
    struct sockaddr_in6 name = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, sizeof(name)) != 0)
        cr_skip_test("the loopback interface has no IPv6 address");
    close(fd);
}

int ranks_joining(void)
{
    json_t *comms = ferryctl_json("comms"), *row;
    size_t index;
    int joining = 0;
    json_array_foreach(json_object_get(json_array_get(comms, 0), "ranks"), index, row) joining +=
        strcmp(json_member_string(row, "state"), "joining") == 0;
    json_decref(comms);
    return joining;
}
