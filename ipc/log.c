/* Writes each log line with one system call, so that lines are never held back or mixed between ranks. */
#include "ipc/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "ipc/settings.h"
#include "ipc/version.h"

enum { LINE_BYTES = 2048 };

struct line {
    char text[LINE_BYTES];
    size_t length;
};

/* NCCL_DEBUG_FILE. It is opened again in a forked child, and when the setting is reread. */
static struct {
    const char *pattern;
    pid_t pid;
    int fd;
} file = {.fd = -1};

static pthread_mutex_t file_lock = PTHREAD_MUTEX_INITIALIZER, time_lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(file_lock);
FORK_RESET(time_lock);

static void (*diverted)(bool warning, const char *text);

/* Text that does not fit is cut, leaving a byte for the newline. */
__attribute__((format(printf, 2, 0))) static void line_add_list(struct line *line, const char *format,
                                                                va_list arguments)
{
    vsnprintf(line->text + line->length, sizeof line->text - line->length, format, arguments);
    line->length += strlen(line->text + line->length);
}

__attribute__((format(printf, 2, 3))) static void line_add(struct line *line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    line_add_list(line, format, arguments);
    va_end(arguments);
}

static void line_add_host(struct line *line)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    line_add(line, "%.*s", (int)strcspn(host, "./"), host);
}

/* These calls take a lock of the C library's. A child that was forked during one must do without them. */
static void line_add_time(struct line *line)
{
    static volatile bool converting;
    char text[32];
    struct tm fields;
    time_t now = time(NULL);
    fork_resets_install();
    pthread_mutex_lock(&time_lock);
    if (!converting) {
        converting = true;
        if (localtime_r(&now, &fields) && strftime(text, sizeof text, "%F %T", &fields))
            line_add(line, "[%s] ", text);
        converting = false;
    }
    pthread_mutex_unlock(&time_lock);
}

/* People search logs for "NCCL INFO" and "NCCL WARN". */
static void line_start(struct line *line, enum debug_level level)
{
    if (level == DEBUG_WARN)
        line_add_time(line);
    line_add_host(line);
    line_add(line, ":%d:%d [ferry] NCCL %s ", getpid(), gettid(), level == DEBUG_WARN ? "WARN" : "INFO");
}

static void line_write(struct line *line, int fd)
{
    line->text[line->length] = '\n';
    (void)!TEMP_FAILURE_RETRY(write(fd, line->text, line->length + 1));
}

static void path_expand(const char *pattern, struct line *path)
{
    for (const char *at = pattern; *at; at++) {
        if (at[0] != '%' || !at[1] || !strchr("hp%", at[1]))
            line_add(path, "%c", *at);
        else if (*++at == 'h')
            line_add_host(path);
        else if (*at == 'p')
            line_add(path, "%d", getpid());
        else
            line_add(path, "%%");
    }
}

/* Writers hold a shared lock, so that an earlier run's lines are dropped and another rank's are kept. */
static int file_open(const char *pattern)
{
    struct line path = {0};
    path_expand(pattern, &path);
    int fd = open(path.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666);
    if (fd < 0) {
        struct line warning = {0};
        int error = errno;
        line_start(&warning, DEBUG_WARN);
        errno = error;
        line_add(&warning, "NCCL_DEBUG_FILE: cannot open %s: %m; logging to stdout", path.text);
        line_write(&warning, STDERR_FILENO);
        return -1;
    }
    if (strncmp(path.text, "/dev/", 5) != 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
        (void)!ftruncate(fd, 0);
    flock(fd, LOCK_SH | LOCK_NB);
    return fd;
}

/* Returns whether there is a file to take the line. */
static bool file_write(struct line *line)
{
    const char *pattern =
        setting_int(SETTING_NCCL_DEBUG) >= DEBUG_WARN ? setting_text(SETTING_NCCL_DEBUG_FILE) : NULL;
    fork_resets_install();
    pthread_mutex_lock(&file_lock);
    if (file.pattern != pattern || file.pid != getpid()) {
        int fd = pattern ? file_open(pattern) : -1;
        /* A forked child may have put the number to another use. */
        if (file.fd >= 0 && file.pid == getpid())
            close(file.fd);
        file.pattern = pattern;
        file.pid = getpid();
        file.fd = fd;
    }
    bool is_open = file.fd >= 0;
    if (is_open)
        line_write(line, file.fd);
    pthread_mutex_unlock(&file_lock);
    return is_open;
}

__attribute__((format(printf, 3, 0))) static void log_list(enum debug_level level, bool always,
                                                           const char *format, va_list arguments)
{
    int saved_errno = errno;
    struct line line = {0};
    if (!diverted)
        line_start(&line, level);
    errno = saved_errno;
    line_add_list(&line, format, arguments);
    if (diverted)
        diverted(level == DEBUG_WARN, line.text);
    else if (!file_write(&line) || always)
        line_write(&line, always ? STDERR_FILENO : STDOUT_FILENO);
    errno = saved_errno;
}

void log_divert(void (*sink)(bool warning, const char *text))
{
    diverted = sink;
}

bool log_enabled(enum log_subsystem subsystem)
{
    return setting_int(SETTING_NCCL_DEBUG) >= DEBUG_INFO &&
           (setting_int(SETTING_NCCL_DEBUG_SUBSYS) & subsystem);
}

void log_info(enum log_subsystem subsystem, const char *format, ...)
{
    if (!log_enabled(subsystem))
        return;
    va_list arguments;
    va_start(arguments, format);
    log_list(DEBUG_INFO, false, format, arguments);
    va_end(arguments);
}

void log_warn(const char *format, ...)
{
    if (setting_int(SETTING_NCCL_DEBUG) < DEBUG_WARN)
        return;
    va_list arguments;
    va_start(arguments, format);
    log_list(DEBUG_WARN, false, format, arguments);
    va_end(arguments);
}

void log_always(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_list(DEBUG_WARN, true, format, arguments);
    va_end(arguments);
}

void log_version(void)
{
    long long level = setting_int(SETTING_NCCL_DEBUG);
    if (level < DEBUG_VERSION)
        return;
    struct line line = {0};
    if (level >= DEBUG_INFO)
        line_start(&line, DEBUG_INFO);
    line_add(&line, "NCCL version " FERRY_NCCL_VERSION "+ferry" FERRY_VERSION);
    if (!file_write(&line))
        line_write(&line, STDOUT_FILENO);
}

void log_reserve_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        int filler = fcntl(fd, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (filler > STDERR_FILENO)
            close(filler);
    }
}
