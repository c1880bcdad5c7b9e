/* The scratch home of the settings tests. */
#include "tests/settings/home.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ipc/settings.h"

static char home[] = "/tmp/ferry-settings-XXXXXX";
static int real_stderr = -1;

void home_enter(void)
{
    if (access("/etc/nccl.conf", F_OK) == 0 || access("/etc/rccl.conf", F_OK) == 0)
        cr_skip_test("this machine's conf file in /etc would change the results");
    cr_assert(mkdtemp(home) && chdir(home) == 0);
    clearenv();
    setenv("HOME", home, 1);
}

static int entry_remove(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

void home_leave(void)
{
    if (real_stderr >= 0)
        dup2(real_stderr, STDERR_FILENO);
    nftw(home, entry_remove, 8, FTW_DEPTH | FTW_PHYS);
}

static void descriptor_redirect(int target, const char *path)
{
    int fd = creat(path, 0600);
    if (fd < 0 || dup2(fd, target) < 0)
        abort();
    close(fd);
}

void output_capture(void)
{
    real_stderr = dup(STDERR_FILENO);
    descriptor_redirect(STDOUT_FILENO, "out");
    descriptor_redirect(STDERR_FILENO, "err");
}

void file_put(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    if (!file || fputs(text, file) < 0 || fclose(file) != 0)
        abort();
}

const char *file_get(const char *path)
{
    static char text[1 << 16];
    FILE *file = fopen(path, "r");
    if (!file)
        return "";
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

void variable_set(const char *name, const char *value)
{
    setenv(name, value, 1);
    settings_reload();
}

const char *settings_complaint(void)
{
    static char message[512];
    message[0] = '\0';
    int result = settings_check(message, sizeof message);
    cr_expect_eq(result, *message ? -EINVAL : 0);
    return message;
}
