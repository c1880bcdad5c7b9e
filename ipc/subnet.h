/* A range of IP addresses, written as ADDRESS/BITS. */
#pragma once

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An IPv4 range is kept as its IPv4-mapped form, which is how a RoCE GID holds such an address. */
struct subnet {
    unsigned char address[16];
    unsigned bits;
};

static inline bool subnet_parse(const char *text, struct subnet *subnet)
{
    const char *slash = strchr(text, '/');
    if (!slash || slash - text >= INET6_ADDRSTRLEN)
        return false;
    bool is_four = !memchr(text, ':', (size_t)(slash - text));
    char address[INET6_ADDRSTRLEN + 8], *end;
    snprintf(address, sizeof address, "%s%.*s", is_four ? "::ffff:" : "", (int)(slash - text), text);
    unsigned long bits = strtoul(slash + 1, &end, 10);
    if (end == slash + 1 || bits > (is_four ? 32 : 128) || inet_pton(AF_INET6, address, subnet->address) != 1)
        return false;
    subnet->bits = (unsigned)bits + (is_four ? 96 : 0);
    return true;
}

static inline bool subnet_contains(const struct subnet *subnet, const unsigned char address[16])
{
    unsigned whole = subnet->bits / 8, rest = subnet->bits % 8;
    return memcmp(subnet->address, address, whole) == 0 &&
           (!rest || (subnet->address[whole] ^ address[whole]) >> (8 - rest) == 0);
}
