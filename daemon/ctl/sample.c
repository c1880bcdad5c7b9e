/* Gathers this node's counters by communicator and by NIC. */
#include <inttypes.h>

#include "daemon/ctl/ctl.h"
#include "ipc/names.h"
#include "ipc/transports.h"

struct comm_key {
    char text[17];
};

static struct comm_key key_of(uint64_t comm)
{
    struct comm_key key;
    snprintf(key.text, sizeof key.text, "%016" PRIx64, comm);
    return key;
}

static void activities_on_page(const Ferry__Report *report, void *comms)
{
    for (size_t i = 0; i < report->n_activities; i++) {
        const Ferry__ActivityReport *comm = report->activities[i];
        /* clang-format off */
        json_object_set_new(comms, key_of(comm->comm).text, json_pack("{ss so sI si si si sb sb sI sI sf sI sf sI sI si si si}",
            "comm", key_of(comm->comm).text,
            "name", text_json(comm->name),
            "uid", (json_int_t)comm->uid,
            "pid", comm->pid,
            "nranks", (int)comm->ranks,
            "local_ranks", (int)comm->local_ranks,
            "crosses_nodes", comm->crosses,
            "failed", comm->failed,
            "operations", (json_int_t)(comm->operations & INT64_MAX),
            "zero_copy", (json_int_t)(comm->zero_copy & INT64_MAX),
            "wait_seconds", (double)comm->inside / 1e9,
            "stalls", (json_int_t)comm->stalls,
            "waiting_seconds", (double)comm->waiting / 1e3,
            "failovers", (json_int_t)comm->failovers,
            "degraded_paths", (json_int_t)comm->degraded_paths,
            "put_bytes", 0, "get_bytes", 0, "in_flight", 0));
        /* clang-format on */
    }
}

void counter_add(json_t *row, const char *key, uint64_t amount)
{
    json_t *counter = json_object_get(row, key);
    json_integer_set(counter, json_integer_value(counter) + (json_int_t)amount);
}

static void queues_on_page(const Ferry__Report *report, void *comms)
{
    for (size_t i = 0; i < report->n_queues; i++) {
        const Ferry__QueueReport *queue = report->queues[i];
        json_t *row = json_object_get(comms, key_of(queue->comm).text);
        counter_add(row, "put_bytes", queue->put_bytes);
        counter_add(row, "get_bytes", queue->get_bytes);
        counter_add(row, "in_flight", queue->taken - queue->completed);
    }
}

static void nics_on_page(const Ferry__Report *report, void *nics)
{
    for (size_t i = 0; i < report->n_nics; i++) {
        const Ferry__NicReport *nic = report->nics[i];
        /* clang-format off */
        json_object_set_new_nocheck(nics, nic->name, json_pack("{so ss sb sI sI sI sI}",
            "nic", text_json(nic->name),
            "transport", transport_name(nic->transport),
            "up", nic->up,
            "put_bytes", (json_int_t)nic->put_bytes,
            "get_bytes", (json_int_t)nic->get_bytes,
            "failovers", (json_int_t)nic->failovers,
            "degraded_paths", (json_int_t)nic->degraded_paths));
        /* clang-format on */
    }
}

json_t *activities_get(const struct ctl_options *options)
{
    json_t *comms = json_object();
    daemon_query(options, FERRY__QUERY__SUBJECT__ACTIVITY, activities_on_page, comms);
    return comms;
}

json_t *sample_collect(const struct ctl_options *options)
{
    json_t *comms = activities_get(options), *nics = json_object();
    daemon_query(options, FERRY__QUERY__SUBJECT__QUEUES, queues_on_page, comms);
    daemon_query(options, FERRY__QUERY__SUBJECT__NICS, nics_on_page, nics);
    return json_pack("{so so}", "comms", comms, "nics", nics);
}
