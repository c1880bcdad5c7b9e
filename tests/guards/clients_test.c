/* A client that floods, stalls, never reads, scribbles or shrinks its memory harms only itself. */
#include "tests/guards/bystander.h"

#include "ipc/region_table.h"
#include "libclient/rpc/session.h"
#include "tests/guards/requests.h"
#include "tests/rma/rma_rank.h"
#include "tests/support/random.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>

TestSuite(clients, .timeout = TEST_SECONDS, .init = guards_open);

static void beside_run(int nodes, void (*body)(struct rank *rank))
{
    bystander_beside(&(struct job_options){.ranks = nodes, .nodes = nodes, .body = body});
}

/* Something that a thread does over and over. */
struct habit {
    void (*act)(void *argument);
    void *argument;
    pthread_t thread;
    atomic_uint count;
    atomic_bool ended;
};

static void *habit_run(void *argument)
{
    for (struct habit *habit = argument; !habit->ended; habit->count++)
        habit->act(habit->argument);
    return NULL;
}

static void habit_start(struct habit *habit, unsigned least)
{
    CHECK(!pthread_create(&habit->thread, NULL, habit_run, habit));
    CHECK_EVENTUALLY(habit->count >= least, 2 * SOON);
}

static void habit_end(struct habit *habit)
{
    habit->ended = true;
    CHECK(!pthread_join(habit->thread, NULL));
}

/* Collective: rank 0 checks, while the others carry on with what they were doing. */
static void bystander_check_once(struct rank *rank)
{
    rank_barrier(rank);
    if (rank->index == 0)
        bystander_check();
    rank_barrier(rank);
}

/* Floods. */

/* It never waits for a reply, and reads just enough to stay connected. */
static void requests_spew(void *argument)
{
    static uint64_t node, members;
    static int socket, page;
    if (!members) {
        socket = wire_hello(&node);
        page = memfd_marked(STATUS_PAGE_BYTES, 0);
    }
    Ferry__Join join = wire_join(node);
    Ferry__Leave leave = FERRY__LEAVE__INIT;
    Ferry__Query query = FERRY__QUERY__INIT;
    join.member_id = leave.member_id = ++members;
    query.subject = FERRY__QUERY__SUBJECT__BUFFERS;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    segment_send(socket, members, STATUS_PAGE_BYTES, page);
    wire_send(socket, REQUEST(QUERY, query, &query), page);
    wire_send(socket, REQUEST(RELEASE_SEGMENT, release_segment, members), -1);
    wire_send(socket, REQUEST(LEAVE, leave, &leave), -1);
    while (recv(socket, argument, 0, MSG_DONTWAIT | MSG_TRUNC) > 0)
        ;
}

static void requests_flood(struct rank *rank)
{
    struct habit habit = {.act = requests_spew};
    habit_start(&habit, 2 * LIMIT_IDLE_COMMS);
    bystander_check_once(rank);
    habit_end(&habit);
}

Test(clients, one_that_floods_requests)
{
    beside_run(1, requests_flood);
}

static void puts_spew(void *argument)
{
    struct rma_rank *self = argument;
    writer_post(&self->writer, put_of((int)(self->writer.tickets % 2), 0, 65536, 65536));
    send(self->member->network->doorbell, "", 1, MSG_DONTWAIT);
}

static void queue_flood(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    struct habit habit = {.act = puts_spew, .argument = self};
    habit_start(&habit, QUEUE_SLOTS);
    bystander_check_once(rank);
    habit_end(&habit);
    rma_rank_finish(self);
}

Test(clients, one_that_floods_its_queue_and_doorbell)
{
    beside_run(2, queue_flood);
}

static void silence_keep(struct rank *rank)
{
    int first = wire_open();
    for (int count = 2; count < LIMIT_PROCESS_CONNECTIONS; count++)
        wire_open();
    requests_settle(wire_hello(NULL));
    for (int count = 0; count < 100; count++)
        wire_expect_end(wire_open(), "a process may have at most 256 connections");
    bystander_check_once(rank);
    CHECK(recv(first, NULL, 0, MSG_DONTWAIT) < 0 && errno == EAGAIN);
}

Test(clients, one_that_keeps_connecting_and_says_nothing)
{
    beside_run(1, silence_keep);
}

static void descriptors_heap(struct rank *rank)
{
    enum { KERNELS_MOST = 253 };
    uint8_t bytes[16];
    size_t size = ferry__request__pack(REQUEST(RELEASE_SEGMENT, release_segment, 1), bytes);
    int socket = wire_hello(NULL), ends[2];
    CHECK(!pipe(ends));
    for (int count = 0; count < 200; count++)
        packet_send(socket, bytes, size, ends[1], LIMIT_FRAME_FDS);
    requests_settle(socket);
    for (size_t count = LIMIT_FRAME_FDS + 1; count <= KERNELS_MOST;
         count += KERNELS_MOST - LIMIT_FRAME_FDS - 1) {
        packet_send(socket = wire_hello(NULL), bytes, size, ends[1], count);
        wire_expect_end(socket, "a frame with more than 8 descriptors");
    }
    bystander_check_once(rank);
    CHECK(!close(ends[1]));
    CHECK_EQ(read(ends[0], bytes, 1), 0);
}

