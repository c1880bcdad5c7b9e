/* `ferryctl status`: the daemon's version, mode and totals. */
#include <inttypes.h>

#include "daemon/ctl/ctl.h"

static void count_add(json_t *object, const char *key, uint64_t count)
{
    json_object_set_new(object, key, json_integer((json_int_t)count));
}

static void peers_add(json_t *object, const Ferry__PeersReport *peers)
{
    static const char *const drops[] = {"dropped_silent", "dropped_cut_short", "dropped_malformed",
                                        "dropped_unknown", "dropped_unproven"};
    char addresses[4096] = "";
    for (size_t i = 0, used = 0; i < peers->n_addresses && used < sizeof addresses; i++)
        used += (size_t)snprintf(addresses + used, sizeof addresses - used, "%s%s", i ? ", " : "",
                                 peers->addresses[i]);
    json_object_set_new(object, "listening", text_json(*addresses ? addresses : NULL));
    count_add(object, "peer_connections", peers->open);
    count_add(object, "peer_dialled", peers->connects);
    count_add(object, "peer_admitted", peers->accepts);
    count_add(object, "peer_messages", peers->messages);
    count_add(object, "peer_bytes", peers->bytes);
    for (size_t i = 0; i < peers->n_dropped && i < sizeof drops / sizeof *drops; i++)
        count_add(object, drops[i], peers->dropped[i]);
}

struct status_query {
    const struct daemon_connection *daemon;
    json_t *answer;
};

static void status_on_page(const Ferry__Report *report, void *context)
{
    struct status_query *query = context;
    const struct daemon_connection *daemon = query->daemon;
    const Ferry__StatusReport *status = report->status;
    if (!status)
        die("the daemon gave no status");
    /* clang-format off */
    json_t *object = json_pack("{si so si ss so so so sI sI sI sI sI sI sI sI}",
        "pid", status->pid,
        "version", text_json(daemon->welcome->release),
        "protocol", PROTOCOL_VERSION,
        "mode", status->system ? "system" : "private",
        "socket", text_format("%s/%s", daemon->location.folder, location_file(&daemon->location, "sock").text),
        "host", text_json(daemon->welcome->host),
        "node", text_format("%016" PRIx64, daemon->welcome->node),
        "uptime_seconds", (json_int_t)status->uptime,
        "clients", (json_int_t)status->clients,
        "comms", (json_int_t)status->comms,
        "ranks", (json_int_t)status->ranks,
        "buffers", (json_int_t)status->regions,
        "segments", (json_int_t)status->segments,
        "descriptors", (json_int_t)status->descriptors,
        "descriptor_limit", (json_int_t)status->descriptor_limit);
    /* clang-format on */
    if (status->peers)
        peers_add(object, status->peers);
    query->answer = object;
}

json_t *status_get(const struct ctl_options *options)
{
    struct status_query query = {.daemon = daemon_connect(options)};
    daemon_query(options, FERRY__QUERY__SUBJECT__STATUS, status_on_page, &query);
    return query.answer;
}

static void status_run(const struct ctl_options *options)
{
    object_print(status_get(options), options->json);
}

const struct command status_command = {"status", "the daemon, and how much it holds", 0, status_run};
