/* Socket activation, readiness, the watchdog and the journal. */
#include "daemon/base/systemd.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-daemon.h>
#include <systemd/sd-journal.h>

#include "daemon/base/daemon.h"
#include "ipc/log.h"
#include "ipc/version.h"

/* syslog.h's LOG_ names clash with ours. */
enum { PRIORITY_WARNING = 4, PRIORITY_INFO = 6 };

static bool journal;

int systemd_socket(void)
{
    int count = sd_listen_fds(true);
    if (count == 0)
        return -ENOENT;
    if (count != 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_SEQPACKET, true, NULL, 0) <= 0 ||
        fcntl(SD_LISTEN_FDS_START, F_SETFL, O_NONBLOCK) != 0)
        return -EINVAL;
    return SD_LISTEN_FDS_START;
}

static void journal_write(bool warning, const char *text)
{
    sd_journal_send("MESSAGE=%s", text, "PRIORITY=%d", warning ? PRIORITY_WARNING : PRIORITY_INFO, NULL);
}

/* A job that runs as a service hands JOURNAL_STREAM down to its private daemon, whose stderr is a file. */
void systemd_log_start(void)
{
    char own[64];
    struct stat status;
    const char *stream = getenv("JOURNAL_STREAM");
    if (!stream || fstat(STDERR_FILENO, &status) != 0)
        return;
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    if ((journal = strcmp(stream, own) == 0))
        log_divert(journal_write);
}

static void on_watchdog(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    sd_notify(false, "WATCHDOG=1");
}

void systemd_ready(void)
{
    uint64_t microseconds;
    if (!node.system)
        return;
    if (sd_watchdog_enabled(false, &microseconds) > 0)
        event_arm(must_event(-1, EV_PERSIST, on_watchdog, NULL), (int)MIN(microseconds / 4000 + 1, 60000));
    sd_notify(false, "READY=1\nSTATUS=Ferry " FERRY_VERSION " is serving");
}

void systemd_status(const char *text)
{
    if (node.system)
        sd_notifyf(false, "STATUS=%s", text);
}

void systemd_stopping(void)
{
    if (node.system)
        sd_notify(false, "STOPPING=1");
}

void client_log_warning(const char *event, uid_t uid, int pid, const char *format, ...)
{
    char text[2 * LIMIT_REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (journal)
        sd_journal_send("MESSAGE=%s", text, "PRIORITY=%d", PRIORITY_WARNING, "FERRY_EVENT=%s", event,
                        "FERRY_UID=%u", uid, "FERRY_PID=%d", pid, NULL);
    else
        log_warn("%s", text);
}
