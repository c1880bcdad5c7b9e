/* Parses and formats the rows of a selection table, as loosely as editors and spreadsheets save them. */
#include "libclient/algo/tuning_file.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/names.h"
#include "ipc/settings_table.h"
#include "ipc/text_file.h"
#include "libclient/runtime/error.h"

enum { COLUMNS = 8, MAX_CHANNELS_NAMED = 1024, FIELD_BYTES = 64 };

const char *const tuning_protocol_names[TUNING_PROTOCOLS] = {"*", "LL", "Simple", "Copy"};

bool names_match(const char *typed, const char *known)
{
    for (;; typed++, known++) {
        typed += *typed == '_' || *typed == '-';
        if (tolower((unsigned char)*typed) != tolower((unsigned char)*known))
            return false;
        if (!*typed)
            return true;
    }
}

uint32_t collective_find(const char *name)
{
    for (uint32_t kind = 0; kind < OPERATION_KIND_COUNT; kind++)
        if (collective_is_tunable(kind) && names_match(name, operation_name(kind)))
            return kind;
    return OPERATION_NONE;
}

/* Fields. Each parser is given something other than `*`. */

static bool number_parse(enum setting_type type, const char *text, long long most, uint64_t *number)
{
    const char *point = strchr(text, '.');
    long long value;

    /* In 1.000, the point may separate thousands. */
    if (point && strspn(point + 1, "0123456789") == 3)
        return false;
    if (!setting_parse(&(struct setting_row){.type = type, .max = most}, text, &value))
        return false;
    *number = (uint64_t)value;
    return true;
}

/* "A-B", where an end that is left out, or is `*` or `inf`, is open. */
static bool range_parse(enum setting_type type, const char *text, long long most, struct tuning_range *range)
{
    char first[FIELD_BYTES];
    const char *last = strchr(text, '-');

    if (!last++)
        return false;
    snprintf(first, sizeof first, "%.*s", (int)(last - text - 1), text);
    return (!*first || !strcmp(first, "*") || number_parse(type, first, most, &range->first)) &&
           (!*last || !strcmp(last, "*") || !strcasecmp(last, "inf") ||
            number_parse(type, last, most, &range->last)) &&
           range->first <= range->last;
}

static bool name_copy(char name[TUNING_NAME_BYTES], const char *text, const char *kept, const char *dropped)
{
    if (strlen(text) >= TUNING_NAME_BYTES)
        return false;
    for (; *text; text++) {
        if (isalnum((unsigned char)*text) || strchr(kept, *text))
            *name++ = (char)tolower((unsigned char)*text);
        else if (!strchr(dropped, *text))
            return false;
    }
    *name = '\0';
    return true;
}

/* A name that no device has would make its row do nothing, unnoticed. */
static bool arch_parse(const char *text, struct tuning_row *row)
{
    const char *model = row->arch + 3;

    if (!name_copy(row->arch, text, "_*?", ""))
        return false;
    if (!strncmp(row->arch, "sm_", 3))
        return *model && !model[strspn(model, "0123456789*?")];
    if (!strncmp(row->arch, "gfx", 3))
        return *model;
    return !strcmp(row->arch, "cpu") || !strcmp(row->arch, "sm*");
}

static bool links_parse(const char *text, struct tuning_row *row)
{
    row->links = 0;
    for (int kind = 0; kind < LINK_KINDS; kind++)
        row->links |= (uint32_t)names_match(text, link_kind_names[kind]) << kind;
    return row->links;
}

static bool ranks_parse(const char *text, struct tuning_row *row)
{
    if (strchr(text, '-'))
        return range_parse(SETTING_TYPE_NUMBER, text, LIMIT_LOCAL_RANKS, &row->ranks) && row->ranks.last;
    if (!number_parse(SETTING_TYPE_NUMBER, text, LIMIT_LOCAL_RANKS, &row->ranks.first))
        return false;
    row->ranks.last = row->ranks.first;
    return row->ranks.last;
}

static bool collective_parse(const char *text, struct tuning_row *row)
{
    row->collective = collective_find(text);
    return row->collective != OPERATION_NONE;
}

static bool sizes_parse(const char *text, struct tuning_row *row)
{
    return range_parse(SETTING_TYPE_SIZE, text, 1LL << 50, &row->sizes);
}

static bool algorithm_parse(const char *text, struct tuning_row *row)
{
    return name_copy(row->algorithm, text, "", "_-") && row->algorithm[0];
}

static bool protocol_parse(const char *text, struct tuning_row *row)
{
    for (row->protocol = TUNING_PROTOCOL_LL; row->protocol < TUNING_PROTOCOLS; row->protocol++)
        if (names_match(text, tuning_protocol_names[row->protocol]))
            return true;
    return false;
}

static bool channels_parse(const char *text, struct tuning_row *row)
{
    uint64_t channels = 0;

    number_parse(SETTING_TYPE_NUMBER, text, MAX_CHANNELS_NAMED, &channels);
    row->channels = (uint32_t)channels;
    return channels > 0;
}

