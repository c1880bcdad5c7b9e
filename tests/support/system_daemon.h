/* The system's daemon, in the sandbox, where it applies each user's limits. */
#pragma once

/*
 * Starts `program` of the build tree as the daemon of an emulated node, or with -1 of the machine, and opens
 * the sandbox to all users. Skips the test unless it runs as root.
 */
void system_daemon_run(const char *program, int node, int port);
