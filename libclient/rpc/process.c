/* What the daemon cannot see of this process: the labels for its job's history, and its exit status. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "ipc/monotonic.h"
#include "libclient/rpc/exit_wait.h"
#include "libclient/rpc/session.h"

enum { EXIT_LOCK_MS = 100 };

static char scheduler_job[LIMIT_NAME_BYTES], pod[LIMIT_NAME_BYTES], program[LIMIT_NAME_BYTES];

/* Reports a clean exit. It only tries the lock, because a signal
 * handler may call exit() while that is held. */
static void on_exit_notify(int status, void *argument)
{
    (void)argument;
    int64_t until = monotonic_ms() + EXIT_LOCK_MS;
    while (status == 0 && monotonic_ms() < until) {
        if (pthread_mutex_trylock(&session.lock) == 0) {
            exit_wait_note_success();
            connection_send(&home_connection, REQUEST(EXITING, exiting, true), NULL, 0);
            const struct member *member;
            TABLE_EACH (&session.members, member)
                if (member->connection != &home_connection)
                    connection_send(member->connection, REQUEST(EXITING, exiting, true), NULL, 0);
            pthread_mutex_unlock(&session.lock);
            return;
        }
        sched_yield();
    }
}

/* Kubernetes sets a pod's host name to its name, unless it uses the node's network. POD_NAME is a custom. */
void process_prepare(void)
{
    static bool has_handler;
    char ids[PATH_MAX];
    const char *name = getenv("POD_NAME");
    if (!name && getenv("KUBERNETES_SERVICE_HOST"))
        name = getenv("HOSTNAME");
    location_job(ids);
    snprintf(scheduler_job, sizeof scheduler_job, "%.*s", LIMIT_NAME_BYTES - 1, ids);
    snprintf(pod, sizeof pod, "%s", name ? name : "");
    snprintf(program, sizeof program, "%s", program_invocation_short_name);
    if (!has_handler)
        has_handler = on_exit(on_exit_notify, NULL) == 0;
}

Ferry__Hello process_hello(void)
{
    Ferry__Hello hello = hello_of(session.process);
    hello.program = program;
    hello.scheduler_job = *scheduler_job ? scheduler_job : NULL;
    hello.pod = *pod ? pod : NULL;
    return hello;
}
