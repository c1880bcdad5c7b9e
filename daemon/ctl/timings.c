/* Gathers the nodes' timings by device, communicator and link. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"
#include "daemon/ctl/slow.h"
#include "ipc/hash.h"

static const double SLICE_US = TIMING_SLICE_NS / 1e3;

void *array_new(size_t count, size_t size)
{
    void *array = calloc(count + 1, size);
    if (!array)
        die("out of memory");
    return array;
}

static void *entry_add(struct table *table, uint64_t key, size_t size)
{
    void *entry = calloc(1, size);
    if (!entry || !table_add(table, key, entry))
        die("out of memory");
    return entry;
}

static int double_compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double quantile(double *values, size_t count, double fraction)
{
    qsort(values, count, sizeof *values, double_compare);
    return values[(size_t)((double)(count - 1) * fraction)];
}

double slices_mean(const double *slices)
{
    double sum = 0;
    for (int slice = 0; slice < TIMING_SLICES; slice++)
        sum += slices[slice];
    return sum / TIMING_SLICES;
}

static struct timed_comm *comm_root(struct timed_comm *comm)
{
    while (comm->parent) {
        comm->parent = comm->parent->parent ? comm->parent->parent : comm->parent;
        comm = comm->parent;
    }
    return comm;
}

void cause_offer(struct timed_comm *comm, struct slow_cause cause)
{
    struct timed_comm *root = comm_root(comm);
    if (cause.share > root->cause.share)
        root->cause = cause;
}

const struct slow_cause *cause_find(const struct timings *timings, uint64_t id)
{
    struct timed_comm *comm = table_find(&timings->comms, id);
    return comm && comm_root(comm)->cause.verdict != VERDICT_HEALTHY ? &comm_root(comm)->cause : NULL;
}

static void comms_join(struct timed_comm *one, struct timed_comm *other)
{
    one = comm_root(one);
    other = comm_root(other);
    if (one == other)
        return;
    other->parent = one;
    cause_offer(one, other->cause);
}

static void device_name(struct timed_device *device, uint64_t comm, uint32_t rank, uint32_t size)
{
    if (size <= device->size)
        return;
    device->comm = comm;
    device->rank = rank;
    device->size = size;
}

static void member_add(struct timings *timings, struct timed_device *device, const Ferry__CommTimes *times)
{
    struct timed_comm *comm = table_find(&timings->comms, times->comm);

    if (times->n_inside != TIMING_SLICES || times->size > LIMIT_RANKS)
        return;
    if (!comm) {
        comm = entry_add(&timings->comms, times->comm, sizeof *comm);
        *comm = (struct timed_comm){.id = times->comm,
                                    .size = times->size,
                                    .members = array_new(times->size, sizeof(struct timed_member *))};
    }
    if (comm->count == comm->size)
        return;
    struct timed_member *member = comm->members[comm->count++] = &device->members[device->member_count++];
    *member = (struct timed_member){.device = device, .comm = comm, .rank = times->rank};
    for (int slice = 0; slice < TIMING_SLICES; slice++)
        device->outside[slice] -= member->inside[slice] = times->inside[slice] / SLICE_US;
    comm->has_collectives |= times->has_collectives;
    comm->has_transfers |= times->has_transfers;
    comms_join(device->members[0].comm, comm);
    device_name(device, comm->id, times->rank, times->size);
}

static void device_add(struct timings *timings, const Ferry__CommReport *piece,
                       const Ferry__DeviceTimes *times)
{
    struct timed_device *device = table_find(&timings->devices, times->id);

    if (!device) {
        device = entry_add(&timings->devices, times->id, sizeof *device);
        snprintf(device->host, sizeof device->host, "%s", piece->host ? piece->host : "");
        device->pid = times->pid;
        device->members = array_new(times->n_comms, sizeof *device->members);
        for (int slice = 0; slice < TIMING_SLICES; slice++)
            device->outside[slice] = 1;
        for (size_t at = 0; at < times->n_comms; at++)
            member_add(timings, device, times->comms[at]);
    }
    device_name(device, piece->id, times->rank, piece->size);
}

static struct timed_nic *nic_get(struct timings *timings, uint64_t key, const char *name)
{
    struct timed_nic *nic = table_find(&timings->nics, key);

    if (!nic) {
        nic = entry_add(&timings->nics, key, sizeof *nic);
        snprintf(nic->name, sizeof nic->name, "%s", name);
    }
    return nic;
}

struct timed_nic *receiver_find(struct timings *timings, const struct timed_link *link)
{
    struct timed_nic *nic = table_find(&link->comm->senders, link->to);
    return nic ? nic : nic_get(timings, hash_word(link->comm->id, link->to), "");
}

static void link_add(struct timings *timings, const char *host, const Ferry__LinkRate *rate)
{
    struct timed_comm *comm = table_find(&timings->comms, rate->comm);
    uint64_t key = (uint64_t)rate->from << 32 | rate->to;

    if (!comm || table_find(&comm->links, key) || rate->n_busy != TIMING_SLICES ||
        rate->n_bytes != TIMING_SLICES)
        return;
    struct timed_link *link = entry_add(&comm->links, key, sizeof *link);
    uint64_t name = hash_bytes(hash_bytes(0, host, strlen(host) + 1), rate->nic, strlen(rate->nic));
    struct timed_nic *nic = nic_get(timings, name, rate->nic);
    *link = (struct timed_link){
        .comm = comm, .nics = {nic}, .rank = rate->rank, .peer = rate->peer, .to = rate->to};
    if (!table_find(&comm->senders, rate->from) && !table_add(&comm->senders, rate->from, nic))
        die("out of memory");
    for (int slice = 0; slice < TIMING_SLICES; slice++) {
        link->total_busy += link->busy[slice] = rate->busy[slice] / SLICE_US;
        link->total_bytes += link->bytes[slice] = (double)rate->bytes[slice];
    }
    timings->link_count++;
}

void timings_add(struct timings *timings, const Ferry__CommReport *piece)
{
    for (size_t at = 0; at < piece->n_devices; at++)
        device_add(timings, piece, piece->devices[at]);
    for (size_t at = 0; at < piece->n_rates; at++)
        link_add(timings, piece->host ? piece->host : "", piece->rates[at]);
}

void timings_clear(struct timings *timings)
{
    struct timed_device *device;
    struct timed_comm *comm;
    struct timed_link *link;
    struct timed_nic *nic;

    TABLE_EACH (&timings->devices, device) {
        free(device->members);
        free(device);
    }
    TABLE_EACH (&timings->comms, comm) {
        TABLE_EACH (&comm->links, link)
            free(link);
        table_free(&comm->links);
        table_free(&comm->senders);
        free(comm->members);
        free(comm);
    }
    TABLE_EACH (&timings->nics, nic)
        free(nic);
    table_free(&timings->nics);
    table_free(&timings->devices);
    table_free(&timings->comms);
    timings->link_count = 0;
}
