/* `ferryctl nics` and `ferryctl queues`. */
#include <inttypes.h>

#include "daemon/ctl/ctl.h"
#include "ipc/names.h"
#include "ipc/transports.h"

static const struct column nic_columns[] = {
    {"name", "NIC", false},
    {"transport", "TRANSPORT", false},
    {"provider", "PROVIDER", false},
    {"state", "STATE", false},
    {"address", "ADDRESS", false},
    {"megabits", "MBIT/S", true},
    {"gpu_direct", "GPUDIRECT", false},
    {"put_bytes", "BYTES PUT", true},
    {"get_bytes", "BYTES GOT", true},
    {"failovers", "FAILOVERS", true},
    {"degraded_paths", "DEGRADED", true},
    {0},
};

static const struct column queue_columns[] = {
    {"pid", "PID", true},
    {"comm", "COMM", false},
    {"rank", "RANK", true},
    {"queue", "QUEUE", true},
    {"transport", "TRANSPORT", false},
    {"nic", "NIC", false},
    {"completed", "COMPLETED", true},
    {"in_flight", "IN FLIGHT", true},
    {"put_bytes", "BYTES PUT", true},
    {"get_bytes", "BYTES GOT", true},
    {"local_bytes", "BYTES LOCAL", true},
    {"signals", "SIGNALS", true},
    {"failure", "FAILURE", false},
    {0},
};

static void nics_on_page(const Ferry__Report *report, void *listing)
{
    for (size_t i = 0; i < report->n_nics; i++) {
        const Ferry__NicReport *nic = report->nics[i];
        /* clang-format off */
        listing_add(listing, json_pack("{so ss so ss so so sb sI sI sI sI}",
            "name", text_json(nic->name),
            "transport", transport_name(nic->transport),
            "provider", text_json(nic->provider),
            "state", nic->up ? "up" : "down",
            "address", text_json(nic->address),
            "megabits", nic->megabits ? json_integer(nic->megabits) : json_null(),
            "gpu_direct", nic->reaches_gpu,
            "put_bytes", (json_int_t)nic->put_bytes,
            "get_bytes", (json_int_t)nic->get_bytes,
            "failovers", (json_int_t)nic->failovers,
            "degraded_paths", (json_int_t)nic->degraded_paths));
        /* clang-format on */
    }
}

static void queues_on_page(const Ferry__Report *report, void *listing)
{
    for (size_t i = 0; i < report->n_queues; i++) {
        const Ferry__QueueReport *queue = report->queues[i];
        /* clang-format off */
        listing_add(listing, json_pack("{si so si si ss so sb sI sI sI sI sI sI so}",
            "pid", queue->pid,
            "comm", text_format("%016" PRIx64, queue->comm),
            "rank", (int)queue->rank,
            "queue", (int)queue->number,
            "transport", transport_name(queue->transport),
            "nic", text_json(*queue->nic ? queue->nic : NULL),
            "polled", queue->polled,
            "completed", (json_int_t)queue->completed,
            "in_flight", (json_int_t)(queue->taken - queue->completed),
            "put_bytes", (json_int_t)queue->put_bytes,
            "get_bytes", (json_int_t)queue->get_bytes,
            "local_bytes", (json_int_t)queue->local_bytes,
            "signals", (json_int_t)queue->signals,
            "failure", text_json(queue->failure ? queue_failure_text(queue->failure) : NULL)));
        /* clang-format on */
    }
}

static void nics_run(const struct ctl_options *options)
{
    struct listing listing = {.json = options->json, .columns = nic_columns};
    daemon_query(options, FERRY__QUERY__SUBJECT__NICS, nics_on_page, &listing);
    listing_finish(&listing, "No NICs.");
}

static void queues_run(const struct ctl_options *options)
{
    struct listing listing = {.json = options->json, .columns = queue_columns};
    daemon_query(options, FERRY__QUERY__SUBJECT__QUEUES, queues_on_page, &listing);
    listing_finish(&listing, "No queues.");
}

const struct command nics_command = {"nics", "NICs, their providers and their traffic", 0, nics_run};
const struct command queues_command = {"queues", "each rank's network queues and their traffic",
                                       TAKES_FILTERS, queues_run};
