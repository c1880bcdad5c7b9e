/* Turns a setting's text into a number, and says in words what text it takes. */
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/settings_table.h"

void settings_list(enum setting list[SETTING_COUNT])
{
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        int at = setting_rows[setting].of_transport ? 0 : setting;
        while (at < setting && strcmp(setting_rows[list[at]].name, setting_rows[setting].name) < 0)
            at++;
        memmove(list + at + 1, list + at, (size_t)(setting - at) * sizeof *list);
        list[at] = setting;
    }
}

int setting_find(const char *name)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        if (strcmp(setting_rows[setting].name, name) == 0)
            return setting;
    return -1;
}

bool setting_is_ferrys(const struct setting_row *row)
{
    return strncmp(row->name, "FERRY_", 6) == 0;
}

static const struct setting_word switches[] = {
    {.word = "true", .value = 1},
    {.word = "on", .value = 1},
    {.word = "yes", .value = 1},
    {.word = "false"},
    {.word = "off"},
    {.word = "no"},
    {0},
};

/* What may follow a number, and what it multiplies the number by. */
static const struct setting_word no_units[] = {{.word = "", .value = 1}, {0}};
static const struct setting_word time_units[] = {
    {.word = "", .value = 1000}, {.word = "s", .value = 1000}, {.word = "ms", .value = 1}, {0}};
static const struct setting_word size_units[] = {
    {.word = "", .value = 1},         {.word = "B", .value = 1},         {.word = "K", .value = 1 << 10},
    {.word = "KB", .value = 1 << 10}, {.word = "KiB", .value = 1 << 10}, {.word = "M", .value = 1 << 20},
    {.word = "MB", .value = 1 << 20}, {.word = "MiB", .value = 1 << 20}, {.word = "G", .value = 1 << 30},
    {.word = "GB", .value = 1 << 30}, {.word = "GiB", .value = 1 << 30}, {0},
};

static bool word_parse(const struct setting_word *words, const char *text, size_t length, long long *value)
{
    for (; words->word; words++) {
        if (strlen(words->word) == length && strncasecmp(words->word, text, length) == 0) {
            *value = words->value;
            return true;
        }
    }
    return false;
}

static bool set_parse(const struct setting_word *words, const char *text, long long *value)
{
    static const char separators[] = ",| \t";
    bool valid = true;
    *value = 0;
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        size_t length = strcspn(text, separators);
        long long bits = 0;
        valid &= word_parse(words, text, length, &bits);
        *value |= bits;
        text += length;
    }
    return valid;
}

static bool filter_parse(const struct setting_word *words, const char *text, long long *value)
{
    bool inverted = *text == '^';
    bool valid = set_parse(words, text + inverted, value);
    if (inverted)
        *value = ~*value;
    return valid;
}

/* The decimal mark is a point whatever locale the application has chosen. */
static bool quantity_parse(const struct setting_word *units, const char *text, double *quantity)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return false;
    char *end;
    double number = strtod_l(text, &end, plain);
    freelocale(plain);

    const char *unit = end + strspn(end, " \t");
    long long scale;
    if (end == text || !word_parse(units, unit, strlen(unit), &scale))
        return false;
    *quantity = number * (double)scale;
    return true;
}

static bool whole_parse(const struct setting_word *units, const char *text, long long min, long long max,
                        long long *value)
{
    double number;
    if (!quantity_parse(units, text, &number) || !(number >= (double)min && number <= (double)max) ||
        number != (double)(long long)number)
        return false;
    *value = (long long)number;
    return true;
}

/* As in NCCL, any number but 0 is on. */
static bool switch_parse(const char *text, long long *value)
{
    long long number;
    if (!whole_parse(no_units, text, -(1LL << 32), 1LL << 32, &number))
        return word_parse(switches, text, strlen(text), value);
    *value = number != 0;
    return true;
}

