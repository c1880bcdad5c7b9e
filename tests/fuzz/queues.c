/* A rank's network: its keys, with guard bytes around them, its queues and its doorbell. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "ipc/bounce.h"
#include "ipc/transports.h"
#include "tests/fuzz/ranks.h"

/* One file holds a rank's three segments: two small ones, and then the bounce buffers with a page to spare.
 */
enum {
    SEGMENT_BYTES = 8192,
    BOUNCE_START = 2 * SEGMENT_BYTES + 64,
    TAIL_START = BOUNCE_START + BOUNCE_BYTES,
    MEMORY_BYTES = 2 * SEGMENT_BYTES + BOUNCE_BYTES + 4096,
    SEGMENTS = 3,
    GUARD = 0xa5,
};

static const struct key {
    uint32_t key;
    enum memory_kind kind;
    uint64_t address, size;
} keys[] = {
    {KEY_FIRST_FREE, MEMORY_HOST, 2048, 1024},
    {KEY_FIRST_FREE + 1, MEMORY_HOST, 4099, 512},
    {KEY_FIRST_FREE + 2, MEMORY_HOST, SEGMENT_BYTES - 60, 4097},
    {KEY_FIRST_FREE + 3, MEMORY_BOUNCED, 0, (1 << 20) + 8},
    {KEY_FIRST_FREE + 4, MEMORY_DMABUF, 0, 256},
    {KEY_ARENA, MEMORY_HOST, 64, 256},
    {KEY_BOUNCE, MEMORY_HOST, BOUNCE_START, BOUNCE_BYTES},
};

uint32_t tcp_stripes;
bool pinning;

/* The value may be followed by other fields of the call. */
#define CALL_OF(rank, which, field, ...)                                                                     \
    REQUEST(NETWORK, network,                                                                                \
            MESSAGE(NetworkCall, network_call, .member_id = (rank)->member, .call = 1,                       \
                    .body_case = FERRY__NETWORK_CALL__BODY_##which, .field = __VA_ARGS__))
#define CALL(rank, which, field, value, fd)                                                                  \
    request_send((rank)->process, CALL_OF(rank, which, field, (value)), fd)

/* Memory. */

static uint64_t serial_of(const struct rank *rank, unsigned segment)
{
    return rank->member * SEGMENTS + segment;
}

static void segments_send(struct rank *rank)
{
    static uint8_t guards[BOUNCE_START];
    memset(guards, GUARD, sizeof guards);
    rank->memory = memfd_make(MEMORY_BYTES);
    CHECK(pwrite(rank->memory, guards, BOUNCE_START, 0) > 0 &&
          pwrite(rank->memory, guards, MEMORY_BYTES - TAIL_START, TAIL_START) > 0);
    for (unsigned at = 0; at < SEGMENTS; at++) {
        Ferry__Segment *segment = MESSAGE(
            Segment, segment, .serial = serial_of(rank, at), .has_descriptor = true, .has_offset = true,
            .offset = at * SEGMENT_BYTES, .size = at < 2 ? SEGMENT_BYTES : MEMORY_BYTES - 2 * SEGMENT_BYTES);
        request_send(rank->process, REQUEST(SEGMENT, segment, segment), rank->memory);
    }
}

static void key_send(const struct rank *rank, const struct key *key)
{
    uint64_t serials[SEGMENTS] = {serial_of(rank, 0), serial_of(rank, 1), serial_of(rank, 2)};
    CALL(rank, KEY_ADD, key_add,
         MESSAGE(KeyAdd, key_add, .key = key->key, .kind = key->kind, .address = key->address,
                 .size = key->size, .n_serials = key->kind == MEMORY_BOUNCED ? 0 : SEGMENTS,
                 .serials = serials),
         -1);
}

static bool guards_stand(const uint8_t *bytes, size_t size)
{
    return bytes[0] == GUARD && memcmp(bytes, bytes + 1, size - 1) == 0;
}

void rank_check_memory(const struct rank *rank, bool untouched)
{
    static uint8_t bytes[BOUNCE_START];
    if (!rank->memory)
        return;
    CHECK(pread(rank->memory, bytes, sizeof bytes, 0) == sizeof bytes);
    for (const struct key *key = keys; !untouched && key < keys + COUNT(keys); key++)
        if (key->kind == MEMORY_HOST && key->key != KEY_BOUNCE)
            memset(bytes + key->address, GUARD, key->size);
    CHECK(guards_stand(bytes, sizeof bytes));
    CHECK(pread(rank->memory, bytes, sizeof bytes, TAIL_START) == MEMORY_BYTES - TAIL_START);
    CHECK(guards_stand(bytes, MEMORY_BYTES - TAIL_START));
}

/* The doorbell socket. */

static void on_bounce_cmd(struct end *line)
{
    struct bounce_cmd cmd;
    ssize_t size;
    while ((size = recv(line->fd, &cmd, sizeof cmd, 0)) > 0) {
        CHECK(size == sizeof cmd && cmd.slot < BOUNCE_SLOTS && cmd.op <= BOUNCE_ADD);
        reached.orders |= 1u << cmd.op;
        cmd.done = true;
        script_scribble(&cmd, sizeof cmd);
        if (*line->mood != MOOD_SILENT)
            send(line->fd, &cmd, sizeof cmd, 0);
    }
    if (!size || errno != EAGAIN)
        end_close(line);
}

static void network_open(struct rank *rank)
{
    int pair[2];
    char stripes[32];
    snprintf(stripes, sizeof stripes, "FERRY_TCP_STRIPES=%u", tcp_stripes);
    char *settings[] = {stripes, "FERRY_TCP_STRIPE_BYTES=256"};
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, pair) == 0);
    end_close(&rank->line);
    end_open(&rank->line, pair[0], &rank->process->mood, on_bounce_cmd);
    CALL(rank, OPEN, open,
         MESSAGE(NetworkOpen, network_open,
                 .transports = 1 << TRANSPORT_LOCAL | 1 << TRANSPORT_TCP | pinning << TRANSPORT_VERBS,
                 .options =
                     MESSAGE(NicOptions, nic_options, .n_settings = COUNT(settings), .settings = settings)),
         pair[1]);
    close(pair[1]);
}

