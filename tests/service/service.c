/* Runs command lines for the tests. */
#include "tests/service/service.h"

#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum { LINE_BYTES = 4096 };

#define LINE_FORMAT(line, format)                                                                            \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        vsnprintf(line, sizeof(line), format, arguments);                                                    \
        va_end(arguments);                                                                                   \
    } while (0)

void service_open(void)
{
    char *path;
    CHECK(asprintf(&path, "%s:%s", build_path("bin").text, getenv("PATH")) > 0);
    CHECK(!setenv("PATH", path, 1) && !setenv("TREE", build_path(".").text, 1) &&
          !setenv("SOURCES", SOURCE_TREE, 1));
    CHECK(!setenv("FERRY_BACKEND", "host", 1) && !setenv("NCCL_SOCKET_IFNAME", "lo", 1) &&
          !chdir(sandbox_dir()));
    free(path);
}

static const struct command *line_run(const char *line)
{
    static struct command command;
    command_free(&command);
    command = command_run((const char *const[]){"bash", "-c", "exec 2>&1; eval \"$0\"", line, NULL});
    return &command;
}

const char *shell(int status, const char *format, ...)
{
    char line[LINE_BYTES];
    LINE_FORMAT(line, format);
    const struct command *command = line_run(line);
    CHECKF(command->status == status, "`%s` gave status %d, not %d:\n%s", line, command->status, status,
           command->out);
    return command->out;
}

bool shell_succeeds(const char *format, ...)
{
    char line[LINE_BYTES];
    LINE_FORMAT(line, format);
    return line_run(line)->status == 0;
}

pid_t shell_start(const char *format, ...)
{
    char line[LINE_BYTES];
    LINE_FORMAT(line, format);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execlp("bash", "bash", "-c", "eval \"exec $0\"", line, NULL);
        _exit(127);
    }
    return child;
}

int shell_wait(pid_t pid)
{
    int status = 0;
    CHECK_EVENTUALLY(waitpid(pid, &status, WNOHANG) == pid, SOON);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int port_own(void)
{
    return 10000 + getpid() % 18000;
}

void system_daemon_start(const char *settings)
{
    CHECK(!chmod(sandbox_dir(), 0755));
    shell(0, "%s ferryd --system --detach --folder . --port %d", settings, port_own());
}

void program_require(const char *program)
{
    if (!shell_succeeds("command -v %s", program))
        cr_skip_test("%s is not installed", program);
}
