/* Looks at daemons, ports and stderr from a rank. */
#include "tests/joining/joining.h"

#include <fcntl.h>
#include <netinet/in.h>

void host_choose(void)
{
    setenv("FERRY_BACKEND", "host", 1);
    unsetenv("NCCL_DEBUG");
}

ncclUniqueId id_from(struct rank *rank, int creator)
{
    ncclUniqueId id = {0};
    if (rank->index == creator)
        CHECK_NCCL(ncclGetUniqueId(&id));
    rank_broadcast(rank, creator, &id, sizeof id);
    return id;
}

ncclResult_t comm_await(ncclComm_t comm)
{
    ncclResult_t state = ncclInProgress;
    CHECK_EVENTUALLY(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state != ncclInProgress, 2 * SOON);
    return state;
}

void comm_finish(ncclComm_t comm)
{
    int value = 0, count = 0;
    CHECK_NCCL(comm_await(comm));
    CHECK_NCCL(ncclCommUserRank(comm, &value));
    CHECK_NCCL(ncclCommCount(comm, &count));
    value++;
    CHECK_NCCL(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(value, count * (count + 1) / 2);
    CHECK_NCCL(ncclCommDestroy(comm));
}

bool daemon_listens(void)
{
    json_t *status = ferryctl_json("status");
    bool listens = !json_is_null(json_object_get(status, "listening"));
    json_decref(status);
    return listens;
}

int ranks_joining(void)
{
    json_t *comms = ferryctl_json("comms"), *ranks = json_object_get(json_array_get(comms, 0), "ranks");
    int joining = 0;
    for (size_t at = 0; at < json_array_size(ranks); at++)
        joining += strcmp(json_member_string(json_array_get(ranks, at), "state"), "joining") == 0;
    json_decref(comms);
    return joining;
}

/* Returns the socket or -1. */
static int loopback_bind(int port)
{
    struct sockaddr_in name = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    if (bind(fd, (struct sockaddr *)&name, sizeof name) == 0)
        return fd;
    close(fd);
    return -1;
}

int port_pick(void)
{
    struct sockaddr_in name = {0};
    int fd = loopback_bind(0);
    CHECK(fd >= 0 && !getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}));
    return ntohs(name.sin_port);
}

bool port_is_free(int port)
{
    int fd = loopback_bind(port);
    if (fd < 0)
        return false;
    bool listens = listen(fd, 1) == 0;
    close(fd);
    return listens;
}
