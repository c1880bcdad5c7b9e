/* `ferryctl metrics`: Prometheus's text format, version 0.0.4. */
#include <string.h>

#include "daemon/ctl/ctl.h"

/* One member of each row. It is a counter if its name ends in _total. */
struct metric {
    const char *key, *name, *help;
};

static const struct metric daemon_metrics[] = {
    {"uptime_seconds", "uptime_seconds", "Since the daemon started."},
    {"clients", "clients", "Connected processes."},
    {"comms", "communicators", "Communicators with a rank on this node."},
    {"ranks", "ranks", "Ranks on this node."},
    {"buffers", "registrations", "Registered buffers, windows and network keys."},
    {"segments", "segments", "Physical allocations in the cache."},
    {"descriptors", "descriptors", "Descriptors held for clients."},
    {"descriptor_limit", "descriptor_limit", "The most descriptors that the daemon can hold."},
    {"peer_connections", "peer_connections", "Open control connections to other daemons."},
    {"peer_messages_sent", "peer_messages_sent_total", "Control messages sent to other daemons."},
    {0},
};

static const struct metric user_metrics[] = {
    {"used", "user_usage", "How much of a resource the user holds."},
    {"limit", "user_limit", "How much of a resource the user may hold."},
    {"refusals", "user_refusals_total", "Requests refused at that limit."},
    {0},
};

static const struct metric comm_metrics[] = {
    {"nranks", "comm_ranks", "Ranks on all nodes."},
    {"crosses_nodes", "comm_crosses_nodes", "Whether a restart of the daemon could fail the communicator."},
    {"failed", "comm_failed", "Whether the communicator has failed on this node."},
    {"operations", "comm_operations_total", "Operations completed by the furthest rank of this node."},
    {"zero_copy", "comm_zero_copy_operations_total", "Those in which peers read a buffer in place."},
    {"put_bytes", "comm_put_bytes_total", "Bytes that this node's ranks have put to other nodes."},
    {"get_bytes", "comm_get_bytes_total", "Bytes that this node's ranks have got from other nodes."},
    {"in_flight", "comm_descriptors_in_flight", "Network descriptors taken and not completed."},
    {"failovers", "comm_failovers_total", "Moves of traffic from this node to another NIC or interface."},
    {"degraded_paths", "comm_degraded_paths", "Paths from this node that avoid their own NIC or interface."},
    {"wait_seconds", "comm_wait_seconds_total", "Time in operations, summed over this node's ranks."},
    {"stalls", "comm_stalls_total", "Waits of this node's ranks that went 2 s without progress."},
    {"waiting_seconds", "comm_waiting_seconds",
     "The longest that a rank here has now gone without progress."},
    {0},
};

static const struct metric verdict_metrics[] = {
    {"has_verdict", "comm_verdict", "The verdict of ferryctl comms, and the host of its first culprit."},
    {"share", "comm_lost_ratio", "The share of the time that a slow rank or link costs."},
    {0},
};

static const struct metric nic_metrics[] = {
    {"up", "nic_up", "Whether the port is up."},
    {"put_bytes", "nic_put_bytes_total", "Bytes put through the NIC."},
    {"get_bytes", "nic_get_bytes_total", "Bytes got through the NIC."},
    {"failovers", "nic_failovers_total", "Moves of traffic away from the NIC."},
    {"degraded_paths", "nic_degraded_paths", "Paths that avoid the NIC."},
    {0},
};

static void header_print(const char *name, const char *help)
{
    const char *suffix = strrchr(name, '_');
    printf("# HELP ferry_%s %s\n# TYPE ferry_%s %s\n", name, help, name,
           suffix && strcmp(suffix, "_total") == 0 ? "counter" : "gauge");
}

