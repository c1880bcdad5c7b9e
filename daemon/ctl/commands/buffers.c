/* `ferryctl buffers`: the registration cache. */
#include <inttypes.h>
#include <string.h>

#include "daemon/ctl/ctl.h"
#include "ipc/names.h"

static const struct column columns[] = {
    {"pid", "PID", true},
    {"comm", "COMM", false},
    {"rank", "RANK", true},
    {"address", "ADDRESS", false},
    {"size", "BYTES", true},
    {"kind", "KIND", false},
    {"purpose", "PURPOSE", false},
    {"segments", "SEGMENTS", true},
    {"state", "STATE", false},
    {"mapped_by", "MAPPED BY", false},
    {"uses", "USES", true},
    {"reason", "REASON", false},
    {0},
};

static json_t *ranks_of(uint64_t bits)
{
    json_t *ranks = json_array();
    for (; bits; bits &= bits - 1)
        json_array_append_new(ranks, json_integer(__builtin_ctzll(bits)));
    return ranks;
}

static json_t *buffer_describe(const Ferry__BufferReport *buffer)
{
    static const char *const purposes[] = {"buffer", "window", "graph"};
    /* clang-format off */
    return json_pack("{si si so so sI so ss sI ss so so so sI}",
        "pid", buffer->pid,
        "rank", (int)buffer->rank,
        "comm", text_format("%016" PRIx64, buffer->comm),
        "address", text_format("0x%" PRIx64, buffer->address),
        "size", (json_int_t)buffer->size,
        "kind", text_json(buffer->kind),
        "purpose", NAME_IN(purposes, buffer->purpose),
        "segments", (json_int_t)buffer->segments,
        "state", buffer->reason ? "staged" : buffer->pending ? "pending" : "ready",
        "reason", text_json(buffer->reason),
        "mapped_by", ranks_of(buffer->mapped),
        "waiting_for", ranks_of(buffer->pending),
        "uses", (json_int_t)buffer->uses);
    /* clang-format on */
}

static bool buffers_are_alike(const Ferry__BufferReport *one, const Ferry__BufferReport *other)
{
    return one->pid == other->pid && one->rank == other->rank && one->comm == other->comm &&
           one->purpose == other->purpose && one->mapped == other->mapped && one->pending == other->pending &&
           strcmp(one->kind, other->kind) == 0 && !one->reason == !other->reason &&
           (!one->reason || strcmp(one->reason, other->reason) == 0);
}

static void buffers_on_page(const Ferry__Report *report, void *listing)
{
    json_t *row = NULL;
    for (size_t i = 0; i < report->n_buffers; i++) {
        if (i && buffers_are_alike(report->buffers[i - 1], report->buffers[i])) {
            /* Updating the last row is several times as fast as building a new one. */
            const Ferry__BufferReport *buffer = report->buffers[i];
            json_object_set_new_nocheck(row, "address", text_format("0x%" PRIx64, buffer->address));
            json_integer_set(json_object_get(row, "size"), (json_int_t)buffer->size);
            json_integer_set(json_object_get(row, "segments"), buffer->segments);
            json_integer_set(json_object_get(row, "uses"), (json_int_t)buffer->uses);
        } else {
            json_decref(row);
            row = buffer_describe(report->buffers[i]);
        }
        listing_add(listing, json_incref(row));
    }
    json_decref(row);
}

static void buffers_run(const struct ctl_options *options)
{
    struct listing listing = {.json = options->json, .columns = columns};
    daemon_query(options, FERRY__QUERY__SUBJECT__BUFFERS, buffers_on_page, &listing);
    listing_finish(&listing, "No registered buffers.");
}

const struct command buffers_command = {"buffers", "registered buffers and windows, and why any is staged",
                                        TAKES_FILTERS, buffers_run};