static bool seconds_parse(const struct setting_row *row, const char *text, long long *value)
{
    double milliseconds;
    if (!quantity_parse(time_units, text, &milliseconds) ||
        !(milliseconds >= 1000 * (double)row->min && milliseconds <= 1000 * (double)row->max))
        return false;
    *value = (long long)(2 * milliseconds + 1) / 2;
    return true;
}

static bool ports_parse(const char *text, long long *value)
{
    char *end;
    long first = strtol(text, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
    if (*end || first < 1 || first > last || last > 65535)
        return false;
    *value = (long long)first << 16 | last;
    return true;
}

bool setting_parse(const struct setting_row *row, const char *text, long long *value)
{
    switch (row->type) {
    case SETTING_TYPE_TEXT:
        return !row->accepts || row->accepts(text);
    case SETTING_TYPE_SWITCH:
        return switch_parse(text, value);
    case SETTING_TYPE_NUMBER:
        return whole_parse(no_units, text, row->min, row->max, value);
    case SETTING_TYPE_SIZE:
        return whole_parse(size_units, text, row->min, row->max, value);
    case SETTING_TYPE_SECONDS:
        return seconds_parse(row, text, value);
    case SETTING_TYPE_PORTS:
        return ports_parse(text, value);
    case SETTING_TYPE_CHOICE:
        return word_parse(row->words, text, strlen(text), value);
    case SETTING_TYPE_SET:
        return set_parse(row->words, text, value);
    case SETTING_TYPE_FILTER:
        return filter_parse(row->words, text, value);
    }
    return false;
}

/* NCCL takes the number that starts the text, in C's notation, and 0 if there is none. */
bool setting_parse_as_nccl(const struct setting_row *row, const char *text, long long *value)
{
    bool is_switch = row->type == SETTING_TYPE_SWITCH;
    if (!is_switch && row->type != SETTING_TYPE_NUMBER)
        return false;
    errno = 0;
    long long number = strtoll(text, NULL, 0), max = is_switch ? 1 : row->max;
    if (errno == ERANGE)
        return false;

    if (number >= row->min && number <= max)
        *value = number;
    else if (row->excess == SETTING_EXCESS_IGNORED ||
             (row->excess == SETTING_EXCESS_CHANNELS && number == -2))
        return false;
    else if (row->excess == SETTING_EXCESS_MASKED)
        *value = number & max;
    else
        *value = is_switch || number > max ? max : row->min;
    return true;
}

static void words_list(const char *before, const struct setting_word *words, const char *after, char *text,
                       size_t size)
{
    size_t length = 0;
    for (; words->word; words++) {
        if (words->unlisted)
            continue;
        snprintf(text + length, size - length, "%s%s", length ? ", " : before, words->word);
        length = strlen(text);
    }
    snprintf(text + length, size - length, "%s", after);
}

void setting_describe(const struct setting_row *row, char *text, size_t size)
{
    switch (row->type) {
    case SETTING_TYPE_TEXT:
        snprintf(text, size, "%s", row->takes ? row->takes : "text");
        break;
    case SETTING_TYPE_SWITCH:
        snprintf(text, size, "0 or 1");
        break;
    case SETTING_TYPE_NUMBER:
        snprintf(text, size, "a whole number from %lld to %lld", row->min, row->max);
        break;
    case SETTING_TYPE_SIZE:
        snprintf(text, size, "bytes from %lld to %lld, such as 4096, 64K or 1M", row->min, row->max);
        break;
    case SETTING_TYPE_SECONDS:
        snprintf(text, size, "seconds from %lld to %lld, such as 30 or 0.5", row->min, row->max);
        break;
    case SETTING_TYPE_PORTS:
        snprintf(text, size, "a port or a range of ports, such as 40000-40099");
        break;
    case SETTING_TYPE_CHOICE:
        words_list("one of ", row->words, "", text, size);
        break;
    case SETTING_TYPE_SET:
        words_list("a list of ", row->words, "", text, size);
        break;
    case SETTING_TYPE_FILTER:
        words_list("a list of ", row->words, "; a leading ^ inverts it", text, size);
        break;
    }
}
