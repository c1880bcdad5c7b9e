/* The daemon as a service of systemd. Without systemd, none of this has an effect but the log lines. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * Takes over the socket that systemd listens on. Returns it, -ENOENT if none was passed, or -EINVAL if it is
 * not one listening SOCK_SEQPACKET Unix socket.
 */
int systemd_socket(void);

/* Sends the log to the journal if stderr goes there. */
void systemd_log_start(void);

/* Reports readiness, and pings the watchdog from the event loop. */
void systemd_ready(void);
void systemd_status(const char *text);
void systemd_stopping(void);

/* Logs a warning about a client, with fields that journalctl can match. A pid of 0 is unknown. */
__attribute__((format(printf, 4, 5))) void client_log_warning(const char *event, uid_t uid, int pid,
                                                              const char *format, ...);
