/* Finds the build tree, and runs commands in it. */
#include "tests/abi/tree.h"

#include <criterion/criterion.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NOT_FOUND = 127 };

char command_output[1 << 16];

void tree_enter(void)
{
    char self[PATH_MAX];
    cr_assert(realpath("/proc/self/exe", self) && chdir(dirname(dirname(self))) == 0);
}

bool command_run(const char *format, ...)
{
    char command[4096] = "export LC_ALL=C; exec 2>&1; ";
    size_t length = strlen(command);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command + length, sizeof command - length, format, arguments);
    va_end(arguments);

    FILE *output = popen(command, "r"); /* NOLINT(cert-env33-c,bugprone-command-processor): our own text */
    if (!output)
        abort();
    command_output[fread(command_output, 1, sizeof command_output - 1, output)] = '\0';
    int status = pclose(output);
    cr_assert(!WIFEXITED(status) || WEXITSTATUS(status) != NOT_FOUND, "a program is missing: %s",
              command_output);
    return status == 0;
}
