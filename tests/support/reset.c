/* Takes the daemon's sockets through a pidfd. */
#include "tests/support/reset.h"

#include "tests/support/check.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

static int connections_end(pid_t daemon, uint64_t chosen, bool resets)
{
    int process = (int)syscall(SYS_pidfd_open, daemon, 0), count = 0;
    CHECKF(process >= 0, "cannot open the daemon: %m");
    for (int number = 0; number < 128; number++) {
        struct tcp_info info;
        int fd = chosen >> number % 64 & 1 ? (int)syscall(SYS_pidfd_getfd, process, number, 0) : -1;
        if (fd < 0)
            continue;
        if (!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) &&
            info.tcpi_state == TCP_ESTABLISHED)
            count +=
                !(resets ? connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr))
                         : shutdown(fd, SHUT_RDWR));
        close(fd);
    }
    close(process);
    return count;
}

int connections_reset(pid_t daemon, uint64_t chosen)
{
    return connections_end(daemon, chosen, true);
}

int connections_shut_down(pid_t daemon)
{
    return connections_end(daemon, UINT64_MAX, false);
}
