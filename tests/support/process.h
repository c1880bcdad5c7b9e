/* What /proc says about a process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct process_usage {
    int descriptors;
    int mappings;
    int threads;
    size_t resident_bytes;
    size_t virtual_bytes;
};

/* The process must be alive. It may be the caller. */
struct process_usage process_usage(pid_t pid);

/* How many of its mappings have `name` in their path; 0 if there is no such process. */
int process_mapping_count(pid_t pid, const char *name);

/* The letter that ps shows, or 0 if there is no such process. */
char process_state(pid_t pid);

/* A zombie is not alive, but only once all its threads have ended and so closed its sockets. */
bool process_alive(pid_t pid);

/* A whole file as a string, which the caller frees. NULL if it cannot be opened. */
char *file_read(const char *path);

/* How often `text` occurs in a file, which must exist. */
int file_count(const char *path, const char *text);

/* For a rank. The uid need not exist. */
void user_become(uid_t uid);