/* Queues. */

static void page_write(int queue, size_t offset, const void *bytes, size_t size)
{
    CHECK(!queue || pwrite(queue, bytes, size, (off_t)offset) == (ssize_t)size);
}

static void queue_drop(struct rank *rank, unsigned number)
{
    uint64_t completed;
    if (!rank->queues[number])
        return;
    CHECK(pread(rank->queues[number], &completed, sizeof completed, offsetof(struct queue_page, completed)) >
          0);
    reached.descriptors +=
        completed == rank->tickets[number] ? (uint16_t)(completed - rank->first_tickets[number]) : 0;
    close(rank->queues[number]);
}

/* A queue that an earlier daemon served may stand at any ticket. */
static void queue_open(struct rank *rank, unsigned number, uint64_t ticket)
{
    queue_drop(rank, number);
    int queue = rank->queues[number] = memfd_make(QUEUE_BYTES);
    rank->tickets[number] = rank->first_tickets[number] = ticket;
    page_write(queue, offsetof(struct queue_page, version), &(uint32_t){QUEUE_VERSION}, sizeof(uint32_t));
    page_write(queue, offsetof(struct queue_page, completed), &ticket, sizeof ticket);
    page_write(queue, offsetof(struct queue_page, taken), &ticket, sizeof ticket);
    if (script_dares())
        page_write(queue, script_below(offsetof(struct queue_page, slots)), &(uint8_t){0xff}, 1);
}

static void queue_send(const struct rank *rank, unsigned number)
{
    CALL(rank, QUEUE_OPEN, queue_open, MESSAGE(QueueOpen, queue_open, .number = number, .polled = number),
         rank->queues[number]);
}

void rank_equip(struct rank *rank)
{
    if (rank->memory)
        return;
    bool paused = script_pause(true);
    network_open(rank);
    segments_send(rank);
    for (size_t at = COUNT(keys); at-- > 0;)
        key_send(rank, &keys[at]);
    for (unsigned number = 0; number < RANK_QUEUES; number++) {
        queue_open(rank, number, 0);
        queue_send(rank, number);
    }
    script_pause(paused);
}

void rank_unequip(struct rank *rank)
{
    end_close(&rank->line);
    for (unsigned number = 0; number < RANK_QUEUES; number++)
        queue_drop(rank, number);
    if (rank->memory)
        close(rank->memory);
}

static const struct key *key_pick(void)
{
    return &keys[script_below(COUNT(keys))];
}

/* Counted from the key's start, or from where `size` bytes would just fit. */
static uint64_t offset_pick(const struct key *key, uint64_t size)
{
    uint64_t base = script_below(2) ? key->size - size : 0;
    return base + script_number();
}

