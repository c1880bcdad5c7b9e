/* Keeps the state from which a new daemon resumes a communicator that spans nodes, and bounds the wait. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "ipc/status_departure.h"
#include "libclient/rpc/session.h"

static uint8_t *state_grow(struct packed_state *state, size_t size)
{
    uint8_t *data = size ? realloc(state->data, state->size + size) : NULL;
    state->is_short |= size && !data;
    if (!data)
        return NULL;
    state->data = data;
    state->size += size;
    return data + state->size - size;
}

void state_append(struct packed_state *state, const Ferry__ClusterState *piece)
{
    uint32_t size = (uint32_t)ferry__cluster_state__get_packed_size(piece);
    uint8_t *room = state_grow(state, sizeof size + size);
    if (room)
        ferry__cluster_state__pack(piece, mempcpy(room, &size, sizeof size));
}

void state_clear(struct packed_state *state)
{
    free(state->data);
    *state = (struct packed_state){0};
}

void state_replace(struct packed_state *state, const struct packed_state *from)
{
    state_clear(state);
    state->is_short = from->is_short;
    if (state_grow(state, from->size))
        memcpy(state->data, from->data, from->size);
}

void state_keep_departures(struct member *member)
{
    Ferry__ClusterState piece = FERRY__CLUSTER_STATE__INIT;
    piece.has_departures = true;
    piece.departures =
        (ProtobufCBinaryData){howmany(member->ranks, 4), (uint8_t *)STATUS_REMOTE_DEPARTURES(member->status)};
    state_clear(&member->kept_departures);
    if (member->nodes > 1)
        state_append(&member->kept_departures, &piece);
}

void member_lose_daemon(struct member *member)
{
    member->daemon_is_lost = true;
    if (member->state != MEMBER_JOINED)
        return;
    status_set_error(member->status, FAILURE_WORD(FAILURE_DAEMON_LOST, member->rank));
    network_fail(member);
    pthread_cond_broadcast(&session.changed);
}

int state_offer(struct member *member, Ferry__Join *join)
{
    if (member->nodes == 1 || member->daemon_is_lost)
        return -1;
    const struct packed_state *pieces[] = {&member->kept_nodes, &member->kept_result,
                                           &member->kept_departures};
    size_t size = pieces[0]->size + pieces[1]->size + pieces[2]->size;
    bool is_short = pieces[0]->is_short || pieces[1]->is_short || pieces[2]->is_short;
    int fd = -1;
    uint8_t *file = is_short ? NULL : shared_page_new("ferry-state", size, &fd);
    if (!file) {
        log_warn("rank %u lacks the memory or a descriptor to tell a new daemon its state", member->rank);
        member_lose_daemon(member);
        if (fd >= 0)
            close(fd);
        return -1;
    }
    for (size_t index = 0, at = 0; index < 3; at += pieces[index++]->size)
        if (pieces[index]->size)
            memcpy(file + at, pieces[index]->data, pieces[index]->size);
    munmap(file, size);
    join->has_state_size = join->has_crossings = true;
    join->state_size = size;
    join->crossings = member->crossings;
    return fd;
}

static bool member_may_resume(const struct member *member, const struct connection *connection)
{
    return member->connection == connection && member->state == MEMBER_JOINED && member->nodes > 1 &&
           !member->daemon_is_lost;
}

static int64_t restart_limit_ms(void)
{
    return MIN(setting_int(SETTING_FERRY_PEER_TIMEOUT), setting_int(SETTING_FERRY_RESTART_TIMEOUT));
}

void member_await_daemon(uint64_t number)
{
    int64_t until = monotonic_ms() + restart_limit_ms();
    struct timespec deadline = {until / 1000, until % 1000 * 1000000};
    const struct member *member;
    while ((member = table_find(&session.members, number)) && member->nodes > 1 && !member->daemon_is_lost &&
           !member->connection->connected &&
           !pthread_cond_clockwait(&session.changed, &session.lock, CLOCK_MONOTONIC, &deadline))
        ;
}

/* A join is given up sooner than other nodes do so, since it would never hear from them again. */
void members_await_daemon(struct connection *connection)
{
    int64_t absent_ms = stopwatch_read(&connection->absence);
    int64_t limit_ms = restart_limit_ms();
    struct member *member;
    TABLE_EACH (&session.members, member) {
        if (absent_ms >= limit_ms && member_may_resume(member, connection))
            member_lose_daemon(member);
        else if (absent_ms >= limit_ms / 2 && member->connection == connection &&
                 member->state == MEMBER_JOINING && member->multi_node && !member->answered)
            member_fail_call(member, ncclRemoteError,
                             "this node's daemon was lost before all ranks had joined");
    }
}

void members_warn_resumed(const struct connection *connection)
{
    const struct member *member;
    TABLE_EACH (&session.members, member) {
        if (member_may_resume(member, connection)) {
            log_always("this host (%s, rank %u) had its daemon restarted. The job goes on.",
                       member->peers[member->rank].host, member->rank);
            return;
        }
    }
}