static const struct tuning_column {
    const char *name;
    bool (*parse)(const char *text, struct tuning_row *row);
    const char *takes; /* in words that can follow "use" */
} columns[COLUMNS] = {
    {"arch", arch_parse, "cpu, or a GPU's such as sm_90, gfx942 or gfx9*"},
    {"links", links_parse, "switch, mesh, pcie, host or memory"},
    {"ranks", ranks_parse, "a number up to 64, or a range such as 3-8"},
    {"collective", collective_parse,
     "allreduce, reduce, reducescatter, allgather, broadcast, gather, scatter or alltoall"},
    {"sizes", sizes_parse, "a range of bytes such as 0-64K, 64K-1M or 1M-inf"},
    {"algorithm", algorithm_parse, "a name such as oneshot"},
    {"protocol", protocol_parse, "LL, Simple or Copy"},
    {"channels", channels_parse, "a number from 1 to 1024"},
};

/* Lines. */

/* Undoes what a word processor or a web page makes of blanks, dashes and quotes, and drops the comment.
 * Joined files may have a byte order mark on any line. */
static void line_clean(char *line)
{
    static const struct {
        const char *typed;
        char plain;
    } marks[] = {{"\u00a0", ' '}, {"\u202f", ' '}, {"\u2013", '-'}, {"\u2212", '-'},
                 {"\u201c", ' '}, {"\u201d", ' '}, {"\"", ' '},     {"'", ' '},
                 {"\t", ' '},     {";", ','},      {"|", ','},      {"\ufeff", ' '}};
    char *to = line;

    for (const char *from = line; *from && *from != '#'; to++) {
        size_t mark = 0, count = sizeof marks / sizeof *marks;
        while (mark < count && strncmp(from, marks[mark].typed, strlen(marks[mark].typed)) != 0)
            mark++;
        if (mark < count) {
            *to = marks[mark].plain;
            from += strlen(marks[mark].typed);
        } else {
            *to = *from++;
        }
    }
    *to = '\0';
}

/* Whether a word belongs to the field before it, as in "64 KiB - 1 MiB". */
static bool word_continues(const char *field, const char *word)
{
    char size[FIELD_BYTES];
    uint64_t bytes;

    if (!isdigit((unsigned char)*field) && *field != '-')
        return false;
    if (field[strlen(field) - 1] == '-')
        return isdigit((unsigned char)*word) || !strcasecmp(word, "inf");
    snprintf(size, sizeof size, "1%.*s", (int)strcspn(word, "-"), word);
    return *word == '-' ||
           (isalpha((unsigned char)*word) && number_parse(SETTING_TYPE_SIZE, size, INT32_MAX, &bytes));
}

/* Counts all fields, and keeps the first COLUMNS. A field that is cut to fit is too long to be valid. */
static unsigned line_split(char *line, char fields[COLUMNS + 1][FIELD_BYTES])
{
    unsigned count = 0;

    line_clean(line);
    for (char *cell; (cell = strsep(&line, ","));) {
        char *field = NULL;
        for (const char *word; (word = strsep(&cell, " "));) {
            if (!*word)
                continue;
            if (!field || !word_continues(field, word)) {
                field = fields[count < COLUMNS ? count : COLUMNS];
                *field = '\0';
                count++;
            }
            size_t used = strlen(field);
            if ((size_t)snprintf(field + used, FIELD_BYTES - used, "%s", word) >= FIELD_BYTES - used)
                memcpy(field + FIELD_BYTES - sizeof "...", "...", sizeof "...");
        }
    }
    return count;
}

static ncclResult_t version_check(const char *path, unsigned line, char fields[][FIELD_BYTES], unsigned count)
{
    uint64_t version;

    if (count != 2 || strcasecmp(fields[0], TUNING_FILE_MAGIC) != 0)
        return error_set(ncclInvalidArgument,
                         "%s:%u: a tuning file starts with `" TUNING_FILE_MAGIC " %d`, and a comment with #",
                         path, line, TUNING_FILE_VERSION);
    if (!number_parse(SETTING_TYPE_NUMBER, fields[1], INT32_MAX, &version) || version != TUNING_FILE_VERSION)
        return error_set(ncclInvalidArgument,
                         "%s:%u: its version is %s, and this release reads %d; run `ferry-bench tune` again",
                         path, line, fields[1], TUNING_FILE_VERSION);
    return ncclSuccess;
}

static bool names_column(const char *field)
{
    for (int column = 0; column < COLUMNS; column++)
        if (strcasecmp(field, columns[column].name) == 0)
            return true;
    return false;
}

/* A spreadsheet's row of headings is optional. */
static ncclResult_t headings_check(const char *path, unsigned line, char fields[][FIELD_BYTES],
                                   unsigned count)
{
    for (int column = 0; column < COLUMNS; column++)
        if (count != COLUMNS || strcasecmp(fields[column], columns[column].name) != 0)
            return error_set(ncclInvalidArgument,
                             "%s:%u: the columns must be these, in this order: " TUNING_FILE_COLUMNS, path,
                             line);
    return ncclSuccess;
}

