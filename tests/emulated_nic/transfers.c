/* Takes each transfer of an emulated NIC through its arrival, its landing and its completion. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"
#include "tests/emulated_nic/device.h"

enum {
    CONTROL_BYTES = 256, /* a payload of this size may be a header, and is always moved */
    MAX_FILES = 1024,
};

enum { STAGE_ARRIVE, STAGE_LAND, STAGE_COMPLETE, STAGES };

bool copies_payloads;
const char *payload_log;

struct emulated_comm {
    struct watch timer;
    LIST_HEAD(, emulated_link) active;
};

/* Like a queue pair, it takes transfers in order, once a message has gone to the other end and back. */
struct emulated_link {
    LIST_ENTRY(emulated_link) entry; /* while it has transfers */
    struct net_link *net;
    enum { LINK_NEW, LINK_OFFERED, LINK_READY, LINK_FAILED } state;
    struct peer_file nics;
    struct table files; /* by inode */
    /* The next transfer for each stage, or NULL. The time for that stage is in its first scratch word. */
    struct net_transfer *next[STAGES], *last;
};

static void on_timer(struct watch *watch, uint32_t events)
{
    (void)events;
    must(read(watch->fd, &(uint64_t){0}, sizeof(uint64_t)) > 0 || errno == EAGAIN);
}

bool emulated_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason)
{
    (void)iface;
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (timer < 0) {
        snprintf(reason, LIMIT_REASON_BYTES, "the emulated NIC cannot make a timer: %m");
        return false;
    }
    struct emulated_comm *state = comm->state = must_alloc(sizeof *state);
    state->timer = (struct watch){.ready = on_timer, .fd = timer};
    worker_watch(comm->worker, &state->timer, EPOLLIN);
    return true;
}

void emulated_comm_close(struct net_comm *comm)
{
    struct emulated_comm *state = comm->state;
    worker_watch(comm->worker, &state->timer, 0);
    close(state->timer.fd);
    free(state);
}

/* Links. */

void emulated_link_open(struct net_link *net)
{
    struct emulated_link *link = net->state = must_alloc(sizeof *link);
    link->net = net;
}

static void files_clear(struct emulated_link *link)
{
    struct peer_file *file;
    TABLE_EACH (&link->files, file) {
        munmap(file->bytes, file->size);
        free(file);
    }
    table_free(&link->files);
}

void emulated_link_close(struct net_link *net)
{
    struct emulated_link *link = net->state;
    if (link->next[STAGE_COMPLETE])
        LIST_REMOVE(link, entry);
    if (link->nics.bytes)
        munmap(link->nics.bytes, link->nics.size);
    files_clear(link);
    free(link);
}

/* An offer has one byte, and its answer none. */
void emulated_on_message(struct net_link *net, const void *message, size_t size)
{
    struct emulated_link *link = net->state;
    if (size)
        net->events->send(net, message, 0);
    else if (link->state == LINK_OFFERED)
        link->state = LINK_READY;
}

static void link_fail(struct emulated_link *link, const char *what)
{
    link->state = LINK_FAILED;
    link->net->events->fail(link->net, "the emulated NIC cannot map %s: %m", what);
}

static struct emulated_rkey rkey_of(const struct remote_ref *ref)
{
    struct emulated_rkey rkey;
    memcpy(&rkey, ref->packed_rkey, sizeof rkey);
    return rkey;
}

/* Valid until the next call. NULL if the link has failed. */
static void *remote_map(struct emulated_link *link, const struct remote_ref *ref, uint32_t size)
{
    struct emulated_rkey rkey = rkey_of(ref);
    struct peer_file *file = table_find(&link->files, rkey.inode);
    if (file && ref->address + size <= file->size)
        return file->bytes + ref->address;
    if (file || link->files.count == MAX_FILES)
        files_clear(link);
    struct peer_file made;
    errno = ENOTSUP;
    if (!rkey.inode || !peer_file_map(&made, rkey.pid, rkey.fd, rkey.inode)) {
        link_fail(link, rkey.inode ? "a peer's memory" : "GPU memory");
        return NULL;
    }
    *(file = must_alloc(sizeof *file)) = made;
    must(table_add(&link->files, rkey.inode, file));
    return file->bytes + ref->address;
}

/* Transfers. */

static struct emulated_rkey target_of(const struct net_transfer *transfer)
{
    return rkey_of(transfer->size ? &transfer->remote : &transfer->signal);
}

/* The data of a read travels the other way. */
static struct emulated_nic *nic_of(const struct emulated_link *link, const struct net_transfer *transfer,
                                   bool sender)
{
    if (sender != (transfer->kind == TRANSFER_READ))
        return CONTAINER_OF(transfer->iface, struct emulated_iface, net)->nic;
    return &((struct emulated_nics *)link->nics.bytes)->list[target_of(transfer).nic];
}