/* Controls are spelt out as for a terminal, which leaves only backslashes and quotes to escape. */
static void label_print(const char *key, const json_t *value)
{
    char clean[CELL_BYTES];
    if (json_is_integer(value))
        snprintf(clean, sizeof clean, "%lld", json_integer_value(value));
    else
        text_clean(json_is_string(value) ? json_string_value(value) : "", true, clean);
    printf("%s=\"", key);
    for (const char *at = clean; *at; at++)
        printf("%s%c", *at == '\\' || *at == '"' ? "\\" : "", *at);
    putchar('"');
}

static void line_print(const struct metric *metric, const json_t *row, const char *const *labels)
{
    const json_t *value = json_object_get(row, metric->key);
    if (!json_is_number(value) && !json_is_boolean(value))
        return;
    printf("ferry_%s", metric->name);
    for (size_t i = 0; labels[i]; i++) {
        putchar(i ? ',' : '{');
        label_print(labels[i], json_object_get(row, labels[i]));
    }
    if (json_is_real(value))
        printf("%s %.6f\n", *labels ? "}" : "", json_real_value(value));
    else
        printf("%s %lld\n", *labels ? "}" : "", json_integer_value(value) + json_is_true(value));
}

/* `rows` is an array or an object of them. */
static void metrics_print(const struct metric *metrics, json_t *rows, const char *const *labels)
{
    for (const struct metric *metric = metrics; metric->key; metric++) {
        header_print(metric->name, metric->help);
        for (size_t at = 0; at < json_array_size(rows); at++)
            line_print(metric, json_array_get(rows, at), labels);
        OBJECT_EACH (rows, at)
            line_print(metric, json_object_iter_value(at), labels);
    }
}

static void daemon_print(json_t *status)
{
    static const char prefix[] = "dropped_";
    static const struct metric info[] = {{"info", "info", "The daemon's release and mode."}, {0}};
    json_t *rows = json_pack("[o]", status);
    json_object_set_new(status, "info", json_true());
    metrics_print(info, rows, (const char *[]){"version", "mode", "host", NULL});
    metrics_print(daemon_metrics, rows, (const char *[]){NULL});
    header_print("peer_dropped_total", "Incoming connections that were dropped before they authenticated.");
    OBJECT_EACH (status, at)
        if (strncmp(json_object_iter_key(at), prefix, strlen(prefix)) == 0)
            printf("ferry_peer_dropped_total{reason=\"%s\"} %lld\n",
                   json_object_iter_key(at) + strlen(prefix), json_integer_value(json_object_iter_value(at)));
    json_decref(rows);
}

static void verdicts_add(json_t *comms, json_t *diagnoses)
{
    OBJECT_EACH (diagnoses, at) {
        json_t *row = json_object_get(comms, json_object_iter_key(at)),
               *diagnosis = json_object_iter_value(at);
        json_object_update(row, diagnosis);
        json_object_set_new(row, "has_verdict", json_true());
        json_object_set(row, "culprit", json_object_get(json_object_get(diagnosis, "cause"), "host"));
    }
    json_decref(diagnoses);
}

/* Everything is fetched before printing, so that a failure leaves no partial scrape. */
static void metrics_run(const struct ctl_options *options)
{
    json_t *status = status_get(options), *usages = usages_get(options), *sample = sample_collect(options);
    verdicts_add(json_object_get(sample, "comms"), diagnoses_get(options));
    daemon_print(status);
    metrics_print(user_metrics, usages, (const char *[]){"uid", "resource", NULL});
    metrics_print(comm_metrics, json_object_get(sample, "comms"),
                  (const char *[]){"comm", "uid", "name", NULL});
    metrics_print(verdict_metrics, json_object_get(sample, "comms"),
                  (const char *[]){"comm", "uid", "name", "verdict", "culprit", NULL});
    metrics_print(nic_metrics, json_object_get(sample, "nics"), (const char *[]){"nic", "transport", NULL});
    json_decref(usages);
    json_decref(sample);
}

const struct command metrics_command = {"metrics", "counters and gauges, as Prometheus's text", TEXT_ONLY,
                                        metrics_run};
