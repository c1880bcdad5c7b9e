/* Reads a text file that a person wrote, on any system. */
#pragma once

#include <stddef.h>

/* Gives the whole file, without a byte order mark, for the caller to free. Returns 0, -EILSEQ if it has a NUL
 * byte, as UTF-16 does, -EFBIG if it has more than `limit` bytes, or another negative errno. */
int text_file_read(const char *path, size_t limit, char **text);

/* Cuts the next line from *text, whichever way it ends. Gives NULL after the last. */
char *text_next_line(char **text);