Test(clients, one_that_sends_too_many_descriptors)
{
    beside_run(1, descriptors_heap);
}

/* Stalls. A request is one packet, so a client can stop only between the parts of something larger. */

static void halves_send(void)
{
    uint64_t node;
    int socket = wire_hello(&node), page = memfd_marked(STATUS_PAGE_BYTES, 0);
    Ferry__Join join = wire_join(node);
    join.ranks = 2;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    segment_send(socket, 1, STATUS_PAGE_BYTES, page);
    requests_settle(socket);

    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.member_id = 1;
    wire_send(wire_joined(), REQUEST(ALLGATHER, allgather, &share), page);
}

/* Rank 1 is stopped while the daemon has orders out to it, and a descriptor of its own lacks its stamp. */
static void midway_stall(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_BOUNCED, 8 * MIB, 1);
    area_add(self, &area, KEY_DATA);
    halves_send();
    if (rank->index == 1)
        self->writer.page->slots[0] = put_of(0, 0, 0, MIB);
    rank_barrier(rank);
    if (rank->index == 0) {
        job_stop(rank->job, 1);
        writer_post(&self->writer, put_of(1, 0, 0, area.size));
        CHECK_EVENTUALLY(__atomic_load_n(&self->writer.page->taken, __ATOMIC_RELAXED) == 1, SOON);
        bystander_check();
        CHECK_EQ(__atomic_load_n(&self->writer.page->completed, __ATOMIC_RELAXED), 0);
        job_kill(rank->job, 1);
        CHECK_EQ(writer_settle(&self->writer), ESRCH);
        rma_rank_close(self, true);
        area_free(&area);
    } else {
        rank_barrier(rank);
    }
}

Test(clients, one_that_stalls_midway)
{
    beside_run(2, midway_stall);
}

static int queries_send(int socket, size_t count)
{
    Ferry__Query query = FERRY__QUERY__INIT;
    query.subject = FERRY__QUERY__SUBJECT__ACTIVITY;
    int result = 0;
    while (count-- && !result)
        result = frame_send(socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
    return result;
}

static void replies_ignore(struct rank *rank)
{
    enum { MOST_REPLY_BYTES = 512 };
    int socket = wire_joined();
    CHECK_EQ(queries_send(socket, LIMIT_CLIENT_UNREAD_BYTES / MOST_REPLY_BYTES), 0);
    bystander_check_once(rank);
    int result = queries_send(socket, LIMIT_CLIENT_UNREAD_BYTES / 32);
    CHECK(result == -EPIPE || result == -ECONNRESET);
    bystander_check_once(rank);
}

Test(clients, one_that_never_reads)
{
    beside_run(1, replies_ignore);
}

/* Shared memory. */

struct scribbler {
    struct rma_rank *self;
    struct random random;
    void *table;
};

static uint32_t key_draw(struct random *random)
{
    return random_below(random, 8) ? KEY_DATA : (uint32_t)random_below(random, KEY_SPARE);
}

/* Likely enough that the daemon takes some, which then change under it. */
static void slots_scribble(struct queue_page *page, struct random *random)
{
    for (uint64_t ticket = 0; ticket < 64; ticket++)
        page->slots[ticket] = (struct wqe){.op = (uint8_t)random_between(random, 1, 4),
                                           .peer = (uint32_t)random_below(random, 2),
                                           .local_key = key_draw(random),
                                           .remote_key = key_draw(random),
                                           .local_offset = random_size(random, 1, MIB),
                                           .remote_offset = random_size(random, 1, MIB),
                                           .size = random_size(random, 1, MIB),
                                           .stamp = QUEUE_STAMP(ticket)};
}

static void pages_scribble(void *argument)
{
    struct scribbler *scribbler = argument;
    struct random *random = &scribbler->random;
    struct writer writer;
    writer_open(&writer, scribbler->self->member, true);
    for (int round = 0; round < 20; round++) {
        slots_scribble(writer.page, random);
        queue_ring(writer.queue);
    }
    random_fill(random, writer.page, sizeof *writer.page);
    random_fill(random, member_status(scribbler->self->member), STATUS_PAGE_BYTES);
    random_fill(random, scribbler->self->bounce.bytes, 4096);
    random_fill(random, scribbler->table, 4096);
    uint64_t order[3] = {random_next(random), random_next(random), random_next(random)};
    send(scribbler->self->member->network->doorbell, order, sizeof order, MSG_DONTWAIT);
    queue_close(writer.queue);
}

static void reports_check(void)
{
    static const char *const subjects[] = {"comms", "queues", "buffers", "metrics"};
    for (size_t i = 0; i < sizeof subjects / sizeof *subjects; i++) {
        struct command command = ferryctl(subjects[i]);
        CHECKF(command.status == 0, "ferryctl %s gave %d: %s", subjects[i], command.status, command.err);
        command_free(&command);
    }
}

/* Gives the daemon a region table, and a region whose use counter it reads there. */
static void region_table_send(const struct member *member, int table)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    Ferry__Extent extent = FERRY__EXTENT__INIT;
    Ferry__Region region = FERRY__REGION__INIT;
    name.member_id = member->number;
    name.generation = 1;
    extent.kind = "";
    region.name = &name;
    region.extent = &extent;
    region.staged = "for the test";
    pthread_mutex_lock(&session.lock);
    CHECK(connection_send(member->connection, REQUEST(ENABLE_IMPORTS, enable_imports, member->number), &table,
                          1) &&
          connection_send(member->connection, REQUEST(ADD_REGION, add_region, &region), NULL, 0));
    pthread_mutex_unlock(&session.lock);
}

