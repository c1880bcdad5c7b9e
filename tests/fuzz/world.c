/* Runs the daemon's loop and threads by turns, and checks after each input that it holds nothing. */
#include "tests/fuzz/world.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/lifetime.h"
#include "daemon/base/secret.h"
#include "daemon/base/thread.h"
#include "daemon/base/worker.h"
#include "daemon/bootstrap/membership.h"
#include "daemon/core/comm.h"
#include "daemon/peer/handshake.h"
#include "daemon/rma/rma.h"
#include "daemon/server/server.h"
#include "ipc/log.h"
#include "tests/fuzz/fakes.h"

enum { MOST_ENDS = 64, MOST_STEPS = 200, MOST_ROUNDS = 40, MOST_COMMS = 4096, COUNTED_FDS = 256 };

struct reached reached;

static struct end *ends[MOST_ENDS];
static size_t end_count;
static uint64_t aliases[MOST_COMMS];
static size_t alias_count;
static struct {
    unsigned fixtures;
    int descriptors;
    size_t mapped_bytes;
} before;

void world_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

/* The daemon remembers spent ids, which the next input needs again. */
FAKE(uint64_t, comm_alias, uint64_t id, const uint8_t *secret)
{
    uint64_t alias = __real_comm_alias(id, secret);
    CHECK(alias_count < MOST_COMMS);
    if (!alias_count || aliases[alias_count - 1] != alias)
        aliases[alias_count++] = alias;
    return alias;
}

/* A notification that fits in no frame would hold up all behind it for ever. */
FAKE(int, frame_send_packed, int socket, const void *data, size_t size, const int *fds, size_t fd_count)
{
    CHECK(size <= LIMIT_FRAME_BYTES);
    return __real_frame_send_packed(socket, data, size, fds, fd_count);
}

FAKE(int, frame_send, int socket, const ProtobufCMessage *message, const int *fds, size_t fd_count)
{
    CHECK(protobuf_c_message_get_packed_size(message) <= LIMIT_FRAME_BYTES);
    return __real_frame_send(socket, message, fds, fd_count);
}

void end_open(struct end *end, int fd, const enum mood *mood, void (*ready)(struct end *end))
{
    CHECK(!end->open && end_count < MOST_ENDS);
    *end = (struct end){true, fd, mood, ready};
    ends[end_count++] = end;
}

void end_close(struct end *end)
{
    for (size_t at = 0; end->open; at++) {
        if (ends[at] == end) {
            ends[at] = ends[--end_count];
            end->open = false;
            close(end->fd);
        }
    }
}

static bool ends_serve(void)
{
    struct pollfd polled[MOST_ENDS];
    struct end *listed[MOST_ENDS];
    size_t count = 0;
    for (size_t at = 0; at < end_count; at++) {
        listed[count] = ends[at];
        polled[count] = (struct pollfd){.fd = ends[at]->fd, .events = POLLIN};
        count += *ends[at]->mood != MOOD_DEAF;
    }
    bool any = poll(polled, count, 0) > 0;
    for (size_t at = 0; at < count; at++) {
        if (polled[at].revents && listed[at]->open) {
            bool paused = script_pause(*listed[at]->mood != MOOD_FICKLE);
            listed[at]->ready(listed[at]);
            script_pause(paused);
        }
    }
    return any;
}

static void daemon_run(void)
{
    event_base_loop(node.events, EVLOOP_NONBLOCK);
    do {
        threads_run();
        event_base_loop(node.events, EVLOOP_NONBLOCK);
    } while (threads_are_new());
}

void world_settle(void)
{
    int round = 0;
    do
        daemon_run();
    while (ends_serve() && ++round < MOST_ROUNDS);
}

void time_pass(void)
{
    static const int milliseconds[] = {1, 6, 60, 260, 510, 2100, 5100, 31000};
    fakes.now_ns += milliseconds[script_below(COUNT(milliseconds))] * NS_PER_MS;
}

