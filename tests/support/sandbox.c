/* Makes a test's folder, and leaves a process behind to remove it. */
#include "tests/support/sandbox.h"

#include "tests/support/check.h"
#include "tests/support/process.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char folder[32];

static int entry_remove(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    remove(path);
    return 0;
}

/* A daemon that is just starting may add a file behind the walk. */
static void folder_remove(void)
{
    for (int tries = 0; tries < 10 && !access(folder, F_OK); tries++)
        nftw(folder, entry_remove, 16, FTW_DEPTH | FTW_PHYS);
}

/* The pipe closes once the test and all that it forked are gone. */
__attribute__((noreturn)) static void janitor_run(int lifeline)
{
    char byte;
    setsid();
    dup2(lifeline, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    while (read(STDIN_FILENO, &byte, 1) < 0 && errno == EINTR)
        ;
    folder_remove();
    _exit(0);
}

/* Forks twice, so that the test has no child but its own. */
static void janitor_start(void)
{
    int lifeline[2];
    CHECK(!pipe2(lifeline, O_CLOEXEC));
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0 && fork() == 0)
        janitor_run(lifeline[0]);
    if (child == 0)
        _exit(0);
    close(lifeline[0]);
    waitpid(child, NULL, 0);
}

void sandbox_open(void)
{
    if (*folder)
        return;
    /* Not under TMPDIR, which may be too long for the address of a socket. */
    snprintf(folder, sizeof(folder), "/tmp/ferry-test.XXXXXX");
    CHECKF(mkdtemp(folder), "cannot make %s: %s", folder, strerror(errno));
    janitor_start();
    CHECK(!setenv("FERRY_RUNTIME_DIR", folder, 1));
    CHECK(!setenv("NCCL_SOCKET_IFNAME", "lo", 0));
}

void sandbox_close(void)
{
    folder_remove();
    *folder = '\0';
}

void sandbox_clean_up(void)
{
    nftw(folder, entry_remove, 16, FTW_DEPTH | FTW_PHYS);
}

const char *sandbox_dir(void)
{
    sandbox_open();
    return folder;
}

static struct path path_join(const char *parent, const char *name)
{
    struct path path;
    CHECK(snprintf(path.text, sizeof(path.text), "%s/%s", parent, name) < (int)sizeof(path.text));
    return path;
}

struct path sandbox_path(const char *name)
{
    return path_join(sandbox_dir(), name);
}

struct path build_path(const char *name)
{
    char program[PATH_MAX] = "";
    CHECK(readlink("/proc/self/exe", program, sizeof(program) - 1) > 0);
    return path_join(dirname(dirname(program)), name);
}

static struct path stderr_path(void)
{
    char name[32];
    snprintf(name, sizeof name, "stderr.%d", getpid());
    return sandbox_path(name);
}

void stderr_capture(void)
{
    int file = open(stderr_path().text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    CHECK(file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    close(file);
}

int stderr_count(const char *text)
{
    return file_count(stderr_path().text, text);
}

void tuning_file_set(const char *name, const char *rows)
{
    FILE *file = fopen(sandbox_path(name).text, "w");
    CHECK(file && fprintf(file, "ferry-tuning 1\n%s\n", rows) > 0 && fclose(file) == 0);
    setenv("FERRY_TUNING_FILE", sandbox_path(name).text, 1);
}
