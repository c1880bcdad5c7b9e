/*
 * A scheduler kills a job's private daemon as soon as the job's processes on that node have ended. So an
 * exiting process waits briefly for the daemon to write the job's history. With status 0, it also waits until
 * other nodes have what its ranks sent.
 */
#pragma once

/* These need the session's lock. */
void exit_wait_note_network(void);
void exit_wait_note_success(void);
void exit_wait_on_done(void);