void emulated_post(struct net_link *net, struct net_transfer *transfer)
{
    struct emulated_link *link = net->state;
    if (link->state == LINK_NEW) {
        link->state = LINK_OFFERED;
        net->events->send(net, "", 1);
        if (!peer_file_map(&link->nics, target_of(transfer).pid, target_of(transfer).nics_fd, 0))
            link_fail(link, "a peer's NICs");
    }
    if (link->state == LINK_FAILED)
        return;
    struct emulated_nic *from = nic_of(link, transfer, true);
    int64_t now = worker_now(net->comm->worker) + (transfer->kind == TRANSFER_READ ? from->latency : 0);
    transfer->scratch[0] = (uint64_t)model_send(from, now, transfer->size);
    transfer->next = NULL;
    if (link->next[STAGE_COMPLETE])
        link->last->next = transfer;
    else
        LIST_INSERT_HEAD(&((struct emulated_comm *)net->comm->state)->active, link, entry);
    link->last = transfer;
    for (int stage = 0; stage < STAGES; stage++)
        link->next[stage] = link->next[stage] ? link->next[stage] : transfer;
}

static void payload_move(struct emulated_link *link, const struct net_transfer *transfer)
{
    const struct peer_file *own = &CONTAINER_OF(transfer->region, struct emulated_region, net)->file;
    char *local = own->bytes ? own->bytes + transfer->local_address : transfer->local, *remote;
    uint64_t inode = rkey_of(&transfer->remote).inode;
    bool reads = transfer->kind == TRANSFER_READ;
    if (!local || !inode || !(remote = remote_map(link, &transfer->remote, transfer->size)))
        return;
    memcpy(reads ? local : remote, reads ? remote : local, transfer->size);
    FILE *log = payload_log ? fopen(payload_log, "ae") : NULL;
    if (log) {
        const struct peer_file *peers = table_find(&link->files, inode);
        fprintf(log, "from %zu to %zu\n", (reads ? peers : own)->size, (reads ? own : peers)->size);
        fclose(log);
    }
}

static void transfer_land(struct emulated_link *link, const struct net_transfer *transfer)
{
    if (transfer->kind == TRANSFER_VALUE)
        cpu_write_value(remote_map(link, &transfer->remote, transfer->size), transfer->value, transfer->size,
                        NO_MARK);
    else if (transfer->size && (copies_payloads || transfer->size <= CONTROL_BYTES))
        payload_move(link, transfer);
    if (!transfer->signal_op || link->state != LINK_READY)
        return;
    void *signal = remote_map(link, &transfer->signal, signal_bytes(transfer->signal_op));
    if (transfer->signal_op == SIGNAL_SET)
        cpu_set(signal, transfer->signal_value, transfer->mark_value);
    else
        cpu_add(signal, transfer->signal_value, NO_MARK);
}

/* When the stage's next transfer is due, or INT64_MAX if it has none. */
static int64_t stage_due(const struct emulated_link *link, int stage)
{
    const struct net_transfer *transfer = link->next[stage];
    return link->state == LINK_READY && transfer && (!stage || transfer != link->next[stage - 1])
               ? (int64_t)transfer->scratch[0]
               : INT64_MAX;
}

static void stage_run(struct emulated_link *link, int stage)
{
    struct net_transfer *transfer = link->next[stage];
    link->next[stage] = transfer->next;
    if (stage == STAGE_ARRIVE) {
        transfer->scratch[0] =
            (uint64_t)model_receive(nic_of(link, transfer, true), nic_of(link, transfer, false),
                                    (int64_t)transfer->scratch[0], transfer->size);
    } else if (stage == STAGE_LAND) {
        transfer_land(link, transfer);
        if (transfer->kind != TRANSFER_READ)
            transfer->scratch[0] += (uint64_t)nic_of(link, transfer, true)->latency;
    } else {
        link->net->events->done(transfer);
        if (!transfer->next)
            LIST_REMOVE(link, entry);
    }
}

bool emulated_progress(struct net_comm *comm)
{
    struct emulated_comm *state = comm->state;
    int64_t now = worker_now(comm->worker);
    bool worked = false;
    for (struct emulated_link *link = LIST_FIRST(&state->active), *next; link; link = next) {
        next = LIST_NEXT(link, entry);
        for (int stage = 0; stage < STAGES; stage++)
            for (; stage_due(link, stage) <= now; worked = true)
                stage_run(link, stage);
    }
    return worked;
}

bool emulated_arm(struct net_comm *comm)
{
    const struct emulated_comm *state = comm->state;
    const struct emulated_link *link;
    int64_t due = INT64_MAX;
    LIST_FOREACH (link, &state->active, entry)
        for (int stage = 0; stage < STAGES; stage++)
            due = MIN(due, stage_due(link, stage));
    if (due != INT64_MAX)
        timerfd_settime(state->timer.fd, TFD_TIMER_ABSTIME,
                        &(struct itimerspec){.it_value = {due / 1000000000, due % 1000000000}}, NULL);
    return true;
}
