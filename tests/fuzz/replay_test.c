/* Replays each target's seeds and corpus, and checks that they still get deep into the daemon. */
#include <criterion/criterion.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "daemon/net/tcp/tcp.h"
#include "daemon/rma/comm.h"
#include "proto/peer.pb-c.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/world.h"

TestSuite(replay, .timeout = 300);

#define NOTIFICATIONS(first, last) bits(FERRY__NOTIFICATION__BODY_##first, FERRY__NOTIFICATION__BODY_##last)

static uint64_t bits(unsigned first, unsigned last)
{
    return ((uint64_t)2 << last) - ((uint64_t)1 << first);
}

static void all_expect(uint64_t seen, uint64_t wanted, const char *what)
{
    cr_expect((seen & wanted) == wanted, "no input makes the daemon send %s of kind %d; run scripts/fuzz",
              what, __builtin_ctzll(wanted & ~seen));
}

/* In place. Returns the size. */
static size_t hex_decode(char *line)
{
    size_t size = 0;
    for (const char *at = line; *(at += strspn(at, " \n")) && *at != '#'; at += 2) {
        char digits[] = {at[0], at[1], '\0'}, *end;
        line[size++] = (char)strtoul(digits, &end, 16);
        cr_assert(end == digits + 2, "an input is not pairs of hexadecimal digits");
    }
    return size;
}

static void file_replay(int (*target)(const uint8_t *data, size_t size), const char *name)
{
    char self[PATH_MAX], *line = NULL;
    cr_assert(realpath("/proc/self/exe", self));
    char *path = must_format("%s/fuzz_corpus/%s", dirname(self), name);
    FILE *file = fopen(path, "re");
    cr_assert(file, "cannot open %s", path);
    for (size_t room = 0; getline(&line, &room, file) > 0;) {
        size_t size = hex_decode(line);
        if (size)
            target((const uint8_t *)line, size);
    }
    fclose(file);
    free(line);
    free(path);
}

Test(replay, client_messages)
{
    file_replay(fuzz_client, "client.seeds");
    file_replay(fuzz_client, "client.found");
    all_expect(reached.notifications, NOTIFICATIONS(WELCOME, NODE_TABLE) | NOTIFICATIONS(NETWORK, NETWORK),
               "a notice");
}

Test(replay, peer_messages)
{
    file_replay(fuzz_peer, "peer.seeds");
    file_replay(fuzz_peer, "peer.found");
    all_expect(reached.notifications, NOTIFICATIONS(NODE_TABLE, ALLGATHER_GLOBAL), "a notice");
    all_expect(reached.peer_msgs,
               bits(0, FERRY__PEER_MSG__BODY_REPORT) | 1u << FERRY__PEER_MSG__BODY_TABLE_WANTED,
               "a dispatch");
    all_expect(reached.link_messages,
               bits(FERRY__LINK_MESSAGE__BODY_KEY_LOOKUP, FERRY__LINK_MESSAGE__BODY_TRANSPORT),
               "a link message");
    all_expect(reached.frames, bits(FRAME_ACK, FRAME_READ_RESPONSE), "a frame");
}

Test(replay, queue_descriptors)
{
    file_replay(fuzz_queue, "queue.seeds");
    file_replay(fuzz_queue, "queue.found");
    all_expect(reached.orders, bits(BOUNCE_FETCH, BOUNCE_ADD), "an order");
    cr_expect(reached.descriptors > 100, "few descriptors complete; run scripts/fuzz");
}
