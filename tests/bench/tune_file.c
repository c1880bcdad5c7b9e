/* Merges new rows with a tuning file's lines, and replaces the file by a rename. */
#include "tests/bench/tune_file.h"

#include "ipc/text_file.h"
#include "libclient/algo/select.h"
#include "libclient/runtime/error.h"
#include "tests/bench/options.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADING "# arch  links   ranks  collective     sizes            algorithm  protocol  channels"

/* A link stays one: the file that it leads to is replaced. */
static void path_resolve(const char *path, char resolved[PATH_MAX])
{
    if (!realpath(path, resolved))
        snprintf(resolved, PATH_MAX, "%s", path);
}

/* An empty file, as from mktemp, counts as none. */
static bool has_content(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && status.st_size > 0;
}

void tune_file_check(const char *path)
{
    char resolved[PATH_MAX];
    struct tuning_file old = {0};
    struct stat status;

    path_resolve(path, resolved);
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        usage_fail("cannot write %s: it is not a regular file", path);
    if ((access(path, W_OK) != 0 && errno != ENOENT) || access(dirname(resolved), W_OK | X_OK) != 0)
        usage_fail("cannot write %s: %s", path, strerror(errno));
    if (has_content(path) &&
        (tuning_file_read(path, &old) != ncclSuccess || selection_check_file(&old) != ncclSuccess))
        usage_fail("%s. Fix that file, or name another with --to", error_text());
    tuning_file_clear(&old);
}

void tune_rows_print(FILE *file, const struct tuning_row *rows, size_t count)
{
    fprintf(file, TUNING_FILE_MAGIC " %d\n" HEADING "\n", TUNING_FILE_VERSION);
    for (size_t i = 0; i < count; i++) {
        char line[256];
        tuning_row_format(&rows[i], line, sizeof(line));
        fprintf(file, "%s\n", line);
    }
}

/* The rows of one collective follow each other without gaps. */
static bool row_is_replaced(const struct tuning_row *old, const struct tuning_row *rows, size_t count)
{
    bool starts_within = false, ends_within = false;

    for (const struct tuning_row *row = rows; row < rows + count; row++) {
        if (strcmp(row->arch, old->arch) != 0 || row->links != old->links ||
            row->collective != old->collective || row->ranks.first != old->ranks.first ||
            row->ranks.last != old->ranks.last)
            continue;
        starts_within |= row->sizes.first <= old->sizes.first;
        ends_within |= row->sizes.last >= old->sizes.last;
    }
    return starts_within && ends_within;
}

static bool old_lines_print(FILE *file, const char *path, const struct tuning_row *rows, size_t count)
{
    struct tuning_file old;
    char *text;

    errno = EINVAL;
    if (tuning_file_read(path, &old) != ncclSuccess)
        return false;
    int error = -text_file_read(path, TUNING_FILE_MAX_BYTES, &text);
    if (!error) {
        char *rest = text;
        size_t next = 0;
        unsigned number = 1;
        for (const char *line; (line = text_next_line(&rest)); number++) {
            const struct tuning_row *row =
                next < old.count && old.rows[next].line == number ? &old.rows[next++] : NULL;
            bool is_top =
                !strcmp(line, HEADING) ||
                (!strncmp(line, TUNING_FILE_MAGIC, strlen(TUNING_FILE_MAGIC)) && !strchr(line, '#'));
            if (!is_top && !(row && row_is_replaced(row, rows, count)))
                fprintf(file, "%s\n", line);
        }
        free(text);
    }
    tuning_file_clear(&old);
    errno = error;
    return !error;
}

static mode_t mode_of(const char *path)
{
    struct stat status;
    mode_t mask = umask(0);

    umask(mask);
    return stat(path, &status) == 0 ? status.st_mode & 07777 : 0666 & ~mask;
}

bool tune_file_write(const char *path, const struct tuning_row *rows, size_t count)
{
    char resolved[PATH_MAX], partial[PATH_MAX + 8];

    path_resolve(path, resolved);
    snprintf(partial, sizeof(partial), "%s.XXXXXX", resolved);
    int fd = mkstemp(partial);
    if (fd < 0)
        return false;
    FILE *file = fdopen(fd, "w");
    if (file)
        tune_rows_print(file, rows, count);
    bool written = file && (!has_content(resolved) || old_lines_print(file, resolved, rows, count)) &&
                   fflush(file) == 0 && !ferror(file) && fchmod(fd, mode_of(resolved)) == 0 &&
                   fsync(fd) == 0 && rename(partial, resolved) == 0;
    int error = errno;
    if (!written)
        unlink(partial);
    if (file)
        fclose(file);
    else
        close(fd);
    errno = error;
    return written;
}
