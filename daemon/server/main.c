/* ferryd's command line, start-up and exit. */
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/base/account.h"
#include "daemon/base/daemon.h"
#include "daemon/base/lifetime.h"
#include "daemon/base/systemd.h"
#include "daemon/base/worker.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/peer/listener.h"
#include "daemon/server/history.h"
#include "daemon/server/server.h"
#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "ipc/version.h"

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: ferryd [OPTION]...\n"
    "Ferry's daemon for this node. The library starts a private one by itself.\n"
    "\n"
    "  --system       serve all users from " LOCATION_SYSTEM_FOLDER ", and stay when idle\n"
    "  --port PORT    with --system, listen for other daemons at this port,\n"
    "                 not at the first free one from 28470\n"
    "  --folder PATH  listen in this folder instead\n"
    "  --name NAME    listen at NAME" PROTOCOL_SUFFIX ".sock, whatever NCCL_HOSTID and the scheduler say\n"
    "  --detach       return once a daemon has the folder, leaving it in the background\n"
    "  --help, --version\n";

struct daemon_options {
    const char *folder, *name;
    bool detach;
};

__attribute__((noreturn)) static void fail(int status, const char *text)
{
    fprintf(stderr, "ferryd: %s\n", text);
    exit(status);
}

static uint16_t port_parse(const char *text)
{
    char *end;
    long port = strtol(text, &end, 10);
    if (*end || port < 1 || port > UINT16_MAX)
        fail(EXIT_USAGE, "--port takes a number from 1 to 65535");
    return (uint16_t)port;
}

static struct daemon_options options_parse(int argc, char **argv)
{
    static const struct option known[] = {
        {"system", no_argument, NULL, 's'},       {"port", required_argument, NULL, 'p'},
        {"folder", required_argument, NULL, 'f'}, {"name", required_argument, NULL, 'n'},
        {"detach", no_argument, NULL, 'd'},       {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},      {0},
    };
    struct daemon_options options = {0};
    for (int option; (option = getopt_long(argc, argv, "h", known, NULL)) != -1;) {
        if (option == 's')
            node.system = true;
        else if (option == 'p')
            node.port = port_parse(optarg);
        else if (option == 'f')
            options.folder = optarg;
        else if (option == 'n')
            options.name = optarg;
        else if (option == 'd')
            options.detach = true;
        else if (option == 'h' || option == 'V')
            exit(fputs(option == 'h' ? usage : "ferryd " FERRY_VERSION "\n", stdout) < 0);
        else
            fail(EXIT_USAGE, "`ferryd --help` lists the options");
    }
    if (optind < argc)
        fail(EXIT_USAGE, "it takes no arguments; `ferryd --help` lists the options");
    if (options.name &&
        (!*options.name || strchr(options.name, '/') || strlen(options.name) >= LOCATION_NAME_BYTES))
        fail(EXIT_USAGE, "--name takes 1 to 71 bytes, none of them a slash");
    if (node.port && !node.system)
        fail(EXIT_USAGE, "--port needs --system; a private daemon listens within its jobs' FERRY_PORT_RANGE");
    return options;
}

static void place_choose(const struct daemon_options *options, struct location *location)
{
    char errmsg[LOCATION_ERROR_BYTES];
    *location =
        (struct location){.kind = LOCATION_SYSTEM, .folder = LOCATION_SYSTEM_FOLDER, .name = "ferryd"};
    if (!node.system && !(options->folder && options->name) && location_find_private(location, errmsg) != 0)
        fail(EXIT_FAILURE, errmsg);
    if (options->name)
        snprintf(location->name, sizeof location->name, "%s", options->name);
    if (!options->folder) {
        if (location_make(location, errmsg) != 0)
            fail(EXIT_FAILURE, errmsg);
    } else if (!realpath(options->folder, location->folder)) {
        snprintf(errmsg, sizeof errmsg, "cannot use the folder %.512s: %m", options->folder);
        fail(EXIT_FAILURE, errmsg);
    } else {
        location->kind = LOCATION_CHOSEN;
    }
}

static uint64_t boot_hash(void)
{
    char boot[64] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        (void)!fgets(boot, sizeof boot, file);
        fclose(file);
    }
    return hash_bytes(0, boot, strlen(boot));
}

/* Returns an id that survives a restart of the daemon, and differs between daemons. The system folder may be
 * recreated, and each pod has one under the same path, so a system daemon uses its network namespace instead.
 */
static uint64_t identity_make(const struct location *location)
{
    struct stat home = {0};
    stat(node.system ? "/proc/self/ns/net" : location->folder, &home);
    struct location_file socket = location_file(location, "sock");
    uint64_t hash = hash_bytes(boot_hash(), socket.text, strlen(socket.text));
    if (node.system)
        hash = hash_bytes(hash, location->folder, strlen(location->folder));
    return hash_word(hash_word(hash, home.st_dev), home.st_ino);
}

