/* Descriptors that are slow to close, and memory that is slow to pin, hold up only the client that sent them.
 */
#include "tests/guards/bystander.h"

#include "tests/gated/transport.h"
#include "tests/guards/requests.h"
#include "tests/rma/rma_rank.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/socket.h>

TestSuite(blocking_queue, .timeout = TEST_SECONDS, .init = guards_open);

/* The test's own, which accepts nobody and outlives the faulty client. */
static int listener, port;

/* Its last close waits for bytes that are never read. */
static int lingering_socket_make(void)
{
    static char bytes[65536];
    struct sockaddr_in name = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){sizeof bytes}, sizeof(int)));
    CHECK(!connect(fd, (struct sockaddr *)&name, sizeof name));
    while (send(fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ;
    CHECK(
        !setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 2 * TEST_SECONDS}, sizeof(struct linger)));
    return fd;
}

/* The daemon is stopped meanwhile, so that the last close is its own. */
static void lingering_socket_send(int socket, const Ferry__Request *request, size_t copies)
{
    uint8_t bytes[256] = {0xff};
    size_t size = request ? ferry__request__pack(request, bytes) : 1;
    int fd = lingering_socket_make();
    packet_send(socket, bytes, size, fd, copies);
    CHECK(!close(fd));
}

/* Another client's descriptor is closed, though it too goes through a blocking queue. */
static void closing_check(void)
{
    int socket = wire_hello(NULL), ends[2];
    CHECK(!pipe2(ends, O_NONBLOCK));
    wire_send(socket, REQUEST(RELEASE_SEGMENT, release_segment, 1), ends[1]);
    CHECK(!close(ends[1]));
    CHECK_EVENTUALLY(read(ends[0], &(char){0}, 1) == 0, SOON);
}

enum { SPARE, SEGMENT, SHARE, MALFORMED, TOO_MANY, QUEUED, LINE, CLOSED_LINE, WAYS };

static void ways_try(struct rank *rank)
{
    (void)rank;
    int sockets[WAYS];
    for (int way = 0; way < WAYS; way++)
        sockets[way] = wire_joined();
    int line = line_ask(sockets[LINE], 1), closed_line = line_ask(sockets[CLOSED_LINE], 1);
    Ferry__Segment segment = FERRY__SEGMENT__INIT;
    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    Ferry__Leave leave = FERRY__LEAVE__INIT;
    segment.has_descriptor = true;
    share.member_id = leave.member_id = 1;

    daemon_stop(bystander_daemon(0));
    lingering_socket_send(sockets[SPARE], REQUEST(RELEASE_SEGMENT, release_segment, 1), 1);
    lingering_socket_send(sockets[SEGMENT], REQUEST(SEGMENT, segment, &segment), 1);
    wire_send(sockets[SEGMENT], REQUEST(RELEASE_SEGMENT, release_segment, 0), -1);
    lingering_socket_send(sockets[SHARE], REQUEST(ALLGATHER, allgather, &share), 1);
    wire_send(sockets[SHARE], REQUEST(LEAVE, leave, &leave), -1);
    lingering_socket_send(sockets[MALFORMED], NULL, 1);
    lingering_socket_send(sockets[TOO_MANY], REQUEST(RELEASE_SEGMENT, release_segment, 1),
                          LIMIT_FRAME_FDS + 1);
    wire_send(sockets[QUEUED], REQUEST(FD_ACK, fd_ack, 1), -1);
    lingering_socket_send(sockets[QUEUED], REQUEST(RELEASE_SEGMENT, release_segment, 1), 1);
    lingering_socket_send(line, NULL, 1);
    lingering_socket_send(closed_line, NULL, 1);
    wire_send(sockets[CLOSED_LINE], REQUEST(LEAVE, leave, &leave), -1);
    CHECK(!kill(bystander_daemon(0), SIGCONT));

    wire_expect(sockets[SHARE], FERRY__NOTIFICATION__BODY_LEFT);
    wire_expect_end(sockets[MALFORMED], "not a request");
    wire_expect_end(sockets[TOO_MANY], "more than 8 descriptors");
    wire_expect_end(sockets[QUEUED], "not sent");
    wire_expect(sockets[CLOSED_LINE], FERRY__NOTIFICATION__BODY_LEFT);
    requests_settle(sockets[SEGMENT]);
    closing_check();
    bystander_check();
}

static void lingering_sockets_run(void (*body)(struct rank *rank))
{
    listener = port_reserve(&port);
    CHECK(!setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &(int){4096}, sizeof(int)) && !listen(listener, 64));
    bystander_beside(&(struct job_options){.ranks = 1, .nodes = 1, .body = body});
}

Test(blocking_queue, lingering_sockets_stall_nobody_however_they_come)
{
    lingering_sockets_run(ways_try);
}

