/* Runs a program to its end and keeps what it printed. */
#pragma once

struct command {
    int status; /* as a shell gives it: the exit status, or 128 plus the signal */
    char *out;
    char *err;
};

/* `argv` ends with NULL, and its first word is a path or is looked up in PATH. Fails after a minute. */
struct command command_run(const char *const argv[]);
void command_free(struct command *command);
