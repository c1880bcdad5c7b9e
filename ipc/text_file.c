/* Reads a file into memory, and cuts it into lines. */
#include "ipc/text_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

int text_file_read(const char *path, size_t limit, char **text)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return -errno;
    char *bytes = malloc(limit + 1);
    size_t size = bytes ? fread(bytes, 1, limit + 1, file) : 0;
    int result = !bytes || ferror(file)   ? -errno
                 : memchr(bytes, 0, size) ? -EILSEQ
                 : size > limit           ? -EFBIG
                                          : 0;

    fclose(file);
    if (bytes && result == 0) {
        size_t mark = strlen(BYTE_ORDER_MARK);
        mark = size >= mark && memcmp(bytes, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
        result = (*text = strndup(bytes + mark, size - mark)) ? 0 : -ENOMEM;
    }
    free(bytes);
    return result;
}

char *text_next_line(char **text)
{
    char *line = *text, *end = line + strcspn(line, "\r\n");

    if (!*line)
        return NULL;
    *text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
    *end = '\0';
    return line;
}
