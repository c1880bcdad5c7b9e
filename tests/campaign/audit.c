/* Asks each daemon what it holds, and looks in /proc for what it would not know of. */
#include "tests/campaign/audit.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A connection to another daemon that was cut may linger for 10 s. A deserted daemon exits after as long. */
enum { AUDIT_SECONDS = 40 };

struct leftover {
    char text[1024]; /* empty if there is none */
};

#define NOTE(leftover, ...) snprintf((leftover)->text, sizeof((leftover)->text), __VA_ARGS__)

/* A daemon's threads have their eventfds and epoll sets for good. */
static void descriptors_inspect(pid_t daemon, int most_sockets, bool deserted, struct leftover *leftover)
{
    char path[64], target[256];
    snprintf(path, sizeof(path), "/proc/%d/fd", daemon);
    DIR *folder = opendir(path);
    int sockets = 0;

    CHECKF(folder, "the daemon has gone");
    for (const struct dirent *entry; (entry = readdir(folder));) {
        snprintf(path, sizeof(path), "/proc/%d/fd/%.16s", daemon, entry->d_name);
        ssize_t length = readlink(path, target, sizeof(target) - 1);
        target[length > 0 ? length : 0] = '\0';
        sockets += strstr(target, "socket:") != NULL;
        if (strstr(target, "memfd:") || strstr(target, "dmabuf") || (deserted && strstr(target, "pidfd")))
            NOTE(leftover, "descriptor %s, %s", entry->d_name, target);
    }
    closedir(folder);
    if (sockets > most_sockets)
        NOTE(leftover, "%d sockets, and not %d", sockets, most_sockets);
}

static void mappings_inspect(pid_t daemon, struct leftover *leftover)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/maps", daemon);
    char *maps = file_read(path);
    const char *name = maps ? strstr(maps, "memfd:") : NULL;

    if (name)
        NOTE(leftover, "a mapping of %.*s", (int)strcspn(name, "\n"), name);
    free(maps);
}

/* A restarted daemon may have taken a new port before a rank asked for the one in its id. */
static int ports_count(const char *listening, bool restarted)
{
    const char *first = listening ? strstr(listening, " port ") : NULL;
    return !first ? 0 : 1 + (restarted && strstr(first + 1, " port "));
}

static struct leftover daemon_inspect(int clients, bool restarted, pid_t *daemon)
{
    static const char *const counts[] = {"comms", "ranks", "buffers", "segments", "peer_connections"};
    json_t *status = ferryctl_json("status");
    struct leftover leftover = {""};

    *daemon = (pid_t)json_member_integer(status, "pid");
    for (size_t index = 0; index < sizeof(counts) / sizeof(*counts); index++)
        if (json_member_integer(status, counts[index]))
            NOTE(&leftover, "%lld %s", json_member_integer(status, counts[index]), counts[index]);
    /* ferryctl is one. */
    if (json_member_integer(status, "clients") > clients + 1)
        NOTE(&leftover, "%lld clients", json_member_integer(status, "clients"));
    int listeners = 1 + ports_count(json_string_value(json_object_get(status, "listening")), restarted);
    json_decref(status);

    /* A queue is a mapping, and a link is sockets. */
    mappings_inspect(*daemon, &leftover);
    descriptors_inspect(*daemon, listeners + clients, clients == 0, &leftover);
    return leftover;
}

/* A rank that has made an id starts another daemon when its own is killed. */
static void node_audit(int node, int clients, pid_t original)
{
    double deadline = clock_now() + AUDIT_SECONDS;
    pid_t daemon = 0;

    node_enter(node);
    if (!original)
        ferryctl_daemon_await();
    for (double pause = 0.005;; pause *= pause < 0.5 ? 2 : 1) {
        struct leftover leftover = daemon_inspect(clients, !original, &daemon);
        if (!*leftover.text)
            break;
        CHECKF(clock_now() < deadline, "the daemon of node %d still has %s", node, leftover.text);
        clock_sleep(pause);
    }
    CHECKF(!original || daemon == original, "the daemon of node %d has ended by itself", node);
}

static void nodes_audit(struct job *job, const struct script *script, bool deserted)
{
    const struct shared_state *shared = job_shared(job);

    for (int node = 0; node < script->nodes; node++) {
        int clients = 0, resident = 0;
        for (int rank = 0; rank < script->ranks; rank++) {
            clients += script->node_of[rank] == node && rank_survives(script, rank);
            resident = script->node_of[rank] == node ? rank : resident;
        }
        bool killed = script_kills_daemon(script, node);
        bool retires = script->trouble == TROUBLE_CLEAN_UP || script->trouble == TROUBLE_SIGNALS;
        if (retires && deserted && clients)
            CHECK_EVENTUALLY(!process_alive(shared->rank_states[resident].daemon), 5);
        else if ((retires || killed) && !clients)
            continue;
        else if (job_is_here(job, resident) && (clients || !deserted))
            node_audit(node, deserted ? 0 : clients, killed ? 0 : shared->rank_states[resident].daemon);
    }
}

void audit_idle(struct job *job, const struct script *script)
{
    nodes_audit(job, script, false);
}

void audit_deserted(struct job *job, const struct script *script)
{
    nodes_audit(job, script, true);
}