static struct wqe wqe_pick(const struct rank *rank)
{
    struct wqe wqe = {.op = WQE_PUT + script_below(4)};
    wqe.peer = script_below(rank->ranks);
    wqe.size = script_number();
    const struct key *near = key_pick(), *far = key_pick();
    wqe.local_key = near->key;
    wqe.remote_key = far->key;
    wqe.local_offset = offset_pick(near, wqe.size);
    wqe.remote_offset = offset_pick(far, wqe.size);
    if (script_below(2)) {
        const struct key *signal = key_pick();
        wqe.signal_key = signal->key;
        wqe.signal_offset = offset_pick(signal, 8);
        wqe.signal_add = 0x0101010101010101;
    }
    return wqe;
}

static void descriptors_post(struct rank *rank, unsigned count)
{
    unsigned number = script_below(RANK_QUEUES);
    struct wqe wqe = wqe_pick(rank);
    script_scribble(&wqe, offsetof(struct wqe, stamp));
    for (count = wqe.size > SEGMENT_BYTES ? 1 : count; count; count--) {
        uint64_t ticket = rank->tickets[number]++;
        wqe.stamp = QUEUE_STAMP(ticket);
        page_write(rank->queues[number],
                   offsetof(struct queue_page, slots) + ticket % QUEUE_SLOTS * sizeof wqe, &wqe, sizeof wqe);
    }
}

/* Steps. */

void fake_rank_equip(void)
{
    rank_equip(fake_rank_pick());
}

void fake_rank_probe(void)
{
    const struct rank *rank = fake_rank_pick();
    CALL(rank, PROBE, probe, MESSAGE(NicOptions, nic_options, .traffic_class = -1), -1);
}

void fake_rank_network_open(void)
{
    network_open(fake_rank_pick());
}

void fake_rank_network_change(void)
{
    const struct rank *rank = fake_rank_pick();
    unsigned what = script_below(8), which = script_byte();
    bool paused = script_pause(true);
    if (what < 4)
        CALL(rank, KEY_REMOVE, key_remove, keys[which % COUNT(keys)].key, -1);
    else if (what < 6)
        CALL(rank, QUEUE_CLOSE, queue_close, which % RANK_QUEUES, -1);
    else if (what == 6)
        CALL(rank, CLOSE, close, which % 2, -1);
    else
        CALL(rank, RESUMED, resumed, true, -1);
    script_pause(paused);
}

void fake_rank_fence(void)
{
    const struct rank *rank = fake_rank_pick();
    uint64_t word = failure_pick(rank->ranks);
    request_send(rank->process,
                 CALL_OF(rank, REVOKE, revoke, word, .details = word & 1 ? "ranks disagree" : NULL), -1);
}

void fake_rank_queue_open(void)
{
    struct rank *rank = fake_rank_pick();
    unsigned number = script_below(RANK_QUEUES);
    queue_open(rank, number, 0);
    queue_send(rank, number);
}

void fake_rank_queue_restore(void)
{
    struct rank *rank = fake_rank_pick();
    unsigned number = script_below(RANK_QUEUES);
    queue_open(rank, number, script_number());
    bool paused = script_pause(true);
    CALL(rank, QUEUE_CLOSE, queue_close, number, -1);
    queue_send(rank, number);
    script_pause(paused);
}

void fake_rank_key_add(void)
{
    const struct rank *rank = fake_rank_pick();
    key_send(rank, key_pick());
}

/* Unchanged, so that the guards stay where they are. */
void fake_rank_key_restore(void)
{
    const struct rank *rank = fake_rank_pick();
    const struct key *key = key_pick();
    bool paused = script_pause(true);
    key_send(rank, key);
    script_pause(paused);
}

void fake_rank_post(void)
{
    descriptors_post(fake_rank_pick(), 1);
}

/* Up to more than the ring holds. */
void fake_rank_post_many(void)
{
    struct rank *rank = fake_rank_pick();
    descriptors_post(rank, (unsigned)(script_number() % (QUEUE_SLOTS + 16)));
}

/* Overwrites a word of the page's head, or moves the writer's ticket. */
void fake_rank_index(void)
{
    struct rank *rank = fake_rank_pick();
    unsigned number = script_below(RANK_QUEUES), word = script_below(20);
    uint64_t value = script_number();
    if (word < offsetof(struct queue_page, slots) / sizeof value)
        page_write(rank->queues[number], word * sizeof value, &value, sizeof value);
    else
        rank->tickets[number] += value;
}

/* A doorbell, a reply to no command, or the end of the socket. */
void fake_rank_order(void)
{
    struct rank *rank = fake_rank_pick();
    struct bounce_cmd orders[2] = {{.slot = script_byte(), .done = true}};
    size_t size = script_dares() ? script_below(sizeof orders) : sizeof *orders;
    if (rank->line.open && size)
        send(rank->line.fd, orders, size, 0);
    else
        end_close(&rank->line);
}
