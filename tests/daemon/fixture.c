/* Joins, exchanges, and looks at the daemon from outside. */
#include "tests/daemon/fixture.h"

#include "ipc/settings.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

ncclUniqueId id_share(struct rank *rank)
{
    ncclUniqueId id = {0};
    if (rank->index == 0)
        CHECK_OK(unique_id_make(&id));
    rank_broadcast(rank, 0, &id, sizeof(id));
    return id;
}

struct member *member_make(void)
{
    struct member *member = NULL;
    CHECK_OK(member_new(&member));
    return member;
}

ncclResult_t join_try(const ncclUniqueId *id, int rank, int nranks, struct member **joined)
{
    struct member *member = member_make();
    ncclResult_t result =
        member_join(member, id, rank, nranks, &(struct member_info){"host", -1, NULL, NULL});
    if (result == ncclSuccess && joined)
        *joined = member;
    else
        member_free(member, false);
    return result;
}

struct member *join_all(struct rank *rank)
{
    struct member *member = NULL;
    ncclUniqueId id = id_share(rank);
    CHECK_OK(join_try(&id, rank->index, rank->count, &member));
    return member;
}

struct member *join_alone(const struct member_info *info)
{
    ncclUniqueId id;
    struct member *member = member_make();
    CHECK_OK(unique_id_make(&id));
    CHECK_OK(member_join(member, &id, 0, 1, info));
    return member;
}

void exchange_check(struct member *member, int rank, int nranks, int round)
{
    struct allgather *all = NULL;
    int own = 1000 * round + rank;
    CHECK_OK(member_allgather(member, &(struct allgather_item){.data = &own, .size = sizeof(own)}, &all));
    for (int peer = 0; peer < nranks; peer++) {
        CHECK_EQ(allgather_item(all, peer)->size, sizeof(own));
        CHECK_EQ(*(const int *)allgather_item(all, peer)->data, 1000 * round + peer);
    }
    allgather_free(all);
}

enum failure_cause departure_await(const struct member *member, int rank)
{
    const struct status_page *page = member_status(member);
    CHECK_EVENTUALLY(__atomic_load_n(&page->departed, __ATOMIC_ACQUIRE) >> rank & 1, SOON);
    return page->departures[rank];
}

int memfd_marked(size_t size, uint64_t mark)
{
    int fd = memfd_create("marked", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECKF(fd >= 0, "cannot make a memfd: %m");
    CHECK(!ftruncate(fd, (off_t)size) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
    CHECK_EQ(pwrite(fd, &mark, sizeof(mark), 0), sizeof(mark));
    return fd;
}

uint64_t memfd_mark(int fd)
{
    uint64_t mark = 0;
    CHECK_EQ(pread(fd, &mark, sizeof(mark), 0), sizeof(mark));
    return mark;
}

long long status_number(const char *key)
{
    struct command command = ferryctl("status", "--json");
    json_t *status = command.status ? NULL : json_loads(command.out, 0, NULL);
    long long number = status ? json_member_integer(status, key) : -1;
    json_decref(status);
    command_free(&command);
    return number;
}

void daemon_end(pid_t daemon, int signal)
{
    CHECK(daemon > 1 && !kill(daemon, signal));
    CHECK_EVENTUALLY(!process_alive(daemon), SOON);
}

pid_t daemon_start(const char *option)
{
    struct path program = build_path("bin/ferryd");
    struct command command =
        command_run((const char *const[]){program.text, "--detach", "--folder", sandbox_dir(), option, NULL});
    CHECKF(command.status == 0, "ferryd failed: %s", command.err);
    command_free(&command);
    return ferryctl_daemon_pid();
}

void reset_require(void)
{
    if (geteuid() != 0)
        cr_skip_test("reaching into a daemon's sockets takes root");
}

void users_prepare(void)
{
    if (geteuid() != 0)
        cr_skip_test("only root can run ranks as other users");
    CHECK(!chmod(sandbox_dir(), 0755));
    daemon_start("--system");
}

void descriptors_limit(unsigned soft, bool hard_too)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){soft, hard_too ? soft : limit.rlim_max}));
}

void setting_put(const char *name, const char *value)
{
    CHECK(!(value ? setenv(name, value, 1) : unsetenv(name)));
    settings_reload();
}
