/* Runs a program with its output in memory files. */
#include "tests/support/command.h"

#include "tests/support/check.h"
#include "tests/support/clock.h"

#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char *output_take(int fd)
{
    struct stat status;
    CHECK(!fstat(fd, &status));
    char *text = calloc(1, (size_t)status.st_size + 1);
    CHECK(text && pread(fd, text, (size_t)status.st_size, 0) == status.st_size);
    close(fd);
    return text;
}

static pid_t child_start(const char *const argv[], int out, int err)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, out, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, err, STDERR_FILENO);
    pid_t pid = 0;
    int code = posix_spawnp(&pid, argv[0], &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    CHECKF(!code, "cannot run %s: %s", argv[0], strerror(code));
    return pid;
}

static int child_wait(pid_t pid, const char *name)
{
    int status = 0;
    for (double deadline = clock_now() + 60; waitpid(pid, &status, WNOHANG) != pid; clock_sleep(0.001)) {
        if (clock_now() > deadline) {
            kill(pid, SIGKILL);
            FAIL("%s did not end within a minute", name);
        }
    }
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

struct command command_run(const char *const argv[])
{
    int out = memfd_create("stdout", MFD_CLOEXEC), err = memfd_create("stderr", MFD_CLOEXEC);
    CHECK(out >= 0 && err >= 0);
    int status = child_wait(child_start(argv, out, err), argv[0]);
    return (struct command){status, output_take(out), output_take(err)};
}

void command_free(struct command *command)
{
    free(command->out);
    free(command->err);
    *command = (struct command){0};
}
