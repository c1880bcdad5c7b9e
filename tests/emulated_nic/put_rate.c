/*
 * Measures how many puts with a signal one progress thread executes. Rank 0 keeps its queue full of puts to
 * ranks on other nodes, in turn. The emulated NIC has no latency and no limit, but its work is counted too.
 *
 * The daemon does not poll without work here, so that its CPU time gives the rate on a busy machine as well.
 */
#include <err.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libclient/comm/comm.h"
#include "libclient/reg/pages.h"
#include "tests/support/clock.h"

enum { KEY = KEY_ONE_SIDED(0) - 1, PAGE = 4096, PUT_BYTES = 8, BATCH = 256, MAX_PEERS = 16 };

#define CALL(call) ((call) == ncclSuccess ? (void)0 : errx(1, "%s: %s", #call, ncclGetLastError(NULL)))

static uint64_t put_count = 4000000, peer_count = 1;

static double daemon_seconds(void)
{
    char own[PATH_MAX];
    if (!realpath("/proc/self/exe", own) || setenv("PROGRAMS", dirname(own), true))
        err(1, "cannot find ferryctl");
    /* NOLINTNEXTLINE(cert-env33-c,bugprone-command-processor) */
    FILE *output = popen("\"$PROGRAMS/ferryctl\" status --json", "re");
    if (!output)
        err(1, "cannot run ferryctl");
    json_t *status = json_loadf(output, 0, NULL);
    pid_t daemon = (pid_t)json_integer_value(json_object_get(status, "pid"));
    struct timespec used;
    clockid_t clock;
    if (pclose(output) || !daemon || clock_getcpuclockid(daemon, &clock) || clock_gettime(clock, &used))
        errx(1, "cannot read the daemon's CPU time");
    json_decref(status);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void completed_await(struct net_queue *queue, uint64_t tickets)
{
    queue_ring(queue);
    while (__atomic_load_n(&queue_page(queue)->completed, __ATOMIC_ACQUIRE) < tickets) {
        CALL(queue_report(queue));
        sched_yield();
    }
}

static void puts_run(struct net_queue *queue, uint64_t first, uint64_t end)
{
    for (uint64_t ticket = first; ticket < end; ticket++) {
        if (ticket % BATCH == 0 && ticket + BATCH > QUEUE_SLOTS)
            completed_await(queue, ticket + BATCH - QUEUE_SLOTS);
        struct wqe *slot = &queue_page(queue)->slots[ticket % QUEUE_SLOTS];
        struct wqe put = {.op = WQE_PUT,
                          .flags = WQE_SET_SIGNAL,
                          .peer = (uint32_t)(1 + ticket % peer_count),
                          .local_key = KEY,
                          .remote_key = KEY,
                          .remote_offset = PAGE / 2,
                          .size = PUT_BYTES,
                          .signal_key = KEY,
                          .signal_add = ticket / peer_count};
        memcpy(slot, &put, offsetof(struct wqe, stamp));
        __atomic_store_n(&slot->stamp, QUEUE_STAMP(ticket), __ATOMIC_RELEASE);
    }
    completed_await(queue, end);
}

/* The first put to each peer opens its link. */
static void sender_run(ncclComm_t comm)
{
    struct net_queue *queue;
    CALL(queue_open(comm->member, -1, NULL, false, &queue));
    puts_run(queue, 0, peer_count);
    double used = daemon_seconds(), start = clock_now();
    puts_run(queue, peer_count, peer_count + put_count);
    double seconds = clock_now() - start, millions = (double)put_count / 1e6;
    printf(
        "%.2f million puts with signal a second, and %.2f million a second of the daemon's CPU time, on an "
        "emulated NIC\n",
        millions / seconds, millions / (daemon_seconds() - used));
    queue_close(queue);
}

static void ranks_meet(ncclComm_t comm)
{
    int word = 0;
    CALL(ncclAllReduce(&word, &word, 1, ncclInt, ncclSum, comm, NULL));
}

/* Rank 0 writes the id into a pipe, once for each peer. */
static void rank_run(int rank, const int ids[2])
{
    char host[32];
    ncclUniqueId id;
    ncclComm_t comm;
    struct pages pages;
    snprintf(host, sizeof host, "put-rate%d", rank);
    setenv("NCCL_HOSTID", host, true);
    if (rank == 0)
        CALL(ncclGetUniqueId(&id));
    for (uint64_t i = 0; i < (rank ? 1 : peer_count); i++)
        if ((rank ? read(ids[0], &id, sizeof id) : write(ids[1], &id, sizeof id)) != sizeof id)
            err(1, "cannot share the id");
    CALL(ncclCommInitRank(&comm, (int)peer_count + 1, id, rank));
    CALL(pages_open_key(comm->member, comm->device, KEY, "put-rate", PAGE, &pages));
    ranks_meet(comm);
    if (rank == 0)
        sender_run(comm);
    while (rank && __atomic_load_n((uint64_t *)pages.address, __ATOMIC_ACQUIRE) < put_count / peer_count)
        clock_sleep(0.01);
    ranks_meet(comm);
    CALL(ncclCommDestroy(comm));
}

int main(int argc, char **argv)
{
    char *one = "", *other = "";
    put_count = argc > 1 ? strtoull(argv[1], &one, 10) : put_count;
    peer_count = argc > 2 ? strtoull(argv[2], &other, 10) : peer_count;
    if (argc > 3 || *one || *other || !put_count || put_count >> 40 || !peer_count || peer_count > MAX_PEERS)
        errx(2, "usage: put-rate [PUTS [PEERS]]; PEERS is at most %d", MAX_PEERS);
    static const char *const settings[][2] = {{"FERRY_BACKEND", "host"},
                                              {"FERRY_POLL_TIME", "0"},
                                              {"NCCL_NET", "IB"},
                                              {"NCCL_SOCKET_IFNAME", "lo"},
                                              {"EMULATED_NICS", "1e6@0"}};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        setenv(settings[i][0], settings[i][1], true);
    int ids[2], status = 0;
    if (pipe(ids))
        err(1, "cannot make a pipe");
    for (int rank = 0; rank <= (int)peer_count; rank++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "cannot fork");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            rank_run(rank, ids);
            return 0;
        }
    }
    while (!status && wait(&status) > 0)
        ;
    return status != 0;
}
