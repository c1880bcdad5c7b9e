/* Warns once on stderr when a join or an all-gather has waited 10 s, and says what it is waiting for. */
#include <stdio.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "libclient/rpc/session.h"

enum { WARN_MS = 10000, ANSWER_MS = 2000 };

void member_warning_start(struct member *member, const char *call)
{
    pthread_mutex_lock(&session.lock);
    member->warning = (struct wait_warning){.call = call, .due = call ? monotonic_ms() + WARN_MS : 0};
    pthread_mutex_unlock(&session.lock);
}

void member_warning_stop(struct member *member)
{
    member_warning_start(member, NULL);
}

void member_set_leader(struct member *member, int rank)
{
    member->leader = rank;
}

static void warning_print(struct member *member, const char *awaited)
{
    if (member->id.comm)
        log_always("%s is still waiting for %s after %d s (communicator %s, nranks %u)", member->warning.call,
                   awaited, WARN_MS / 1000, member->comm_id, member->ranks);
    else
        log_always("%s is still waiting for %s after %d s", member->warning.call, awaited, WARN_MS / 1000);
    member->warning.due = 0;
}

void warning_print_if_due(struct member *member, const char *awaited)
{
    if (member->warning.due && monotonic_ms() >= member->warning.due)
        warning_print(member, awaited);
}

/* A child's root daemon learns of it when the leader joins, so until then the leader is the missing rank. */
void warning_on_missing(const Ferry__Missing *missing)
{
    char awaited[2 * LIMIT_REASON_BYTES];
    struct member *member = table_find(&session.members, missing->member_id);
    if (!member || !member->warning.due || !member->warning.asked || member->answered)
        return;
    if (missing->ranks && *missing->ranks)
        snprintf(awaited, sizeof awaited, "%s", missing->ranks);
    else if (missing->root && member->id.ancestor)
        snprintf(awaited, sizeof awaited, "rank %d, whose node (%s) the ranks meet at", member->leader,
                 missing->root);
    else if (missing->root)
        snprintf(awaited, sizeof awaited, "the root daemon of host %.*s to answer at %s",
                 (int)sizeof member->id.creator_host, member->id.creator_host, missing->root);
    else
        return;
    warning_print(member, awaited);
}

ncclResult_t member_wait(struct member *member, uint64_t failures)
{
    struct wait_warning *warning = &member->warning;
    if (warning->due && monotonic_ms() >= warning->due) {
        if (!member->connection->connected) {
            warning_print(member, "this node's daemon");
        } else if (warning->asked) {
            warning_print(member, "a daemon, of this node or another, that does not answer");
        } else {
            connection_send(member->connection, REQUEST(FIND_MISSING, find_missing, member->number), NULL, 0);
            warning->asked = true;
            warning->due = monotonic_ms() + ANSWER_MS;
        }
    }
    return session_wait_until(member, failures, warning->due ? warning->due : NEVER);
}
