/* Reports the settings in force, and those that are bad, misspelt or ignored. Each is reported once. */
#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "ipc/settings_sources.h"
#include "ipc/settings_value.h"

enum { NAME_BYTES = 64, MESSAGE_BYTES = 1024, LIST_BYTES = 1800 };

/* The names that go on one line. */
struct ignored {
    char list[LIST_BYTES];
    unsigned left_out;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(lock);
static bool files_reported;
static struct reported_name {
    struct reported_name *next;
    char text[];
} *reported_names;

static bool name_is_new(const char *text)
{
    for (const struct reported_name *name = reported_names; name; name = name->next)
        if (strcmp(name->text, text) == 0)
            return false;
    size_t size = strlen(text) + 1;
    struct reported_name *name = malloc(sizeof *name + size);
    if (name) {
        memcpy(name->text, text, size);
        name->next = reported_names;
        reported_names = name;
    }
    return true;
}

/* Levenshtein's distance, ignoring the case of `typed`. `known` is shorter than NAME_BYTES. */
static size_t name_distance(const char *typed, const char *known)
{
    size_t row[NAME_BYTES] = {0}, length = strnlen(known, NAME_BYTES - 1);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (toupper((unsigned char)*typed) != known[j - 1]);
            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static const char *name_nearest(const char *typed)
{
    const char *nearest = setting_rows[0].name;
    for (int setting = 1; setting < SETTING_COUNT; setting++)
        if (name_distance(typed, setting_rows[setting].name) < name_distance(typed, nearest))
            nearest = setting_rows[setting].name;
    return nearest;
}

static void ignored_add(struct ignored *ignored, const char *name)
{
    size_t used = strlen(ignored->list);
    if (used + strlen(", ") + strlen(name) < sizeof ignored->list)
        snprintf(ignored->list + used, sizeof ignored->list - used, "%s%s", used ? ", " : "", name);
    else
        ignored->left_out++;
}

static void assignment_report(void *context, const struct assignment *assignment)
{
    const char *name = assignment->name, *origin = assignment->origin;
    int setting = setting_find(name);
    if (setting >= 0) {
        if (!assignment->value && !setting_is_ferrys(&setting_rows[setting]))
            log_always("%s in %s has no `=` after it, so the line is skipped; write %s=VALUE", name, origin,
                       name);
    } else if (strncasecmp(name, "FERRY_", 6) == 0) {
        if (name_is_new(name))
            log_always("%s in %s is not a setting; the nearest is %s", name, origin, name_nearest(name));
    } else if ((strncmp(name, "NCCL_", 5) == 0 || strncmp(name, "RCCL_", 5) == 0) && name_is_new(name)) {
        log_info(LOG_ENV, "%s in %s is ignored: Ferry has no such setting", name, origin);
        ignored_add(context, name);
    }
}

static void unreadable_report(void *context, const char *path, int error)
{
    (void)context;
    errno = error;
    if (error == EILSEQ)
        log_always("the conf file %s is ignored: it has NUL bytes, as UTF-16 does; save it as UTF-8", path);
    else
        log_warn("the conf file %s is ignored: %m", path);
}

static void invalid_describe(enum setting setting, const struct setting_value *value, char *message,
                             size_t size)
{
    const struct setting_row *row = &setting_rows[setting];
    char wanted[256], outcome[64] = "";
    setting_describe(row, wanted, sizeof wanted);
    if (value->state == VALUE_TOLERATED && value->text == value->digits)
        snprintf(outcome, sizeof outcome, ", and counts as %s", value->digits);
    else if (value->state == VALUE_TOLERATED)
        snprintf(outcome, sizeof outcome, ", and %s",
                 value->text ? "its unknown words are skipped" : "is ignored");

    if (value->state == VALUE_NO_EQUALS)
        snprintf(message, size, "%s in %s has no `=` after it; write %s=VALUE", row->name, value->origin,
                 row->name);
    else
        snprintf(message, size, "%s=%.100s in %s is not valid%s; use %s", row->name,
                 setting_shown(setting, value->typed), value->origin, outcome, wanted);
}

void setting_report(enum setting setting)
{
    struct setting_value *value = setting_peek(setting);
    char message[MESSAGE_BYTES];
    if (value->state == VALUE_EMPTY || atomic_exchange(&value->reported, true))
        return;
    if (value->state == VALUE_GOOD) {
        log_info(LOG_ENV, "%s set by %s to %s", setting_rows[setting].name, value->origin,
                 setting_shown(setting, value->typed));
    } else if (value->state == VALUE_TOLERATED) {
        invalid_describe(setting, value, message, sizeof message);
        log_always("%s", message);
    }
}

static void settings_report(void)
{
    struct ignored ignored = {0};
    struct settings_visitor visitor = {assignment_report, unreadable_report, &ignored};

    if (!files_reported)
        log_version();
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        setting_report(setting);
    settings_visit_environment(&visitor);
    if (!files_reported)
        settings_visit_files(&visitor);
    files_reported = true;

    if (ignored.left_out)
        log_warn("these settings are ignored: %s and %u more", ignored.list, ignored.left_out);
    else if (*ignored.list)
        log_warn("these settings are ignored: %s", ignored.list);
}

static void report_lock(void)
{
    fork_resets_install();
    pthread_mutex_lock(&lock);
}

static void report_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static void fork_prepare(void)
{
    pthread_atfork(report_lock, report_unlock, report_unlock);
}

void settings_report_reset(void)
{
    report_lock();
    files_reported = false;
    for (struct reported_name *name; (name = reported_names); free(name))
        reported_names = name->next;
    report_unlock();
}

int settings_check(char *message, size_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, fork_prepare);
    settings_refresh();
    report_lock();
    settings_report();
    report_unlock();
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_value *value = setting_peek(setting);
        if (value_fails_init(value)) {
            invalid_describe(setting, value, message, size);
            return -EINVAL;
        }
    }
    return 0;
}
