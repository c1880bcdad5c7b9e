/* The daemon as a service of systemd. Without systemd, none of this has an effect but the log lines. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * Takes over the socket that systemd listens on. Returns it, -ENOENT if none was passed, or -EINVAL if it is
 * not one listening SOCK_SEQPACKET Unix socket.
 */
int service_socket(void);

/* Sends the log to the journal if stderr goes there. */
void service_log_start(void);

/* Says that the daemon serves, and feeds the watchdog from the event loop. */
void service_ready(void);
void service_status(const char *text);
void service_stopping(void);

/* Logs a warning about a client, with fields that journalctl can match. A pid of 0 is unknown. */
__attribute__((format(printf, 4, 5))) void service_warn(const char *event, uid_t uid, int pid,
                                                        const char *format, ...);
