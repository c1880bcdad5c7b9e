/* Stores the settings. Each has a `latest` value, which a refresh takes from the environment, and a `fixed`
 * one, which is the latest at its first use. Values are immutable and never freed, so no lock is needed. */
#include "ipc/settings.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/settings_sources.h"
#include "ipc/settings_value.h"

static struct setting_value defaults[SETTING_COUNT];
static _Atomic(struct setting_value *) from_files[SETTING_COUNT], latest[SETTING_COUNT], fixed[SETTING_COUNT];
static _Atomic(struct setting_value *) newest; /* keeps every value reachable */
static pthread_once_t loaded = PTHREAD_ONCE_INIT;
static atomic_bool init_begun, uncached[SETTING_COUNT];

static void value_parse(const struct setting_row *row, struct setting_value *value, const char *text)
{
    bool is_list = row->type == SETTING_TYPE_SET || row->type == SETTING_TYPE_FILTER;
    if (setting_parse(row, text, &value->number)) {
        value->state = VALUE_GOOD;
        value->text = text;
    } else if (setting_is_ferrys(row)) {
        value->state = VALUE_BAD;
    } else {
        value->state = VALUE_TOLERATED;
        if (is_list) {
            value->text = text;
        } else if (setting_parse_as_nccl(row, text, &value->number)) {
            snprintf(value->digits, sizeof value->digits, "%lld", value->number);
            value->text = value->digits;
        }
    }
}

static struct setting_value *value_new(int setting, const struct assignment *assignment)
{
    const char *text = assignment->value ? assignment->value : "";
    size_t text_size = strlen(text) + 1, origin_size = strlen(assignment->origin) + 1;
    struct setting_value *value = calloc(1, sizeof *value + text_size + origin_size);
    if (!value)
        return NULL;
    value->typed = memcpy(value + 1, text, text_size);
    value->origin = memcpy((char *)(value + 1) + text_size, assignment->origin, origin_size);
    value->number = defaults[setting].number;
    if (!assignment->value)
        value->state = VALUE_NO_EQUALS;
    else if (*text)
        value_parse(&setting_rows[setting], value, value->typed);
    value->older = atomic_exchange(&newest, value);
    return value;
}

/* As in NCCL, the first assignment wins, even an empty one, and a line without `=` is no assignment. */
static void file_assignment_load(void *context, const struct assignment *assignment)
{
    struct setting_value **found = context;
    int setting = setting_find(assignment->name);
    if (setting >= 0 && !found[setting] && (assignment->value || setting_is_ferrys(&setting_rows[setting])))
        found[setting] = value_new(setting, assignment);
}

static void files_load(int first, int end)
{
    int saved_errno = errno;
    struct setting_value *found[SETTING_COUNT] = {0};
    settings_visit_files(
        &(struct settings_visitor){.assignment = file_assignment_load, .context = (void *)found});
    for (int setting = first; setting < end; setting++)
        from_files[setting] = found[setting] ? found[setting] : &defaults[setting];
    errno = saved_errno;
}

/* A variable that has not changed keeps its value, and so is reported once. */
static void variable_load(void *context, const struct assignment *assignment)
{
    struct setting_value **value = context;
    int setting = setting_find(assignment->name);
    struct setting_value *known = latest[setting];
    if (known && strcmp(known->origin, assignment->origin) == 0 &&
        strcmp(known->typed, assignment->value) == 0)
        *value = known;
    else
        *value = value_new(setting, assignment);
}

static void environment_load(int setting)
{
    int saved_errno = errno;
    struct setting_value *value = NULL;
    settings_visit_variable(
        &(struct settings_visitor){.assignment = variable_load, .context = (void *)&value},
        setting_rows[setting].name);
    latest[setting] = value ? value : from_files[setting];
    errno = saved_errno;
}

static bool list_has(const char *list, const char *word)
{
    static const char separators[] = ", \t";

    for (size_t length; *(list += strspn(list, separators)); list += length)
        if ((length = strcspn(list, separators)) == strlen(word) && strncasecmp(list, word, length) == 0)
            return true;
    return false;
}

/* A process cannot move to another node, and NCCL does not know Ferry's own settings. */
static void uncached_load(void)
{
    const char *list = latest[SETTING_NCCL_NO_CACHE]->text;

    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_row *row = &setting_rows[setting];
        uncached[setting] = list && row->reading == SETTING_READ_UNTIL_USE && !setting_is_ferrys(row) &&
                            setting != SETTING_NCCL_HOSTID &&
                            (list_has(list, "ALL") || list_has(list, row->name));
    }
}

static void settings_load(void)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        defaults[setting].typed = defaults[setting].origin = "";
        if (setting_rows[setting].fallback)
            setting_parse(&setting_rows[setting], setting_rows[setting].fallback, &defaults[setting].number);
    }
    files_load(0, SETTING_COUNT);
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        environment_load(setting);
    uncached_load();
}

struct setting_value *setting_peek(enum setting setting)
{
    pthread_once(&loaded, settings_load);
    struct setting_value *value = fixed[setting];
    return value ? value : latest[setting];
}

/* A value that fails init is never fixed, so that a program can correct it and try again. */
static const struct setting_value *value_use(enum setting setting)
{
    struct setting_value *first = fixed[setting];
    if (first)
        return first;
    struct setting_value *value = setting_peek(setting);
    enum setting_reading reading = setting_rows[setting].reading;
    if (reading == SETTING_READ_ALWAYS || (reading == SETTING_READ_UNTIL_INIT && !init_begun) ||
        uncached[setting] || value_fails_init(value))
        return value;
    return atomic_compare_exchange_strong(&fixed[setting], &first, value) ? value : first;
}

long long setting_int(enum setting setting)
{
    return value_use(setting)->number;
}

const char *setting_text(enum setting setting)
{
    return value_use(setting)->text;
}

bool setting_is_set(enum setting setting)
{
    return setting_text(setting) != NULL;
}

const char *setting_shown(enum setting setting, const char *text)
{
    return setting_rows[setting].secret && text && *text ? "(hidden)" : text;
}

void setting_refresh(enum setting setting)
{
    if (fixed[setting])
        return;
    pthread_once(&loaded, settings_load);
    environment_load((int)setting);
    if (init_begun)
        setting_report(setting);
}

void settings_refresh(void)
{
    pthread_once(&loaded, settings_load);
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        if (!fixed[setting])
            environment_load(setting);
}

void settings_note_init(void)
{
    settings_refresh();
    init_begun = true;
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        if (setting_rows[setting].reading == SETTING_READ_UNTIL_INIT)
            value_use(setting);
}

static void range_reload(int first, int end)
{
    pthread_once(&loaded, settings_load);
    files_load(first, end);
    for (int setting = first; setting < end; setting++) {
        environment_load(setting);
        fixed[setting] = NULL;
    }
}

void setting_reload(enum setting setting)
{
    range_reload((int)setting, (int)setting + 1);
}

void settings_reload(void)
{
    range_reload(0, SETTING_COUNT);
    uncached_load();
    settings_report_reset();
}
