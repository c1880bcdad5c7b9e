/* Finds ferryd beside the library or on PATH, and starts it. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libclient/rpc/session.h"

static char **environment;

/* The daemon must not inherit the job's preloaded libraries, log file or secret. FERRY_RUNTIME_DIR is passed
 * as an option instead, since the job may have unset it by the time that it restarts the daemon. */
static bool variable_is_passed(const char *entry)
{
    return strncmp(entry, "LD_PRELOAD=", 11) != 0 && strncmp(entry, "NCCL_DEBUG_FILE=", 16) != 0 &&
           strncmp(entry, "FERRY_COMM_SECRET=", 18) != 0 &&
           (strncmp(entry, "FERRY_RUNTIME_DIR=", 18) != 0 || !entry[18]);
}

void spawn_save_environment(void)
{
    size_t count = 0, kept = 0;
    if (environment)
        return;
    while (environ && environ[count])
        count++;
    char **copy = calloc(count + 2, sizeof *copy);
    if (!copy)
        return;
    copy[kept++] = "NCCL_DEBUG_FILE=";
    for (size_t i = 0; i < count && environ[i]; i++)
        if (variable_is_passed(environ[i]) && (copy[kept] = strdup(environ[i])))
            kept++;
    environment = copy;
}

/* Finds this library's path. dladdr() could give a relative path, or a symbolic link in another folder. */
static int own_path(char path[PATH_MAX])
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return -errno;
    char *line = NULL, *rest;
    size_t capacity = 0;
    int result = -ENOENT;
    while (result && getline(&line, &capacity, maps) > 0) {
        uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, NULL, 16);
        const char *name = strchr(line, '/');
        if (name && start <= (uintptr_t)own_path && (uintptr_t)own_path < end) {
            snprintf(path, PATH_MAX, "%s", name);
            result = 0;
        }
    }
    free(line);
    fclose(maps);
    return result;
}

/* The library is in lib/ or lib/ferry/, and the daemon in bin/. A library that was copied alone gets the
 * bare name, which is then looked up on PATH. */
static int daemon_path(char path[PATH_MAX])
{
    char own[PATH_MAX];
    int result = own_path(own);
    if (result)
        return result;
    char *folder = dirname(own);
    if (strcmp(strrchr(folder, '/'), "/ferry") == 0)
        folder = dirname(folder);
    if (snprintf(path, PATH_MAX, "%s/bin/ferryd", dirname(folder)) >= PATH_MAX)
        return -ENAMETOOLONG;
    if (access(path, F_OK) != 0)
        snprintf(path, PATH_MAX, "ferryd");
    return 0;
}

static int daemon_spawn(const char *program, const struct location *location, int stderr_pipe, pid_t *child)
{
    /* The daemon finds the default folder itself, since it must do so again if /tmp is cleaned. */
    const char *folder_option = location->kind == LOCATION_DEFAULT ? NULL : "--folder";
    const char *arguments[] = {program,       "--detach",       "--name", location->name,
                               folder_option, location->folder, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
    posix_spawnattr_setsigmask(&attributes, &all); /* until it has installed its handlers */
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, stderr_pipe, STDERR_FILENO);
    for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO && !error; fd++)
        error = posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
    if (!error)
        error = posix_spawnp(child, program, &actions, &attributes, (char **)arguments, environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return -error;
}

/* The application may reap the child first, or ignore SIGCHLD. Then only output on stderr shows a failure. */
static int daemon_await(const char *program, pid_t child, int stderr_pipe, char *reason)
{
    int status = 0;
    char output[512];
    bool reaped = TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child;
    ssize_t length = read(stderr_pipe, output, sizeof output);
    if (reaped ? status == 0 : length <= 0)
        return 0;
    if (length > 0)
        snprintf(reason, LOCATION_ERROR_BYTES, "cannot start the daemon: %.*s",
                 (int)length - (output[length - 1] == '\n'), output);
    else
        snprintf(reason, LOCATION_ERROR_BYTES, "cannot start the daemon: %.512s ended with %s %d", program,
                 WIFSIGNALED(status) ? "signal" : "status",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    return -ECHILD;
}

static int start_fail(const char *program, int result, char *reason)
{
    errno = -result;
    snprintf(reason, LOCATION_ERROR_BYTES, "cannot start the daemon %.512s: %m%s", program,
             result == -ENOENT ? "; keep bin/ beside the library's lib/, or put it on PATH" : "");
    return result;
}

int spawn_daemon(const struct location *location, char *reason)
{
    char program[PATH_MAX] = "ferryd";
    int stderr_pipe[2], result = daemon_path(program);
    if (result)
        return start_fail(program, result, reason);
    if (pipe2(stderr_pipe, O_CLOEXEC | O_NONBLOCK) != 0)
        return start_fail(program, -errno, reason);
    pid_t child = 0;
    result = daemon_spawn(program, location, stderr_pipe[1], &child);
    close(stderr_pipe[1]);
    result =
        result ? start_fail(program, result, reason) : daemon_await(program, child, stderr_pipe[0], reason);
    close(stderr_pipe[0]);
    return result;
}
