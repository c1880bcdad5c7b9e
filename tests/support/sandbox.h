/* Where a test's files are: a folder of its own, and the build tree that it runs from. */
#pragma once

#include <limits.h>

#include "ipc/version.h"

struct path {
    char text[PATH_MAX];
};

/* Makes the folder, unless it exists, and points FERRY_RUNTIME_DIR at it. Fit to be a suite's `.init`;
 * starting a job calls it too. However the test ends, the folder is then removed, which ends its daemons
 * once they have no client. */
void sandbox_open(void);

/* Removes the folder now. */
void sandbox_close(void);

/* The same, as a clean-up of /tmp would: the test goes on, and its daemons make the folder again. */
void sandbox_clean_up(void);

const char *sandbox_dir(void);

/* As a temporary, sandbox_path("log").text lasts to the end of the statement. */
struct path sandbox_path(const char *name);

/* A file of the build tree, such as "bin/ferryd". */
struct path build_path(const char *name);

/* Sends this process's stderr to a file, in which stderr_count() counts a text. */
void stderr_capture(void);
int stderr_count(const char *text);

/* Writes a tuning file with these rows in the sandbox, and has the jobs that follow use it. */
void tuning_file_set(const char *name, const char *rows);