/* A step's number is fixed, so more can be added without changing what a corpus means. */
void world_play(void (*const steps[])(void), size_t count)
{
    for (int played = 0; played < MOST_STEPS && !script_is_over(); played++) {
        uint8_t choice = script_byte();
        if (choice % 64 < count)
            steps[choice % 64]();
        if (choice % 64 < count && choice < 0xc0)
            world_settle();
    }
    world_settle();
}

static int descriptors_count(void)
{
    struct pollfd polled[COUNTED_FDS];
    int count = 0;
    for (int fd = 0; fd < COUNTED_FDS; fd++)
        polled[fd] = (struct pollfd){.fd = fd};
    poll(polled, COUNTED_FDS, 0);
    for (int fd = 0; fd < COUNTED_FDS; fd++)
        count += polled[fd].revents != POLLNVAL;
    return count;
}

static void log_drop(bool warning, const char *text)
{
    (void)warning, (void)text;
}

/* Users' limits are low enough for a script to meet. */
static void daemon_start(void)
{
    static const char *const settings[][2] = {
        {"NCCL_CONF_FILE", "/dev/null"},    {"NCCL_DEBUG", "WARN"},           {"FERRY_PROGRESS_THREADS", "1"},
        {"FERRY_USER_CONNECTIONS", "2"},    {"FERRY_USER_DESCRIPTORS", "24"}, {"FERRY_USER_MAPPINGS", "8"},
        {"FERRY_USER_PINNED_BYTES", "16M"}, {"FERRY_USER_QUEUES", "4"},       {"FERRY_USER_RANKS", "8"},
        {"FERRY_USER_REGISTRATIONS", "16"},
    };
    if (!getenv("NCCL_DEBUG"))
        log_divert(log_drop);
    for (size_t at = 0; at < COUNT(settings); at++)
        setenv(settings[at][0], settings[at][1], true);
    signal(SIGPIPE, SIG_IGN);
    node = (struct node){.events = event_base_new(), .identity = 1, .host = "here", .port = SYSTEM_PORT};
    accounts_start();
    control_defer_start();
    events_install();
    lifetime_start();
}

void world_start(const uint8_t *data, size_t size)
{
    fakes.now_ns = 1000 * NS_PER_MS;
    if (!node.events)
        daemon_start();
    script_start(data, size);
    node.system = script_below(2);
    before.fixtures = fakes.fixtures;
    before.descriptors = descriptors_count();
    before.mapped_bytes = fakes.mapped_bytes;
}

/* Queues and links outlive their ranks until the other end has read all, which the script's end may never do.
 */
static bool links_remain(void)
{
    for (size_t at = 0; at < alias_count; at++)
        if (comm_find(aliases[at]) && rma_serves(comm_find(aliases[at])))
            return true;
    const struct user *user;
    STAILQ_FOREACH (user, &users, link)
        if (user->usage[RESOURCE_DESCRIPTORS].used)
            return true;
    return false;
}

static void daemon_wind_down(void)
{
    for (int round = 0;
         round < 200 && (round < 2 || !LIST_EMPTY(&clients) || peer_stats.open || links_remain()); round++) {
        daemon_run();
        fakes.now_ns += 11000 * NS_PER_MS;
    }
}

static void comms_forget(void)
{
    while (alias_count) {
        struct comm *comm = comm_find(aliases[--alias_count]);
        if (comm) {
            CHECK(!comm->present && !comm->bootstrap_root && !comm->root_client);
            comm_free(comm);
        }
    }
}

void world_end(void)
{
    CHECK(!end_count);
    daemon_wind_down();
    CHECK(LIST_EMPTY(&clients) && TAILQ_EMPTY(&local_ranks) && TAILQ_EMPTY(&comms) && !peer_stats.open);
    comms_forget();
    daemon_wind_down();
    const struct user *user;
    STAILQ_FOREACH (user, &users, link)
        for (size_t resource = 0; resource < COUNT(user->usage); resource++)
            CHECK(!user->usage[resource].used);
    CHECK(fakes.mapped_bytes == before.mapped_bytes);
    CHECK(fakes.fixtures != before.fixtures || descriptors_count() == before.descriptors);
    script_end();
}
