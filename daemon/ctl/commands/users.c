/* `ferryctl users`: what each user has the daemon hold, beside the limits. */
#include "daemon/ctl/ctl.h"

static const struct column columns[] = {
    {"uid", "UID", true},     {"resource", "RESOURCE", false}, {"used", "USED", true},
    {"limit", "LIMIT", true}, {"refusals", "REFUSALS", true},  {0},
};

static void users_on_page(const Ferry__Report *report, void *rows)
{
    for (size_t i = 0; i < report->n_usages; i++) {
        const Ferry__UsageReport *usage = report->usages[i];
        /* clang-format off */
        json_array_append_new(rows, json_pack("{sI so sI so sI}",
            "uid", (json_int_t)usage->uid,
            "resource", text_json(usage->resource),
            "used", (json_int_t)usage->used,
            "limit", usage->has_limit ? json_integer((json_int_t)usage->limit) : json_null(),
            "refusals", (json_int_t)usage->refusals));
        /* clang-format on */
    }
}

json_t *usages_get(const struct ctl_options *options)
{
    json_t *rows = json_array();
    daemon_query(options, FERRY__QUERY__SUBJECT__USERS, users_on_page, rows);
    return rows;
}

static void users_run(const struct ctl_options *options)
{
    struct listing listing = {.json = options->json, .columns = columns};
    json_t *rows = usages_get(options);
    for (size_t at = 0; at < json_array_size(rows); at++)
        listing_add(&listing, json_incref(json_array_get(rows, at)));
    json_decref(rows);
    listing_finish(&listing, "No users.");
}

const struct command users_command = {"users", "what each user holds, and the limits", 0, users_run};