static void scribble(struct rank *rank)
{
    struct scribbler scribbler = {rma_rank_open(rank), random_open((uint64_t)rank->index), NULL};
    struct member *member = scribbler.self->member;
    struct area area;
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(scribbler.self, &area, KEY_DATA);
    int table = memfd_marked(REGION_TABLE_BYTES(1), 0);
    scribbler.table = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, table, 0);
    region_table_send(member, table);
    rank_barrier(rank);
    struct habit habit = {.act = pages_scribble, .argument = &scribbler};
    habit_start(&habit, 50);
    reports_check();
    bystander_check_once(rank);
    habit_end(&habit);
    rank_barrier(rank);
    job_kill(rank->job, rank->index);
}

Test(clients, one_that_scribbles_on_its_queue_and_other_pages)
{
    beside_run(2, scribble);
    json_t *jobs = ferryctl_json("history");
    CHECK(json_array_size(jobs));
    for (size_t at = 0; at < json_array_size(jobs); at++) {
        struct command command = ferryctl("trace", json_member_string(json_array_get(jobs, at), "job"));
        json_t *trace = json_loads(command.out, 0, NULL);
        CHECKF(command.status == 0 && trace, "ferryctl trace gave %d: %s", command.status, command.err);
        json_decref(trace);
        command_free(&command);
    }
    json_decref(jobs);
}

struct holes {
    struct queue_page *queue;
    int count;
};

/* Each memfd of this process, whoever made it: the status page, the queue and the memory under keys. The
 * queue's descriptor is closed, so its hole is made through the mapping. */
static void memfds_wreck(void *argument)
{
    struct holes *wrecked = argument;
    wrecked->count = !madvise(wrecked->queue, QUEUE_BYTES, MADV_REMOVE);
    for (int fd = 0; fd < 128; fd++) {
        int seals = fcntl(fd, F_GET_SEALS);
        if (seals < 0 || !(seals & F_SEAL_SHRINK))
            continue;
        CHECK(ftruncate(fd, 0) < 0 && errno == EPERM);
        wrecked->count += !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1L << 30);
    }
    clock_sleep(0.001);
}

static void puts_renew(void *argument)
{
    const struct rma_rank *self = argument;
    struct queue_page *page = self->writer.page;
    uint64_t *tickets = &((struct rma_rank *)argument)->writer.tickets;
    struct wqe put = put_of(!self->rank->index, 0, 0, MIB);
    if (__atomic_load_n(&page->taken, __ATOMIC_RELAXED) > *tickets)
        *tickets = page->taken;
    put.stamp = QUEUE_STAMP(*tickets);
    page->slots[*tickets % QUEUE_SLOTS] = put;
    send(self->member->network->doorbell, "", 1, MSG_DONTWAIT);
    clock_sleep(0.001);
}

static void shrink(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    struct holes wrecked = {.queue = self->writer.page};
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    struct habit puts = {.act = puts_renew, .argument = self},
                 holes = {.act = memfds_wreck, .argument = &wrecked};
    habit_start(&puts, 10);
    habit_start(&holes, 20);
    reports_check();
    bystander_check_once(rank);
    habit_end(&holes);
    habit_end(&puts);
    CHECKF(wrecked.count >= 5, "only %d memfds took a hole", wrecked.count);
    rank_barrier(rank);
    job_kill(rank->job, rank->index);
}

Test(clients, one_that_truncates_its_memory_and_punches_holes)
{
    beside_run(2, shrink);
}
