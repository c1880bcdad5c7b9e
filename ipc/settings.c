/* Holds the settings in force, and reports those that are bad, misspelt or ignored. */
#include "ipc/settings.h"

#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/log.h"
#include "ipc/settings_sources.h"
#include "ipc/settings_table.h"

enum { NAME_BYTES = 64, MESSAGE_BYTES = 1024 };

/* What one source said of a setting. It is never changed or freed, so readers take no lock. */
struct value {
    struct value *older; /* the one made before, of any setting */
    long long number;
    enum { VALUE_EMPTY, VALUE_GOOD, VALUE_BAD, VALUE_NO_SIGN } state;
    const char *origin;
    char text[];
};

static _Atomic(struct value *) values[SETTING_COUNT];
static long long defaults[SETTING_COUNT];
static pthread_once_t loaded = PTHREAD_ONCE_INIT;
static atomic_bool reported;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;
static struct value *newest; /* under load_lock */

static int setting_find(const char *name)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        if (strcmp(setting_rows[setting].name, name) == 0)
            return setting;
    return -1;
}

static struct value *value_new(int setting, const struct assignment *assignment)
{
    const char *text = assignment->value ? assignment->value : "";
    size_t text_size = strlen(text) + 1, origin_size = strlen(assignment->origin) + 1;
    struct value *value = calloc(1, sizeof *value + text_size + origin_size);
    if (!value)
        return NULL;
    memcpy(value->text, text, text_size);
    value->origin = memcpy(value->text + text_size, assignment->origin, origin_size);
    value->number = defaults[setting];
    if (!assignment->value)
        value->state = VALUE_NO_SIGN;
    else if (*text)
        value->state = setting_parse(&setting_rows[setting], text, &value->number) ? VALUE_GOOD : VALUE_BAD;
    value->older = newest;
    newest = value;
    return value;
}

/* As in NCCL, the first assignment wins, even an empty one. */
static void assignment_load(void *context, const struct assignment *assignment)
{
    struct value **found = context;
    int setting = setting_find(assignment->name);
    if (setting >= 0 && !found[setting])
        found[setting] = value_new(setting, assignment);
}

static void range_load(int first, int end)
{
    int saved_errno = errno;
    struct value *found[SETTING_COUNT] = {0};
    pthread_mutex_lock(&load_lock);
    settings_visit(&(struct settings_visitor){.assignment = assignment_load, .context = (void *)found});
    for (int setting = first; setting < end; setting++)
        values[setting] = found[setting];
    pthread_mutex_unlock(&load_lock);
    errno = saved_errno;
}

static void settings_load(void)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        if (setting_rows[setting].fallback)
            setting_parse(&setting_rows[setting], setting_rows[setting].fallback, &defaults[setting]);
    range_load(0, SETTING_COUNT);
}

static const struct value *value_get(enum setting setting)
{
    pthread_once(&loaded, settings_load);
    return values[setting];
}

long long setting_int(enum setting setting)
{
    const struct value *value = value_get(setting);
    return value ? value->number : defaults[setting];
}

const char *setting_text(enum setting setting)
{
    const struct value *value = value_get(setting);
    return value && *value->text ? value->text : NULL;
}

bool setting_is_set(enum setting setting)
{
    return setting_text(setting) != NULL;
}

void setting_reload(enum setting setting)
{
    pthread_once(&loaded, settings_load);
    range_load((int)setting, (int)setting + 1);
}

void settings_reload(void)
{
    pthread_once(&loaded, settings_load);
    range_load(0, SETTING_COUNT);
    reported = false;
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

static void assignment_report(void *context, const struct assignment *assignment)
{
    (void)context;
    const char *name = assignment->name;
    if (setting_find(name) >= 0)
        return;
    if (strncasecmp(name, "FERRY_", 6) == 0)
        log_always("%s in %s is not a setting; the nearest is %s", name, assignment->origin,
                   name_nearest(name));
    else if (strncmp(name, "NCCL_", 5) == 0 || strncmp(name, "RCCL_", 5) == 0)
        log_info(LOG_ENV, "%s in %s is ignored: Ferry has no such setting", name, assignment->origin);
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

/* Returns whether the setting is bad, and if so says why. */
static bool setting_fault(enum setting setting, char *message, size_t size)
{
    const struct setting_row *row = &setting_rows[setting];
    const struct value *value = value_get(setting);
    if (!value || value->state == VALUE_EMPTY || value->state == VALUE_GOOD)
        return false;
    char wanted[256];
    setting_describe(row, wanted, sizeof wanted);
    if (value->state == VALUE_NO_SIGN)
        snprintf(message, size, "%s in %s has no `=` after it; write %s=VALUE", row->name, value->origin,
                 row->name);
    else
        snprintf(message, size, "%s=%.100s in %s is not valid; use %s", row->name, value->text, value->origin,
                 wanted);
    return true;
}

static void settings_report(void)
{
    log_version();
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        const struct value *value = value_get(setting);
        char message[MESSAGE_BYTES];
        if (value && value->state == VALUE_GOOD)
            log_info(LOG_ENV, "%s set by %s to %s", setting_rows[setting].name, value->origin, value->text);
        else if (setting_rows[setting].lenient && setting_fault(setting, message, sizeof message))
            log_always("%s", message);
    }
    settings_visit(
        &(struct settings_visitor){.assignment = assignment_report, .unreadable = unreadable_report});
}

int settings_check(char *message, size_t size)
{
    if (!atomic_exchange(&reported, true))
        settings_report();
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (!setting_rows[setting].lenient && setting_fault(setting, message, size))
            return -EINVAL;
    return 0;
}
