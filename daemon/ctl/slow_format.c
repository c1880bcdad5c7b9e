/* Puts the cause of a slow job into a communicator's diagnosis. */
#include <inttypes.h>
#include <stdio.h>

#include "daemon/ctl/ctl.h"
#include "daemon/ctl/slow.h"

static const struct timed_member *member_in(const struct timed_device *device, uint64_t comm)
{
    for (uint32_t at = 0; at < device->member_count; at++)
        if (device->members[at].comm->id == comm)
            return &device->members[at];
    return NULL;
}

/* Names the communicator too, if it is not `comm`. */
static void print_device(FILE *out, const struct timed_device *device, uint64_t comm)
{
    const struct timed_member *member = member_in(device, comm);

    fprintf(out, "rank %u", member ? member->rank : device->rank);
    if (!member)
        fprintf(out, " of communicator %016" PRIx64, device->comm);
    fprintf(out, " on node %s, pid %d", device->host, device->pid);
}

static void print_link(FILE *out, const struct slow_cause *cause, uint64_t comm)
{
    int decimals = cause->rate < 1e8;

    fprintf(out, "%s %s%s of ", cause->is_nic ? "the links of" : "a link from",
            cause->nic ? "NIC " : "the NIC", cause->nic ? cause->nic : "");
    print_device(out, cause->device, comm);
    if (cause->peer) {
        fprintf(out, ", to ");
        print_device(out, cause->peer, comm);
    }
    fprintf(out, ", %s slow: %.*f MB/s against %.*f on similar links, which costs %.1f%% of the time",
            cause->is_nic ? "are" : "is", decimals, cause->rate / 1e6, decimals, cause->usual_rate / 1e6,
            100 * cause->share);
}

json_t *cause_describe(uint64_t comm, uint32_t rank, const char *host, int pid)
{
    return json_pack("{so si so so sn sn}", "comm", text_format("%016" PRIx64, comm), "rank", (int)rank,
                     "host", text_json(host), "pid", pid ? json_integer(pid) : json_null(), "nic", "peer");
}

static json_t *device_describe(const struct timed_device *device)
{
    return device ? cause_describe(device->comm, device->rank, device->host, device->pid) : json_null();
}

void slow_describe(const struct timings *timings, uint64_t id, json_t *diagnosis)
{
    const struct slow_cause *cause = cause_find(timings, id);
    char sentence[DIAGNOSIS_TEXT_BYTES] = "";

    if (!cause)
        return;
    FILE *out = fmemopen(sentence, sizeof sentence - 1, "w");
    if (!out)
        die("out of memory");
    const struct timed_comm *comm = table_find(&timings->comms, id);
    const struct timed_member *own = member_in(cause->device, id);
    json_t *culprits = json_object_get(diagnosis, "culprits");
    size_t more = 0;
    if (own)
        json_array_append_new(culprits, json_integer(own->rank));
    for (uint32_t at = 0; at < comm->count && cause->verdict == VERDICT_SLOW; at++)
        if (comm->members[at] != own && comm->members[at]->device->is_slow)
            more += json_array_append_new(culprits, json_integer(comm->members[at]->rank)) == 0;

    if (cause->verdict == VERDICT_SLOW_LINK) {
        print_link(out, cause, id);
    } else {
        print_device(out, cause->device, id);
        fprintf(out, ", is slow: its peers wait for it for %.1f%% of the time", 100 * cause->share);
    }
    if (!own)
        fprintf(out, "; that holds up this communicator through others");
    if (more)
        fprintf(out, "; %zu more of this communicator's ranks %s slow", more, more == 1 ? "is" : "are");
    fclose(out);

    json_t *where = device_describe(cause->device);
    json_object_set_new(where, "nic", text_json(cause->nic));
    json_object_set_new(where, "peer", device_describe(cause->peer));
    json_object_update_new(diagnosis,
                           json_pack("{ss so sf so}", "verdict", verdict_name(cause->verdict), "sentence",
                                     text_json(sentence), "share", cause->share, "cause", where));
}