static ncclResult_t row_add(struct tuning_file *file, unsigned line, char fields[][FIELD_BYTES],
                            unsigned count)
{
    struct tuning_row row = {.line = line,
                             .arch = "*",
                             .links = TUNING_ANY_LINKS,
                             .ranks.last = UINT64_MAX,
                             .sizes.last = UINT64_MAX};

    if (names_column(fields[0]))
        return headings_check(file->path, line, fields, count);
    if (count != COLUMNS)
        return error_set(
            ncclInvalidArgument,
            "%s:%u: a row needs %d fields, and this has %u; write * for any of: " TUNING_FILE_COLUMNS,
            file->path, line, COLUMNS, count);
    for (int column = 0; column < COLUMNS; column++)
        if (strcmp(fields[column], "*") != 0 && !columns[column].parse(fields[column], &row))
            return error_set(ncclInvalidArgument, "%s:%u: \"%s\" is not valid as field %d, %s; use *, or %s",
                             file->path, line, fields[column], column + 1, columns[column].name,
                             columns[column].takes);

    if ((file->count & (file->count - 1)) == 0) {
        struct tuning_row *rows = reallocarray(file->rows, file->count ? 2 * file->count : 1, sizeof row);
        if (!rows)
            return error_from_errno("cannot allocate the rows of %s", file->path);
        file->rows = rows;
    }
    file->rows[file->count++] = row;
    return ncclSuccess;
}

ncclResult_t tuning_file_parse(const char *path, char *text, struct tuning_file *file)
{
    struct tuning_file parsed = {.path = path};
    ncclResult_t result = ncclSuccess;
    bool started = false;
    char *line;

    for (unsigned number = 1; result == ncclSuccess && (line = text_next_line(&text)); number++) {
        char fields[COLUMNS + 1][FIELD_BYTES];
        unsigned count = line_split(line, fields);
        if (count == 0)
            continue;
        /* Files that were joined with cat have several such lines. */
        bool is_version = !started || strcasecmp(fields[0], TUNING_FILE_MAGIC) == 0;
        result =
            is_version ? version_check(path, number, fields, count) : row_add(&parsed, number, fields, count);
        started = true;
    }
    if (!started)
        result = version_check(path, 1, NULL, 0);
    if (result == ncclSuccess)
        *file = parsed;
    else
        tuning_file_clear(&parsed);
    return result;
}

ncclResult_t tuning_file_read(const char *path, struct tuning_file *file)
{
    char *text;
    int error = -text_file_read(path, TUNING_FILE_MAX_BYTES, &text);

    if (error)
        return error_set(ncclInvalidArgument, "cannot read the tuning file %s: %s", path,
                         error == EILSEQ  ? "it has NUL bytes, as UTF-16 does; save it as UTF-8"
                         : error == EFBIG ? "it is larger than 1 MiB"
                                          : strerror(error));
    ncclResult_t result = tuning_file_parse(path, text, file);
    free(text);
    return result;
}

void tuning_file_clear(struct tuning_file *file)
{
    free(file->rows);
    *file = (struct tuning_file){0};
}

/* Formatting. */

static int number_format(uint64_t number, char *text, size_t size)
{
    int unit = 0;

    if (number == UINT64_MAX)
        return snprintf(text, size, "inf");
    for (; unit < 3 && number && number % 1024 == 0; unit++)
        number /= 1024;
    return snprintf(text, size, "%" PRIu64 "%s", number, (const char *[]){"", "K", "M", "G"}[unit]);
}

static void range_format(struct tuning_range range, bool always_both, char text[FIELD_BYTES])
{
    int used = number_format(range.first, text, FIELD_BYTES);

    if (range.first == 0 && range.last == UINT64_MAX) {
        snprintf(text, FIELD_BYTES, "*");
    } else if (always_both || range.last != range.first) {
        text[used++] = '-';
        number_format(range.last, text + used, FIELD_BYTES - (size_t)used);
    }
}

void tuning_row_format(const struct tuning_row *row, char *text, size_t size)
{
    char ranks[FIELD_BYTES], sizes[FIELD_BYTES], channels[FIELD_BYTES] = "*";

    range_format(row->ranks, false, ranks);
    range_format(row->sizes, true, sizes);
    if (row->channels)
        snprintf(channels, sizeof channels, "%u", row->channels);
    snprintf(text, size, "%-7s %-7s %-6s %-14s %-16s %-10s %-9s %s", row->arch,
             row->links == TUNING_ANY_LINKS ? "*" : link_kind_names[__builtin_ctz(row->links)], ranks,
             row->collective == OPERATION_NONE ? "*" : operation_name(row->collective), sizes,
             row->algorithm[0] ? row->algorithm : "*", tuning_protocol_names[row->protocol], channels);
}
