/* Finds the process's status pages among its mappings, since a failing rank may be in any call. */
#include "tests/support/wind_down.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ipc/status_page.h"

bool wind_down_needed(void)
{
    return getenv("CUDA_MPS_PIPE_DIRECTORY") != NULL;
}

void status_pages_visit(void (*visit)(volatile struct status_page *status))
{
    static char maps[8 << 20];
    size_t size = 0;
    int fd = open("/proc/self/maps", O_RDONLY);

    for (ssize_t got; (got = read(fd, maps + size, sizeof(maps) - 1 - size)) > 0;)
        size += (size_t)got;
    maps[size] = '\0';
    for (const char *name = maps; (name = strstr(name + 1, "memfd:ferry-status"));) {
        const char *line = memrchr(maps, '\n', (size_t)(name - maps));
        if (strchr(line ? line : maps, ' ')[2] != 'w')
            continue; /* a neighbour's */
        visit((struct status_page *)strtoull(line ? line : maps, NULL, 16));
    }
    close(fd);
}

static void waits_end(volatile struct status_page *status)
{
    status->error = FAILURE_WORD(FAILURE_ABORTED, 0);
    status->error_seen = 1;
}

void wind_down(int signal)
{
    (void)signal;
    status_pages_visit(waits_end);
    nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    _exit(1);
}
