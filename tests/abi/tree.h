/* Looks at the build tree that this program is in, with the tools that a user would. */
#pragma once

#include <stdbool.h>

/* Makes the top of the tree the working directory. */
void tree_enter(void);

/* Runs a shell command, and fails the test if its program is not installed. Returns whether it succeeded. */
__attribute__((format(printf, 1, 2))) bool command_run(const char *format, ...);

/* What the last command wrote to stdout and stderr. */
extern char command_output[];