/* Drops what the starting rank passed on: session, pipes, directory, CPU and NUMA binding. */
static void detach(void)
{
    int null = open("/dev/null", O_RDWR);
    pid_t child = null < 0 ? -1 : fork();
    if (child < 0)
        fail(EXIT_FAILURE, must_format("cannot go into the background: %m"));
    if (child > 0)
        _exit(EXIT_SUCCESS);
    setsid();

    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(null, fd);
    close(null);
    runtime_files_open_log();
    (void)!chdir("/");

    cpu_set_t every[8];
    memset(every, 0xff, sizeof every);
    sched_setaffinity(0, sizeof every, every);
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0);
}

/*
 * A scheduler warns a job by signalling all its processes, including a private daemon, which the job still
 * needs for a last checkpoint. So a private daemon handles every fatal signal except faults. The library
 * starts it with all signals blocked.
 */
static sigset_t signals_block(void)
{
    static const int system[] = {SIGHUP, SIGINT, SIGTERM};
    static const int warnings[] = {SIGQUIT, SIGUSR1,   SIGUSR2, SIGALRM, SIGSTKFLT, SIGXCPU,
                                   SIGXFSZ, SIGVTALRM, SIGPROF, SIGIO,   SIGPWR};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof system / sizeof *system; i++)
        sigaddset(&set, system[i]);
    for (size_t i = 0; !node.system && i < sizeof warnings / sizeof *warnings; i++)
        sigaddset(&set, warnings[i]);
    for (int number = SIGRTMIN; !node.system && number <= SIGRTMAX; number++)
        sigaddset(&set, number);
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_SETMASK, &set, NULL);
    return set;
}

static void on_signal(int fd, short what, void *argument)
{
    (void)what, (void)argument;
    struct signalfd_siginfo received;
    if (read(fd, &received, sizeof received) != sizeof received)
        return;
    if (node.system && received.ssi_signo != SIGHUP) {
        event_base_loopbreak(node.events);
        return;
    }
    systemd_status("Ferry " FERRY_VERSION " is serving, and will restart once it has no client");
    lifetime_exit_when_idle();
}

/* Clients are not closed at exit, because that would report each rank to its peers as dead. */
static void serve(const struct location *location, int socket, bool has_files, const sigset_t *signals)
{
    must((node.events = event_base_new()));
    int signalled = signalfd(-1, signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signalled < 0)
        fail(EXIT_FAILURE, must_format("cannot make a descriptor for signals: %m"));
    must(event_add(must_event(signalled, EV_READ | EV_PERSIST, on_signal, NULL), NULL) == 0);
    events_install();
    lifetime_start();
    history_start(location);
    listener_start(socket, has_files);
    systemd_ready();
    event_base_dispatch(node.events);
    workers_stop();
    systemd_stopping();
    history_stop();
    runtime_files_remove();
}

int main(int argc, char **argv)
{
    struct daemon_options options = options_parse(argc, argv);
    sigset_t signals = signals_block();
    if (options.detach)
        closefrom(STDERR_FILENO + 1);
    else
        systemd_log_start();

    /* A private daemon's settings are those of the rank that started it, which reports bad ones itself. */
    char errmsg[LOCATION_ERROR_BYTES];
    if (node.system && settings_check(errmsg, sizeof errmsg) != 0)
        fail(EXIT_FAILURE, errmsg);
    accounts_start();

    struct location location;
    place_choose(&options, &location);
    int socket = node.system ? systemd_socket() : -ENOENT;
    if (socket == -EINVAL)
        fail(EXIT_FAILURE, "systemd must pass one socket, made with ListenSequentialPacket=");
    bool has_files = socket == -ENOENT;
    if (has_files)
        socket = runtime_files_create(&location, errmsg);
    if (socket == -EWOULDBLOCK && options.detach)
        return EXIT_SUCCESS;
    if (socket == -EWOULDBLOCK)
        snprintf(errmsg, sizeof errmsg, "another daemon already has %.512s/%s", location.folder,
                 location_file(&location, "sock").text);
    if (socket < 0)
        fail(EXIT_FAILURE, errmsg);

    const char *host = setting_text(SETTING_NCCL_HOSTID);
    if (host)
        snprintf(node.host, sizeof node.host, "%s", host);
    else
        gethostname(node.host, sizeof node.host - 1);
    node.identity = identity_make(&location);
    if (!node.system)
        shared_node_start(&location, boot_hash());
    node.started = monotonic_ms();
    /* Without its port the daemon still serves jobs on one node, and retries for each that crosses nodes. */
    if (node.system) {
        bool given = node.port;
        node.port = given ? node.port : SYSTEM_PORT;
        if (!port_reserve_system(!given))
            log_always("cannot take TCP port %u: %m; jobs across nodes fail until it is free", node.port);
        else if (!given && node.port != SYSTEM_PORT)
            log_always("TCP port %d is taken, so other daemons must be able to reach port %u", SYSTEM_PORT,
                       node.port);
    }
    if (options.detach)
        detach();
    serve(&location, socket, has_files, &signals);
    return EXIT_SUCCESS;
}
