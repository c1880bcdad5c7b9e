/* Reads /proc. */
#include "tests/support/process.h"

#include "tests/support/check.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

char *file_read(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return NULL;
    char *text = NULL;
    size_t capacity = 0;
    if (getdelim(&text, &capacity, '\0', file) < 0) {
        free(text);
        text = strdup("");
    }
    fclose(file);
    return text;
}

/* Frees `all`, which may be NULL. */
static int occurrences_take(char *all, const char *text)
{
    int count = 0;
    for (const char *at = all; at && (at = strstr(at, text)); at++)
        count++;
    free(all);
    return count;
}

int file_count(const char *path, const char *text)
{
    char *all = file_read(path);
    CHECK(all);
    return occurrences_take(all, text);
}

static char *proc_read(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    return file_read(path);
}

static int entries_count(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    DIR *folder = opendir(path);
    CHECKF(folder, "cannot list %s", path);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

struct process_usage process_usage(pid_t pid)
{
    /* Listing one's own descriptors takes one. */
    struct process_usage usage = {.descriptors = entries_count(pid, "fd") - (pid == getpid()),
                                  .threads = entries_count(pid, "task")};
    char *maps = proc_read(pid, "maps"), *pages = proc_read(pid, "statm"), *rest = NULL;
    CHECKF(maps && pages, "process %d is gone", pid);
    for (const char *at = maps; (at = strchr(at, '\n')); at++)
        usage.mappings++;
    usage.virtual_bytes = strtoull(pages, &rest, 10) * (size_t)getpagesize();
    usage.resident_bytes = strtoull(rest, NULL, 10) * (size_t)getpagesize();
    free(maps);
    free(pages);
    return usage;
}

int process_mapping_count(pid_t pid, const char *name)
{
    return occurrences_take(proc_read(pid, "maps"), name);
}

char process_state(pid_t pid)
{
    char *line = proc_read(pid, "stat"), state = 0;
    const char *name_end = line ? strrchr(line, ')') : NULL;
    if (name_end)
        state = name_end[2];
    free(line);
    return state;
}

bool process_alive(pid_t pid)
{
    struct pollfd ended = {(int)syscall(SYS_pidfd_open, pid, 0), POLLIN, 0};
    if (ended.fd < 0)
        return false;
    bool alive = poll(&ended, 1, 0) != 1;
    close(ended.fd);
    return alive;
}

/* A change of user clears both settings: one lets it read its own /proc, and one ends it with the test. */
void user_become(uid_t uid)
{
#ifdef __SANITIZE_ADDRESS__
    /* The new user cannot write where the reports go. */
    __sanitizer_set_report_path("stderr");
#endif
    CHECK(!setresuid(uid, uid, uid) && !prctl(PR_SET_DUMPABLE, 1) && !prctl(PR_SET_PDEATHSIG, SIGKILL));
}
