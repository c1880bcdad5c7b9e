/* Forks local ranks, or finds this rank in a launcher's environment and meets the others over TCP. */
#include "tests/bench/launch.h"

#include "tests/bench/options.h"
#include "tests/bench/team.h"
#include "tests/support/clock.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DEFAULT_RANKS = 2, DEFAULT_PORT = 29617, GRACE_SECONDS = 10, HELLO_SECONDS = 5 };

/* An inner launcher comes before one that may have started it. */
static const struct launcher {
    const char *rank, *size, *local_rank;
} launchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
};

struct bench_hello {
    char program[16];
    int32_t rank, size;
};

static int links[MAX_RANKS];

static void links_close(int first)
{
    for (int rank = first; rank < team.size; rank++)
        close(links[rank]);
}

static void child_become(int rank, pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) || getppid() != parent)
        _exit(1);
    team.rank = team.local_rank = rank;
    if (options.nodes) {
        char name[32];
        snprintf(name, sizeof(name), "bench-node-%d", rank * options.nodes / team.size);
        setenv("NCCL_HOSTID", name, 1);
    }
}

static bool child_reap(pid_t *children, int rank, int *result)
{
    int status = 0;
    if (!children[rank] || waitpid(children[rank], &status, WNOHANG) == 0)
        return false;
    if (WIFSIGNALED(status))
        fprintf(stderr, "ferry-bench: rank %d was killed by signal %d (%s)\n", rank, WTERMSIG(status),
                strsignal(WTERMSIG(status)));
    if (status)
        *result = 1;
    children[rank] = 0;
    return true;
}

/* Ranks end by themselves after one has failed. Killing is the last resort, since a client that dies in the
 * middle of a kernel can leave CUDA's MPS refusing the next ones. */
static int children_wait(pid_t *children)
{
    int result = 0;
    double last_healthy = clock_now();
    for (int left = team.size; left; clock_sleep(0.02)) {
        if (!result)
            last_healthy = clock_now();
        for (int rank = 0; rank < team.size; rank++) {
            left -= child_reap(children, rank, &result);
            if (children[rank] && clock_now() - last_healthy > GRACE_SECONDS && result)
                kill(children[rank], SIGKILL);
        }
    }
    return result;
}

/* Rank 0 comes last, to inherit its end of every link. */
static void ranks_fork(void)
{
    static pid_t children[MAX_RANKS];
    pid_t parent = getpid();
    signal(SIGCHLD, SIG_DFL);
    for (int rank = team.size - 1; rank >= 0; rank--) {
        int pair[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) || (children[rank] = fork()) < 0)
            team_fail("cannot start rank %d: %s", rank, strerror(errno));
        links[rank] = pair[0];
        if (children[rank] == 0) {
            if (rank)
                links_close(rank);
            links[0] = pair[1];
            return child_become(rank, parent);
        }
        close(pair[1]);
    }
    links_close(0);
    exit(children_wait(children));
}

/* Bounds accept(), connect() and transfers on the socket; 0 lifts the bound. */
static void socket_limit(int fd, int seconds)
{
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
}

static int socket_open(const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        team_fail("cannot open a socket: %s", strerror(errno));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    socket_limit(fd, options.timeout_s);
    return fd;
}

/* Drops a caller that is no rank of a run of this size. */
static bool rank_admit(int fd)
{
    struct bench_hello hello;
    socket_limit(fd, HELLO_SECONDS);
    if (!link_receive(fd, &hello, sizeof(hello)) ||
        strncmp(hello.program, "ferry-bench", sizeof(hello.program)) != 0 || hello.size != team.size ||
        hello.rank < 1 || hello.rank >= team.size || links[hello.rank]) {
        close(fd);
        return false;
    }
    socket_limit(fd, 0);
    links[hello.rank] = fd;
    return true;
}

static void ranks_accept(const struct addrinfo *address)
{
    int listener = socket_open(address);
    if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, MAX_RANKS))
        team_fail("cannot listen: %s; see MASTER_ADDR and --port", strerror(errno));
    for (int joined = 1; joined < team.size;) {
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (fd < 0)
            team_fail("only %d of %d ranks came: %s", joined, team.size,
                      strerror(errno == EAGAIN ? ETIMEDOUT : errno));
        joined += rank_admit(fd);
    }
    close(listener);
}

static void root_connect(const struct addrinfo *address)
{
    for (double deadline = clock_now() + options.timeout_s;; clock_sleep(0.02)) {
        links[0] = socket_open(address);
        if (!connect(links[0], address->ai_addr, address->ai_addrlen))
            break;
        if (clock_now() > deadline)
            team_fail("cannot reach rank 0: %s; see MASTER_ADDR and --port", strerror(errno));
        close(links[0]);
    }
    socket_limit(links[0], 0);
    struct bench_hello hello = {"ferry-bench", team.rank, team.size};
    char welcome;
    if (!link_send(links[0], &hello, sizeof(hello)) || !link_receive(links[0], &welcome, 1))
        team_fail("rank 0 turned this rank away, or gave up waiting for another");
}

static int variable_parse(const char *name, int fallback, int least, int most)
{
    const char *text = getenv(name);
    return text ? integer_parse(name, text, least, most) : fallback;
}

/* torchrun's own store has MASTER_PORT. */
static void ranks_meet(void)
{
    const char *host = getenv("MASTER_ADDR");
    char port[16];
    snprintf(port, sizeof(port), "%d",
             options.port ? options.port : variable_parse("MASTER_PORT", DEFAULT_PORT - 1, 1, 65534) + 1);
    host = host ? host : "127.0.0.1";
    team_step("meeting at %s port %s", host, port);
    struct addrinfo *address = NULL;
    int code = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address);
    if (code)
        team_fail("MASTER_ADDR: %s", gai_strerror(code));
    if (team.rank)
        root_connect(address);
    else
        ranks_accept(address);
    freeaddrinfo(address);
    for (int rank = 1; !team.rank && rank < team.size; rank++)
        link_send(links[rank], "", 1);
}

static bool launcher_read(void)
{
    for (size_t i = 0; i < sizeof(launchers) / sizeof(*launchers); i++) {
        const struct launcher *launcher = &launchers[i];
        if (!getenv(launcher->rank) || !getenv(launcher->size))
            continue;
        team.size = variable_parse(launcher->size, 1, 1, MAX_RANKS);
        team.rank = variable_parse(launcher->rank, 0, 0, team.size - 1);
        team.local_rank = variable_parse(launcher->local_rank, team.rank, 0, MAX_RANKS);
        return true;
    }
    return false;
}

void launch(void)
{
    bool launched = !options.ranks && launcher_read();
    if (!launched)
        team.size = options.ranks ? options.ranks : DEFAULT_RANKS;
    options_fit_ranks(team.size);
    if (options.nodes && launched)
        usage_fail("--nodes is for forked ranks; under a launcher, set NCCL_HOSTID for each rank");
    if (options.nodes > team.size)
        usage_fail("--nodes is %d, but there are only %d ranks", options.nodes, team.size);
    for (int i = 0; i < options.library_count; i++)
        if (options_name_mpi(&options.libraries[i]) && !launched)
            usage_fail("--lib mpi needs ranks that mpirun started, and no --ranks");
    if (!launched)
        ranks_fork();
    else if (team.size > 1)
        ranks_meet();
    team_start(links);
}
