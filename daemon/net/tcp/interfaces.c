/* Reads the addresses and speeds of the kernel's network interfaces. */
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/net/tcp/tcp.h"

static uint32_t speed_read(const char *name)
{
    char text[LIMIT_NAME_BYTES];
    snprintf(text, sizeof text, "/sys/class/net/%.*s/speed", IF_NAMESIZE, name);
    FILE *file = fopen(text, "re");
    long speed = file && fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : 0;
    if (file)
        fclose(file);
    return speed > 0 ? (uint32_t)speed : 0;
}

size_t interfaces_find(const char *only, struct nic *nics, size_t max)
{
    struct ifaddrs *all;
    size_t count = 0;
    if (getifaddrs(&all) != 0)
        return 0;
    for (const struct ifaddrs *each = all; each && count < max; each = each->ifa_next) {
        int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
        bool wanted =
            (family == AF_INET || family == AF_INET6) && (!only || strcmp(only, each->ifa_name) == 0);
        for (size_t i = 0; wanted && i < count; i++)
            wanted = strcmp(nics[i].name, each->ifa_name) != 0;
        if (!wanted)
            continue;
        struct nic *nic = &nics[count++];
        *nic = (struct nic){.provider = "tcp"};
        snprintf(nic->name, sizeof nic->name, "%s", each->ifa_name);
        getnameinfo(each->ifa_addr,
                    family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6),
                    nic->address, sizeof nic->address, NULL, 0, NI_NUMERICHOST);
        nic->megabits = speed_read(each->ifa_name);
        nic->up = each->ifa_flags & IFF_RUNNING;
    }
    freeifaddrs(all);
    return count;
}
