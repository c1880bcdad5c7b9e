/* Makes and checks communicators, and reads back what a rank has printed. */
#include "tests/compat/compat.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/process.h"

static struct path output;

void compat_open(void)
{
    sandbox_open();
    CHECK(!setenv("FERRY_BACKEND", "host", 1) && !setenv("NCCL_CONF_FILE", "/dev/null", 1) &&
          !setenv("NCCL_IB_DISABLE", "1", 1) && !unsetenv("NCCL_DEBUG_FILE"));
}

ncclResult_t comm_init(struct rank *rank, ncclComm_t *comm, ncclConfig_t *config)
{
    return ncclCommInitRankConfig(comm, rank->count, context_share_id(rank), rank->index, config);
}

void comm_check_and_destroy(struct rank *rank, ncclComm_t comm)
{
    int own = rank->index + 1, sum = 0;
    CHECK_NCCL(ncclAllReduce(&own, &sum, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(sum, rank->count * (rank->count + 1) / 2);
    CHECK_NCCL(ncclCommDestroy(comm));
}

void output_keep(struct rank *rank)
{
    char name[32];
    snprintf(name, sizeof name, "output.%d", rank->index);
    output = sandbox_path(name);
    int fd = open(output.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && dup2(fd, STDOUT_FILENO) >= 0 && dup2(fd, STDERR_FILENO) >= 0);
    close(fd);
}

int output_count(const char *text)
{
    return file_count(output.text, text);
}
