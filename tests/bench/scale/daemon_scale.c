/*
 * Fills a system daemon of its own with clients and registrations, and then times its answers.
 *
 * The clients are processes in communicators of 8, each with views of one buffer. Two more processes probe:
 * one registers a new segment, and the clock stops when it learns that the other has mapped it.
 * ncclCommRegister does not wait for that reply, so the probe calls the registry.
 */
#include <err.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/version.h"
#include "libclient/comm/comm.h"
#include "libclient/reg/region.h"
#include "tests/support/clock.h"

enum { RANKS = 8, MOST_CLIENTS = 1024, VIEW_BYTES = 64, PAGE = 4096, PROBES = 5000, LISTINGS = 5 };

#define CALL(call) ((call) == ncclSuccess ? (void)0 : errx(1, "%s: %s", #call, ncclGetLastError(NULL)))

static struct shared {
    pthread_barrier_t met, filled, probed;
    sem_t probe;
    ncclUniqueId ids[MOST_CLIENTS / RANKS + 1];
    double seconds[PROBES];
} *shared;

static int clients = 256, registrations = 100000;
static char folder[] = "/tmp/ferry-scale.XXXXXX", programs[PATH_MAX];
static pid_t parent;

static pid_t child_start(void)
{
    pid_t child = fork();
    if (child < 0)
        err(1, "cannot fork");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static ncclUniqueId id_share(int group, int rank)
{
    if (rank == 0)
        CALL(ncclGetUniqueId(&shared->ids[group]));
    pthread_barrier_wait(&shared->met);
    return shared->ids[group];
}

static void client_run(int index)
{
    ncclComm_t comm;
    void *buffer, *handle;
    int views = registrations / clients + (index < registrations % clients);
    CALL(ncclCommInitRank(&comm, RANKS, id_share(index / RANKS, index % RANKS), index % RANKS));
    CALL(ncclMemAlloc(&buffer, (size_t)(views + 1) * VIEW_BYTES));
    for (size_t view = 0; view < (size_t)views; view++)
        CALL(ncclCommRegister(comm, (char *)buffer + view * VIEW_BYTES, VIEW_BYTES, &handle));
    pthread_barrier_wait(&shared->filled);
}

/* The probe. */

/* Freeing the only allocation of its size frees the slab, so each probe has a new segment. */
static double probe_time(struct registry *registry)
{
    struct region *region;
    void *buffer;
    CALL(ncclMemAlloc(&buffer, PAGE));
    double start = clock_now();
    CALL(region_register(registry, buffer, PAGE, REGION_BUFFER, &region));
    pthread_mutex_lock(&registry->lock);
    while (!region->replies && !region->failed)
        pthread_cond_wait(&registry->replied, &registry->lock);
    double seconds = clock_now() - start;
    if (region->failed)
        errx(1, "the probe was not shared: %s", region_failure(region));
    region_unref(registry, region);
    pthread_mutex_unlock(&registry->lock);
    CALL(ncclMemFree(buffer));
    return seconds;
}

static void prober_run(int rank)
{
    ncclComm_t comm;
    CALL(ncclCommInitRank(&comm, 2, id_share(clients / RANKS, rank), rank));
    pthread_barrier_wait(&shared->filled);
    if (rank == 1)
        return;
    sem_wait(&shared->probe);
    for (uint32_t probe = 0; probe < PROBES; probe++)
        shared->seconds[probe] = probe_time(comm->registry);
    pthread_barrier_wait(&shared->probed);
}

/* The parent. */

static int seconds_compare(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

/* Returns how many buffers are ready. `seconds` gets the time until the last row has been read. */
static int buffers_list(const char *option, double *seconds)
{
    char command[PATH_MAX + 64], line[1024];
    int ready = 0;
    snprintf(command, sizeof command, "'%s/bin/ferryctl' buffers %s", programs, option);
    double start = clock_now();
    FILE *output = popen(command, "r"); /* NOLINT(cert-env33-c,bugprone-command-processor) */
    while (output && fgets(line, sizeof line, output))
        ready += strstr(line, "ready") != NULL;
    if (!output || pclose(output) != 0)
        errx(1, "%s failed", command);
    *seconds = clock_now() - start;
    return ready;
}

static void listing_report(const char *option)
{
    double seconds[LISTINGS];
    for (int i = 0; i < LISTINGS; i++)
        if (buffers_list(option, &seconds[i]) != registrations)
            errx(1, "ferryctl buffers %s did not list %d ready buffers", option, registrations);
    qsort(seconds, LISTINGS, sizeof *seconds, seconds_compare);
    printf("ferryctl buffers %-8s median %.2f s, worst %.2f s, of %d\n", option, seconds[LISTINGS / 2],
           seconds[LISTINGS - 1], LISTINGS);
}

static void probes_report(void)
{
    double *seconds = shared->seconds;
    sem_post(&shared->probe);
    pthread_barrier_wait(&shared->probed);
    qsort(seconds, PROBES, sizeof *seconds, seconds_compare);
    printf("registration answered     median %.0f us, 99th percentile %.0f us, worst %.0f us, of %d\n",
           seconds[PROBES / 2] * 1e6, seconds[PROBES * 99 / 100] * 1e6, seconds[PROBES - 1] * 1e6, PROBES);
}

/* The daemon exits with its folder. A child that fails has the parent do this, and all children end with it.
 */
static void folder_remove(void)
{
    if (getpid() != parent) {
        kill(parent, SIGUSR1);
    } else if (chdir(folder) == 0) {
        unlink("ferryd" PROTOCOL_SUFFIX ".sock");
        unlink("ferryd" PROTOCOL_SUFFIX ".lock");
        unlink("ferryd" PROTOCOL_SUFFIX ".log");
        rmdir(folder);
    }
}

static void on_end(int number)
{
    (void)number;
    folder_remove();
    _exit(1);
}

static void daemon_start(void)
{
    char program[PATH_MAX + 16];
    int status;
    pid_t child = child_start();
    if (child == 0) {
        snprintf(program, sizeof program, "%s/bin/ferryd", programs);
        execl(program, program, "--system", "--detach", "--folder", folder, NULL);
        err(1, "cannot run %s", program);
    }
    if (waitpid(child, &status, 0) != child || status != 0)
        errx(1, "the daemon did not start");
}

static void barrier_make(pthread_barrier_t *barrier, int count)
{
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &attributes, (unsigned)count);
}

static void arguments_take(int argc, char **argv)
{
    char *one = "", *other = "";
    if (argc == 3) {
        clients = (int)MIN(strtoul(argv[1], &one, 10), INT_MAX);
        registrations = (int)MIN(strtoul(argv[2], &other, 10), INT_MAX);
    }
    if ((argc != 1 && argc != 3) || *one || *other || !clients || clients % RANKS || clients > MOST_CLIENTS)
        errx(2, "usage: daemon-scale [CLIENTS REGISTRATIONS]; CLIENTS is a multiple of 8, up to 1024");
}

int main(int argc, char **argv)
{
    arguments_take(argc, argv);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || !realpath("/proc/self/exe", programs) || !mkdtemp(folder))
        err(1, "cannot start");
    dirname(dirname(programs));
    parent = getpid();
    atexit(folder_remove);
    signal(SIGUSR1, on_end);
    signal(SIGINT, on_end);
    signal(SIGTERM, on_end);
    setenv("FERRY_RUNTIME_DIR", folder, true);
    setenv("FERRY_BACKEND", "host", true);
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    daemon_start();

    barrier_make(&shared->met, clients + 2);
    barrier_make(&shared->filled, clients + 3);
    barrier_make(&shared->probed, 2);
    sem_init(&shared->probe, true, 0);
    for (int index = 0; index < clients + 2; index++) {
        if (child_start() != 0)
            continue;
        if (index < clients)
            client_run(index);
        else
            prober_run(index - clients);
        for (;;)
            pause();
    }

    double start = clock_now(), unused;
    pthread_barrier_wait(&shared->filled);
    while (buffers_list("", &unused) < registrations)
        if (clock_now() > start + 300)
            errx(1, "not all buffers became ready; a limit may be too low (`ulimit -Hn`)");
    printf("%d clients with %d registrations, all mapped by their peers after %.1f s\n", clients,
           registrations, clock_now() - start);
    probes_report();
    listing_report("");
    listing_report("--json");
    return 0;
}
