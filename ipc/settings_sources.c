/* Reads NAME=value pairs from the environment, and from conf files written as loosely as shell scripts. */
#include "ipc/settings_sources.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/text_file.h"

#define BLANKS " \t\r\n"
#define ENVIRONMENT "the environment"

enum { CONF_FILE_MAX_BYTES = 16 << 20 };

static char *blanks_skip(char *text)
{
    return text + strspn(text, BLANKS);
}

static char *blanks_trim(char *text)
{
    text = blanks_skip(text);
    size_t length = strlen(text);
    while (length && strchr(BLANKS, text[length - 1]))
        text[--length] = '\0';
    return text;
}

static bool is_quote(char character)
{
    return character == '"' || character == '\'';
}

/* Quotes reach the environment through such things as `docker run --env-file`. */
static char *value_clean(char *text)
{
    text = blanks_trim(text);
    size_t length = strlen(text);
    if (length < 2 || !is_quote(text[0]) || text[length - 1] != text[0])
        return text;
    text[length - 1] = '\0';
    return blanks_trim(text + 1);
}

/* As in a shell, a comment starts at a # that follows a blank and is outside quotes. */
static void comment_cut(char *value)
{
    char *start = blanks_skip(value);
    char *closing = is_quote(*start) ? strchr(start + 1, *start) : NULL;
    for (char *at = closing ? closing : value; *at; at++) {
        if (strchr(BLANKS, at[0]) && at[1] == '#') {
            *at = '\0';
            return;
        }
    }
}

static void line_visit(const struct settings_visitor *visitor, char *line, const char *origin)
{
    char *name = blanks_skip(line);
    if (strncmp(name, "export", 6) == 0 && isblank((unsigned char)name[6]))
        name = blanks_skip(name + 6);
    char *end = name;
    for (; isalnum((unsigned char)*end) || *end == '_'; end++)
        *end = (char)toupper((unsigned char)*end);
    if (end == name)
        return;

    char *sign = blanks_skip(end);
    struct assignment assignment = {.name = name, .origin = origin};
    if (*sign == '=') {
        comment_cut(sign + 1);
        assignment.value = value_clean(sign + 1);
    }
    *end = '\0';
    visitor->assignment(visitor->context, &assignment);
}

/* Returns 0 or a negative errno. */
static int file_read(const struct settings_visitor *visitor, const char *path)
{
    char *text, *line;
    int result = text_file_read(path, CONF_FILE_MAX_BYTES, &text);
    if (result != 0)
        return result;
    char *rest = text;
    for (unsigned number = 1; (line = text_next_line(&rest)); number++) {
        char origin[PATH_MAX + 16];
        snprintf(origin, sizeof origin, "%s:%u", path, number);
        line_visit(visitor, line, origin);
    }
    free(text);
    return 0;
}

static void file_visit(const struct settings_visitor *visitor, const char *path, bool by_name)
{
    int error = -file_read(visitor, path);
    if (error && visitor->unreadable && (by_name || (error != ENOENT && error != ENOTDIR)))
        visitor->unreadable(visitor->context, path, error);
}

static void folder_visit(const struct settings_visitor *visitor, const char *folder, const char *prefix)
{
    static const char *const names[] = {"nccl.conf", "rccl.conf"};
    for (size_t i = 0; folder && i < sizeof names / sizeof *names; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s%s", folder, prefix, names[i]);
        file_visit(visitor, path, false);
    }
}

void settings_visit_environment(const struct settings_visitor *visitor)
{
    for (char **entry = environ; entry && *entry; entry++) {
        char *name = strdup(*entry);
        char *sign = name ? strchr(name, '=') : NULL;
        if (sign) {
            *sign = '\0';
            struct assignment assignment = {name, value_clean(sign + 1), ENVIRONMENT};
            visitor->assignment(visitor->context, &assignment);
        }
        free(name);
    }
}

void settings_visit_variable(const struct settings_visitor *visitor, const char *name)
{
    const char *text = getenv(name);
    char *copy = text ? strdup(text) : NULL;
    if (copy)
        visitor->assignment(visitor->context, &(struct assignment){name, value_clean(copy), ENVIRONMENT});
    free(copy);
}

void settings_visit_files(const struct settings_visitor *visitor)
{
    const char *named = secure_getenv("NCCL_CONF_FILE");
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", named ? named : "");
    const char *path = value_clean(copy);
    if (*path)
        file_visit(visitor, path, true);
    else
        folder_visit(visitor, secure_getenv("HOME"), ".");
    folder_visit(visitor, "/etc", "");
}
