/* Makes the namespaces with iproute2, and makes and heals a cut with an ioctl. */
#include "tests/campaign/wiring.h"

#include "tests/support/clock.h"
#include "tests/support/command.h"
#include "tests/support/machine.h"

#include <fcntl.h>
#include <net/if.h>
#include <net/route.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { CARRIER_SECONDS = 30 };

#define FIRST_ADDRESS 0xc0000201u /* 192.0.2.1 */

bool wiring_is_possible(void)
{
    struct command probe = command_run((const char *const[]){
        "unshare", "--net", "sh", "-c", "ip link add type veth && ip link add type bridge", NULL});
    bool possible = probe.status == 0;
    command_free(&probe);
    return possible;
}

__attribute__((format(printf, 1, 2))) static void ip_run(const char *format, ...)
{
    char lines[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(lines, sizeof(lines), format, arguments);
    va_end(arguments);
    struct command command =
        command_run((const char *const[]){"sh", "-c", "echo \"$0\" | ip -batch -", lines, NULL});
    CHECKF(command.status == 0, "ip failed on \"%s\": %s", lines, command.err);
    command_free(&command);
}

static int room_here(void)
{
    int room = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    CHECK(room >= 0);
    return room;
}

static int room_make(void)
{
    CHECKF(!unshare(CLONE_NEWNET), "cannot make a network namespace: %m");
    return room_here();
}

static int socket_make(void)
{
    int made = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    CHECK(made >= 0);
    return made;
}

static struct ifreq interface_read(int socket, const char *name)
{
    struct ifreq request = {0};
    memcpy(request.ifr_name, name, strlen(name));
    CHECK(!ioctl(socket, SIOCGIFFLAGS, &request));
    return request;
}

static void carrier_await(const char *name)
{
    int socket = socket_make();
    CHECK_EVENTUALLY(interface_read(socket, name).ifr_flags & IFF_RUNNING, CARRIER_SECONDS);
    close(socket);
}

/* A neighbour that was asked for during the cut would be asked for again only a second later. */
static void carriers_await(const struct wiring *wiring, bool flush)
{
    int home = room_here();
    for (int node = 0; node < wiring->nodes; node++) {
        char port[16];
        snprintf(port, sizeof(port), "port%d", node);
        carrier_await(port);
        wiring_enter(wiring, node);
        carrier_await("wire");
        if (flush)
            ip_run("neighbour flush dev wire");
        CHECK(!setns(home, CLONE_NEWNET));
    }
    close(home);
}

static void rooms_join(struct wiring *wiring)
{
    int hall = room_make();
    ip_run("link add hall type bridge\nlink set hall up");
    for (int node = 0; node < wiring->nodes; node++) {
        wiring->rooms[node] = room_make();
        ip_run("link add wire type veth peer name port%d netns /proc/%d/fd/%d\n"
               "address add 192.0.2.%d/24 dev wire\nlink set lo up\nlink set wire up",
               node, getpid(), hall, node + 1);
        CHECK(!setns(hall, CLONE_NEWNET));
        ip_run("link set port%d master hall up", node);
    }
    close(hall);
    carriers_await(wiring, false);
    CHECK(!setenv("NCCL_SOCKET_IFNAME", "wire", 1));
}

struct wiring wiring_open(const struct script *script)
{
    struct wiring wiring = {.port = "eth1", .far_node = script->far_node};
    if (machine_count() == 1) {
        wiring.nodes = script->nodes;
        snprintf(wiring.port, sizeof(wiring.port), "port%d", script->node_of[script->victim]);
        rooms_join(&wiring);
    }
    int home = room_here();
    if (wiring.far_node >= 0)
        wiring_enter(&wiring, script->node_of[script->victim]);
    wiring.socket = socket_make();
    CHECK(!setns(home, CLONE_NEWNET));
    close(home);
    return wiring;
}

void wiring_add_spare(struct wiring *wiring)
{
    int hall = room_here();
    ip_run("link add annex type bridge\nlink set annex up");
    for (int node = 0; node < wiring->nodes; node++) {
        ip_run("link add spareport%d type veth peer name wire2 netns /proc/%d/fd/%d\n"
               "link set spareport%d master annex up",
               node, getpid(), wiring->rooms[node], node);
        wiring_enter(wiring, node);
        ip_run("address add 198.51.100.%d/24 dev wire2\nlink set wire2 up", node + 1);
        carrier_await("wire2");
        CHECK(!setns(hall, CLONE_NEWNET));
    }
    close(hall);
    snprintf(wiring->spare_port, sizeof(wiring->spare_port), "spare%.10s", wiring->port);
}

void wiring_close(const struct wiring *wiring)
{
    for (int node = 0; node < wiring->nodes; node++)
        close(wiring->rooms[node]);
    close(wiring->socket);
}

void wiring_enter(const struct wiring *wiring, int node)
{
    CHECK(node >= wiring->nodes || !setns(wiring->rooms[node], CLONE_NEWNET));
}

void wiring_switch(const struct wiring *wiring, const char *interface, bool up)
{
    struct ifreq request = interface_read(wiring->socket, interface);
    request.ifr_flags = (short)(up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP);
    CHECK(!ioctl(wiring->socket, SIOCSIFFLAGS, &request));
}

/* A route that refuses the far node's address, so that no answer reaches it either. */
static void barrier_switch(const struct wiring *wiring, unsigned long request)
{
    struct sockaddr_in far = {AF_INET, .sin_addr.s_addr = htonl(FIRST_ADDRESS + (uint32_t)wiring->far_node)};
    struct rtentry route = {.rt_flags = RTF_UP | RTF_HOST | RTF_REJECT};
    memcpy(&route.rt_dst, &far, sizeof(far));
    CHECK(!ioctl(wiring->socket, request, &route));
}

void wiring_cut(const struct wiring *wiring)
{
    if (wiring->far_node >= 0)
        barrier_switch(wiring, SIOCADDRT);
    else
        wiring_switch(wiring, wiring->port, false);
}

void wiring_heal(const struct wiring *wiring)
{
    if (wiring->far_node >= 0)
        barrier_switch(wiring, SIOCDELRT);
    else
        wiring_switch(wiring, wiring->port, true);
    carrier_await(wiring->port);
    carriers_await(wiring, true);
}
