/* Prints JSON and tables. Whatever a client wrote stays text in both. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"

/* Returns the length of the well-formed UTF-8 sequence at `at` (RFC 3629), or 0 if there is none. */
static size_t utf8_decode(const unsigned char *at, uint32_t *point)
{
    static const uint32_t min[] = {0, 0, 0x80, 0x800, 0x10000};
    size_t length = *at < 0x80 ? 1 : *at < 0xc0 ? 0 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : *at < 0xf8 ? 4 : 0;
    *point = length == 1 ? *at : *at & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *point = *point << 6 | (at[i] & 0x3f);
    }
    return *point < min[length] || *point > 0x10ffff || (*point >= 0xd800 && *point < 0xe000) ? 0 : length;
}

/* Controls, and the marks that break or reorder a line. */
static bool point_is_hidden(uint32_t point)
{
    return point < 0x20 || (point >= 0x7f && point < 0xa0) || point == 0x61c ||
           (point >= 0x200b && point < 0x2010) || (point >= 0x2028 && point < 0x202f) ||
           (point >= 0x2060 && point < 0x2070);
}

size_t text_clean(const char *text, bool escape, char clean[CELL_BYTES])
{
    size_t used = 0, characters = 0;
    for (; *text >= ' ' && *text < 0x7f && used + 8 < CELL_BYTES; characters++)
        clean[used++] = *text++;
    while (*text && used + 8 < CELL_BYTES) {
        uint32_t point;
        size_t length = utf8_decode((const unsigned char *)text, &point);
        if (length && escape && point_is_hidden(point)) {
            size_t written = (size_t)sprintf(clean + used, point < 0x80 ? "\\x%02x" : "\\u%04x", point);
            used += written;
            characters += written;
        } else {
            memcpy(clean + used, length ? text : "\xef\xbf\xbd", length ? length : 3);
            used += length ? length : 3;
            characters++;
        }
        text += MAX(length, 1);
    }
    clean[used] = '\0';
    return characters;
}

json_t *text_json(const char *text)
{
    char clean[CELL_BYTES];
    if (!text)
        return json_null();
    text_clean(text, false, clean);
    return json_string_nocheck(clean);
}

json_t *text_format(const char *format, ...)
{
    char text[CELL_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return text_json(text);
}

json_t *number_if(bool known, uint64_t number)
{
    return known ? json_integer((json_int_t)number) : json_null();
}

void text_print(FILE *file, const char *text)
{
    char clean[CELL_BYTES];
    text_clean(text, true, clean);
    fputs(clean, file);
}

/* Writes an array of ranks as runs, such as 0-2,5. */
static size_t ranks_format(const json_t *ranks, char cell[CELL_BYTES])
{
    size_t used = 0;
    for (size_t first = 0, last; first < json_array_size(ranks) && used + 64 < CELL_BYTES; first = last + 1) {
        json_int_t from = json_integer_value(json_array_get(ranks, first)), to = from;
        for (last = first; last + 1 < json_array_size(ranks) &&
                           json_integer_value(json_array_get(ranks, last + 1)) == to + 1;
             last++)
            to++;
        used += (size_t)sprintf(cell + used, "%s%lld", used ? "," : "", from);
        if (to > from)
            used += (size_t)sprintf(cell + used, "-%lld", to);
    }
    return used;
}

/* Returns the cell's width. */
static size_t cell_format(const json_t *value, char cell[CELL_BYTES])
{
    if (json_is_integer(value))
        return (size_t)sprintf(cell, "%lld", json_integer_value(value));
    if (json_array_size(value))
        return ranks_format(value, cell);
    return text_clean(json_string_length(value) ? json_string_value(value) : "-", true, cell);
}

/* Tables keep their cells as text, each after its width, since a hundred thousand objects take too long. */

static void cell_keep(struct listing *listing, size_t column, const char *cell, size_t width)
{
    fwrite_unlocked(&(uint16_t){(uint16_t)width}, sizeof(uint16_t), 1, listing->cells);
    fwrite_unlocked(cell, strlen(cell) + 1, 1, listing->cells);
    listing->widths[column] = MAX(listing->widths[column], width);
}

static void row_keep(struct listing *listing, const json_t *row)
{
    const struct column *columns = listing->columns;
    char cell[CELL_BYTES];
    if (!listing->cells) {
        if (!(listing->cells = open_memstream(&listing->text, &listing->size)))
            die("out of memory");
        for (size_t i = 0; columns[i].key; i++)
            cell_keep(listing, i, columns[i].title, strlen(columns[i].title));
    }
    for (size_t i = 0; columns[i].key; i++)
        cell_keep(listing, i, cell, cell_format(json_object_get(row, columns[i].key), cell));
}

static void blanks_print(size_t count)
{
    while (count--)
        putchar_unlocked(' ');
}

/* Returns where the next row starts. */
static const char *row_print(const struct listing *listing, const char *at)
{
    const struct column *columns = listing->columns;
    for (size_t i = 0; columns[i].key; i++, at += strlen(at) + 1) {
        uint16_t width;
        memcpy(&width, at, sizeof width);
        at += sizeof width;
        size_t pad = listing->widths[i] - width;
        blanks_print(columns[i].number ? pad : 0);
        fputs_unlocked(at, stdout);
        if (columns[i + 1].key)
            blanks_print(columns[i].number ? 2 : pad + 2);
    }
    putchar_unlocked('\n');
    return at;
}

static void rows_print(struct listing *listing, const char *indent)
{
    if (!listing->cells)
        return;
    if (ferror(listing->cells) || fclose(listing->cells) != 0)
        die("out of memory");
    for (const char *at = listing->text; at < listing->text + listing->size; at = row_print(listing, at))
        fputs_unlocked(indent, stdout);
    free(listing->text);
}

void table_print(const json_t *rows, const struct column *columns, const char *indent)
{
    struct listing listing = {.columns = columns};
    for (size_t at = 0; at < json_array_size(rows); at++)
        row_keep(&listing, json_array_get(rows, at));
    rows_print(&listing, indent);
}

/* Only ASCII, since JSON may end up on a terminal too. */
static void json_print(json_t *value)
{
    char *text = json_dumps(value, JSON_ENSURE_ASCII);
    if (!text)
        die("out of memory");
    fputs(text, stdout);
    free(text);
    json_decref(value);
}

void listing_add(struct listing *listing, json_t *row)
{
    if (listing->json) {
        fputs(listing->count ? ",\n" : "[\n", stdout);
        json_print(row);
    } else {
        row_keep(listing, row);
        json_decref(row);
    }
    listing->count++;
}

void listing_finish(struct listing *listing, const char *if_empty)
{
    if (listing->json)
        puts(listing->count ? "\n]" : "[]");
    else if (!listing->count)
        puts(if_empty);
    else
        rows_print(listing, "");
}

void object_print(json_t *object, bool json)
{
    if (json) {
        json_print(object);
        putchar('\n');
        return;
    }
    OBJECT_EACH (object, at) {
        char cell[CELL_BYTES];
        cell_format(json_object_iter_value(at), cell);
        printf("%-18s%s\n", json_object_iter_key(at), cell);
    }
    json_decref(object);
}
