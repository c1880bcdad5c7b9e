/* A private daemon stays while it has clients, through signals and clean-ups, and exits once they are gone.
 */
#include "tests/daemon/fixture.h"

#include "libclient/rpc/service.h"

#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

TestSuite(lifetime, .timeout = TEST_SECONDS, .init = sandbox_open);

enum { PROMPTLY = 5 /* seconds; an idle daemon would stay for 10 */ };
enum { EVENT_JOINED, EVENT_END };

static void hold_communicator(struct rank *rank)
{
    struct member *member = join_all(rank);
    job_post(rank->job, EVENT_JOINED);
    job_await(rank->job, EVENT_END, 1);
    exchange_check(member, rank->index, rank->count, 0);
    member_free(member, false);
}

static struct job *holders_start(void)
{
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = hold_communicator});
    job_await(job, EVENT_JOINED, 2);
    return job;
}

static void holders_finish(struct job *job, pid_t daemon)
{
    job_post(job, EVENT_END);
    job_finish(job);
    CHECK_EVENTUALLY(!process_alive(daemon), PROMPTLY);
}

static void check_daemon(struct rank *rank)
{
    member_free(join_all(rank), false);
    CHECK_EQ(ferryctl_daemon_pid(), *(const pid_t *)rank->argument);
}

Test(lifetime, a_schedulers_signals_end_a_private_daemon_only_once_it_has_no_client)
{
    const int signals[] = {SIGTERM, SIGUSR1, SIGUSR2,   SIGINT,  SIGHUP, SIGQUIT, SIGALRM,  SIGXCPU,
                           SIGXFSZ, SIGPIPE, SIGVTALRM, SIGPROF, SIGIO,  SIGPWR,  SIGRTMIN, SIGRTMAX};
    struct job *job = holders_start();
    pid_t daemon = ferryctl_daemon_pid();
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        CHECK(!kill(daemon, signals[i]));
        CHECKF(status_number("pid") == daemon, "signal %d ended the daemon", signals[i]);
    }
    job_run(2, check_daemon, &daemon);
    holders_finish(job, daemon);
}

static atomic_bool started;

/* Only the service thread has children, and they are the daemons that it is starting. */
static void *children_signal(void *argument)
{
    for (char path[64]; !started;) {
        snprintf(path, sizeof path, "/proc/self/task/%d/children", *(pid_t *)argument);
        char *children = file_read(path);
        long child = children ? strtol(children, NULL, 10) : 0;
        if (child > 1)
            kill((pid_t)child, SIGUSR1);
        free(children);
    }
    return NULL;
}

static _Atomic pid_t service_thread;

static int service_thread_note(void)
{
    service_thread = gettid();
    return -1;
}

static void start_under_signals(struct rank *rank)
{
    (void)rank;
    static struct service_task task = {.run = service_thread_note};
    pthread_t thread;
    ncclUniqueId id;
    CHECK_OK(service_wake(&task));
    CHECK_EVENTUALLY(service_thread, SOON);
    CHECK(!pthread_create(&thread, NULL, children_signal, &(pid_t){service_thread}));
    CHECK_OK(unique_id_make(&id));
    started = true;
    CHECK(!pthread_join(thread, NULL));
}

Test(lifetime, signals_do_not_end_a_daemon_that_is_starting)
{
    job_run(1, start_under_signals, NULL);
}

Test(lifetime, the_system_daemon_stops_on_sigterm_though_it_has_clients)
{
    pid_t daemon = daemon_start("--system");
    struct job *job = holders_start();
    daemon_end(daemon, SIGTERM);
    job_free(job);
}

static int entry_remove(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void folder_remove(const char *folder)
{
    CHECK(!nftw(folder, entry_remove, 4, FTW_DEPTH | FTW_PHYS));
}

Test(lifetime, new_processes_reach_the_same_daemon_after_a_clean_up_and_it_leaves_nothing)
{
    struct path folder = sandbox_path("run");
    CHECK(!setenv("FERRY_RUNTIME_DIR", folder.text, 1));
    struct job *job = holders_start();
    pid_t daemon = ferryctl_daemon_pid();

    folder_remove(folder.text);
    job_run(2, check_daemon, &daemon);
    folder_remove(folder.text);
    CHECK_EQ(ferryctl_daemon_pid(), daemon);
    CHECK(!unlink(sandbox_path("run/ferryd" PROTOCOL_SUFFIX ".sock").text));
    job_run(2, check_daemon, &daemon);
    CHECK(!unlink(sandbox_path("run/ferryd" PROTOCOL_SUFFIX ".lock").text));
    CHECK_EVENTUALLY(!access(sandbox_path("run/ferryd" PROTOCOL_SUFFIX ".lock").text, F_OK), SOON);
    CHECK_EQ(ferryctl_daemon_pid(), daemon);

    holders_finish(job, daemon);
    CHECKF(access(folder.text, F_OK) != 0, "the daemon left the folder that it made");
}

Test(lifetime, a_daemon_stays_while_its_folder_cannot_be_made)
{
    CHECK(!mkdir(sandbox_path("job").text, 0700));
    CHECK(!setenv("FERRY_RUNTIME_DIR", sandbox_path("job/run").text, 1));
    struct job *job = holders_start();
    pid_t daemon = ferryctl_daemon_pid();
    folder_remove(sandbox_path("job").text);
    clock_sleep(0.5);
    CHECK(!mkdir(sandbox_path("job").text, 0700));
    job_run(1, check_daemon, &daemon);
    holders_finish(job, daemon);
}

Test(lifetime, an_idle_daemon_exits_when_its_folder_is_removed)
{
    struct path folder = sandbox_path("");
    pid_t daemon = daemon_start(NULL);
    sandbox_close();
    CHECK_EVENTUALLY(!process_alive(daemon), PROMPTLY);
    CHECKF(access(folder.text, F_OK) != 0, "the daemon made the folder again");
}