static void refused_try(struct rank *rank)
{
    (void)rank;
    for (int count = 1; count < LIMIT_PROCESS_CONNECTIONS; count++)
        wire_open();
    wire_hello(NULL);
    daemon_stop(bystander_daemon(0));
    int socket = wire_open();
    lingering_socket_send(socket, NULL, 1);
    CHECK(!kill(bystander_daemon(0), SIGCONT));
    wire_expect_end(socket, "at most 256 connections");
    bystander_check();
}

Test(blocking_queue, nor_in_a_connection_that_is_refused)
{
    lingering_sockets_run(refused_try);
}

static void full_try(struct rank *rank)
{
    (void)rank;
    uint64_t node;
    struct rlimit limit;
    pid_t daemon = bystander_daemon(0);
    int socket = wire_hello(&node), other = wire_hello(NULL);
    Ferry__Join join = wire_join(node);
    daemon_stop(daemon);
    CHECK(!prlimit(daemon, RLIMIT_NOFILE, NULL, &limit));
    CHECK(!prlimit(daemon, RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}, NULL));
    lingering_socket_send(socket, REQUEST(JOIN, join, &join), 1);
    CHECK(!kill(daemon, SIGCONT));
    CHECK_CONTAINS(wire_expect(socket, FERRY__NOTIFICATION__BODY_REFUSAL)->refusal->text, "RLIMIT_NOFILE");
    requests_settle(other);
    CHECK(!prlimit(daemon, RLIMIT_NOFILE, &limit, NULL));
    bystander_check();
}

Test(blocking_queue, nor_when_the_daemon_has_no_room_for_them)
{
    lingering_sockets_run(full_try);
}

/* Pinning, with daemons whose TCP transport pins behind a gate. */

static void gated_daemons_start(void)
{
    struct path program = build_path("helpers/gated-ferryd");
    for (int node = 0; node < 2; node++) {
        node_enter(node);
        struct command command = command_run((const char *const[]){program.text, "--detach", NULL});
        CHECKF(command.status == 0, "the daemon failed: %s", command.err);
        command_free(&command);
    }
}

static void *pinning_run(void *argument)
{
    static struct area area;
    area_make(&area, MEMORY_HOST, GATED_BYTES, 1);
    bytes_fill(area.bytes, area.size, 1);
    area_add(argument, &area, KEY_DATA);
    return NULL;
}

static void arrivals_await(int gate, off_t count)
{
    CHECK_EVENTUALLY(lseek(gate, 0, SEEK_END) == count, SOON);
}

static int gate_shut(void)
{
    int gate = open(sandbox_path("gate").text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(gate >= 0 && !flock(gate, LOCK_EX));
    return gate;
}

static void pins_wait(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    pthread_t thread;
    bool keeps_gate = rank->index == 0;
    int gate = -1;
    if (keeps_gate) {
        gate = gate_shut();
        CHECK(!pthread_create(&thread, NULL, pinning_run, self));
        arrivals_await(gate, 1);
        bystander_check();
        CHECK_EQ(pthread_tryjoin_np(thread, NULL), EBUSY);
        CHECK(!flock(gate, LOCK_UN) && !pthread_join(thread, NULL));
    }
    rank_barrier(rank);
    if (rank->index == 1) {
        area_make(&area, MEMORY_HOST, MIB, 1);
        area_add(self, &area, KEY_DATA);
        writer_post(&self->writer, get_of(0, 0, 0, MIB));
        CHECK_EQ(writer_settle(&self->writer), 0);
        bytes_check(area.bytes, MIB, 1);
    }
    rank_barrier(rank);
    if (keeps_gate) {
        CHECK(!flock(gate, LOCK_EX));
        net_key_remove(self->member, KEY_DATA);
        arrivals_await(gate, 2);
        bystander_check();
    }
    rma_rank_finish(self);
}

Test(blocking_queue, pinning_and_unpinning_stall_nobody)
{
    gated_daemons_start();
    bystander_beside(&(struct job_options){.ranks = 2, .nodes = 2, .body = pins_wait});
}

static void pinner_die(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    int gate = rank->index == 1 ? gate_shut() : -1;
    rank_barrier(rank);
    if (gate < 0) {
        pinning_run(self);
        FAIL("the memory was pinned while the gate was shut");
    }
    arrivals_await(gate, 1);
    job_kill(rank->job, 0);
    CHECK_EQ(remote_await(self->member, 0), REMOTE_DIED);
    bystander_check();
    rma_rank_close(self, true);
}

Test(blocking_queue, a_rank_that_dies_while_its_memory_is_pinned_is_reported_at_once)
{
    gated_daemons_start();
    bystander_beside(&(struct job_options){.ranks = 2, .nodes = 2, .body = pinner_die});
}
