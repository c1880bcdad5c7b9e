/* Puts measured rows into a tuning file, and keeps what else it holds. */
#pragma once

#include "libclient/algo/tuning_file.h"

#include <stdio.h>

/* Exits unless `path` can be written, and is a valid tuning file or does not exist. */
void tune_file_check(const char *path);

/*
 * The rows go first, where they take precedence. They replace the old ones of their kind of node and
 * collective that lie within their sizes. Readers see the old file or the new, never a part. False, with
 * errno, on failure.
 */
bool tune_file_write(const char *path, const struct tuning_row *rows, size_t count);

/* Writes a whole file with just these rows. */
void tune_rows_print(FILE *file, const struct tuning_row *rows, size_t count);
