/* `ferryctl status`. */
#include <inttypes.h>

#include "daemon/ctl/ctl.h"

static void status_take(const Ferry__Report *report, void *context)
{
    const struct options *options = context;
    const struct daemon *daemon = daemon_reach(options);
    const Ferry__StatusReport *status = report->status;
    if (!status)
        die("the daemon gave no status");
    /* clang-format off */
    object_print(json_pack("{si so si ss so so so sI sI sI sI sI sI sI sI}",
        "pid", status->pid,
        "version", text_json(daemon->welcome->release),
        "protocol", (int)daemon->welcome->version,
        "mode", status->system ? "system" : "private",
        "socket", text_format("%s/%s.sock", daemon->place.folder, daemon->place.name),
        "host", text_json(daemon->welcome->host),
        "node", text_format("%016" PRIx64, daemon->welcome->node),
        "uptime_seconds", (json_int_t)status->uptime,
        "clients", (json_int_t)status->clients,
        "comms", (json_int_t)status->comms,
        "ranks", (json_int_t)status->ranks,
        "buffers", (json_int_t)status->regions,
        "segments", (json_int_t)status->segments,
        "descriptors", (json_int_t)status->descriptors,
        "descriptor_limit", (json_int_t)status->descriptor_limit), options->json);
    /* clang-format on */
}

static void status_run(const struct options *options)
{
    daemon_ask(options, FERRY__QUERY__SUBJECT__STATUS, status_take, (void *)options);
}

const struct command status_command = {"status", "the daemon, and how much it holds", false, status_run};
