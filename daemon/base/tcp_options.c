/*
 * Sets and reads TCP socket options. TCP_USER_TIMEOUT is not used, because it also ends a connection whose
 * receiver is merely suspended with its window closed. The daemon has its own timeout instead.
 */
#include "daemon/base/tcp_options.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif

static void option_set(int socket, int level, int name, int value)
{
    setsockopt(socket, level, name, &value, sizeof value);
}

/* The kernel gives up after 15 tries, of which the first 6 may be quick. It accepts 1 s to 120 s here. */
void socket_limit_backoff(int socket, int timeout_ms)
{
    option_set(socket, IPPROTO_TCP, TCP_RTO_MAX_MS, MIN(MAX(timeout_ms / 8, 1000), 120000));
}

/* Few SYN retries, as reconnecting beats their backoff. Keepalives detect a close that was lost. */
void socket_start_probes(int socket, int timeout_ms)
{
    int seconds = MIN(timeout_ms / 32000 + 1, 60);
    option_set(socket, IPPROTO_TCP, TCP_SYNCNT, 2);
    option_set(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
    option_set(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds);
    option_set(socket, IPPROTO_TCP, TCP_KEEPCNT, 127);
    option_set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void socket_end_probes(int socket)
{
    option_set(socket, SOL_SOCKET, SO_KEEPALIVE, 0);
}

uint32_t socket_idle_ms(int socket)
{
    struct tcp_info info = {.tcpi_last_data_recv = UINT32_MAX, .tcpi_last_ack_recv = UINT32_MAX};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return MIN(info.tcpi_last_data_recv, info.tcpi_last_ack_recv);
}

bool socket_is_stalled(int socket)
{
    enum { STALL_MS = 400 };
    struct tcp_info info = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (info.tcpi_retransmits || info.tcpi_probes) && info.tcpi_last_ack_recv >= STALL_MS;
}

bool socket_is_flushed(int socket)
{
    int bytes = 0;
    ioctl(socket, SIOCOUTQ, &bytes);
    return !bytes;
}
