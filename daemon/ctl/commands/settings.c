/* `ferryctl settings`: what a job started from this shell would use. It needs no daemon. */
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/settings_value.h"

static const struct column columns[] = {
    {"name", "NAME", false},
    {"value", "VALUE", false},
    {"default", "DEFAULT", false},
    {"values", "TAKES", false},
    {0},
};

/* The check logs to stdout, which is to hold nothing but the listing. */
bool settings_are_good(char *errmsg)
{
    fflush(stdout);
    int output = dup(STDOUT_FILENO);
    if (output < 0)
        die("cannot write the output: %m");
    dup2(STDERR_FILENO, STDOUT_FILENO);
    bool good = settings_check(errmsg, LOCATION_ERROR_BYTES) == 0;
    dup2(output, STDOUT_FILENO);
    close(output);
    return good;
}

static void settings_run(const struct ctl_options *options)
{
    struct listing listing = {.json = options->json, .columns = columns};
    enum setting list[SETTING_COUNT];
    settings_list(list);
    for (int i = 0; i < SETTING_COUNT; i++) {
        enum setting setting = list[i];
        const struct setting_row *row = &setting_rows[setting];
        const char *typed = setting_shown(setting, setting_peek(setting)->typed);
        char values[256];
        setting_describe(row, values, sizeof values);
        listing_add(&listing, json_pack("{ss so ss? ss ss}", "name", row->name, "value",
                                        text_json(*typed ? typed : NULL), "default", row->fallback, "values",
                                        values, "help", row->help));
    }
    listing_finish(&listing, "");

    char errmsg[LOCATION_ERROR_BYTES];
    if (!settings_are_good(errmsg))
        die("%s", errmsg);
}

const struct command settings_command = {"settings", "every setting, with its value here and its default", 0,
                                         settings_run};
