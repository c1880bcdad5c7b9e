/* Starts daemons with emulated NICs, and reads about their threads in /proc. */
#include "tests/progress/nodes.h"

#include <dirent.h>

void emulated_run(const char *nics, int ranks, void (*body)(struct rank *rank), const void *argument)
{
    CHECK(!setenv("EMULATED_NIC_COPY", "1", 1));
    emulated_node_start(0, nics);
    emulated_node_start(1, nics);
    job_run_on(2, ranks, body, argument);
}

static char *thread_read(pid_t thread, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", thread, thread, name);
    return file_read(path);
}

struct progress_threads progress_threads(void)
{
    struct progress_threads found = {0};
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", ferryctl_daemon_pid());
    DIR *tasks = opendir(path);
    CHECK(tasks);
    for (const struct dirent *task; (task = readdir(tasks));) {
        pid_t id = (pid_t)strtol(task->d_name, NULL, 10);
        char *name = thread_read(id, "comm");
        if (name && strcmp(name, "ferryd-progress\n") == 0)
            found.ids[found.count++] = id;
        free(name);
    }
    closedir(tasks);
    return found;
}

long long thread_sleeps(pid_t thread)
{
    static const char name[] = "\nvoluntary_ctxt_switches:";
    char *status = thread_read(thread, "status");
    const char *line = status ? strstr(status, name) : NULL;
    CHECK(line);
    long long count = strtoll(line + strlen(name), NULL, 10);
    free(status);
    return count;
}

struct thread_seconds thread_seconds(pid_t thread)
{
    char *times = thread_read(thread, "schedstat"), *rest;
    CHECK(times);
    struct thread_seconds seconds = {.running = strtod(times, &rest) / 1e9};
    seconds.runnable = strtod(rest, NULL) / 1e9;
    free(times);
    return seconds;
}

long long nic_put_bytes(int nic)
{
    char name[16];
    size_t index;
    json_t *rows = ferryctl_json("nics"), *row;
    long long bytes = -1;
    snprintf(name, sizeof name, "emu%d", nic);
    json_array_foreach(rows, index, row) if (strcmp(json_member_string(row, "name"), name) == 0) bytes =
        json_member_integer(row, "put_bytes");
    json_decref(rows);
    return bytes;
}
