/* History files: who can read them, what they hold, their bounds, and disks and files that are not right. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "ipc/history_file.h"
#include "tests/history/history.h"
#include "tests/support/process.h"
#include "tests/support/system_daemon.h"

TestSuite(files, .init = history_open, .timeout = TEST_SECONDS);

enum { FILE_BYTES = 1 << 16, ALICE = 54321, BOB = 54322 };

static size_t bytes_read(const char *path, char bytes[static FILE_BYTES])
{
    FILE *file = fopen(path, "re");
    CHECKF(file, "cannot open %s", path);
    size_t size = fread(bytes, 1, FILE_BYTES, file);
    fclose(file);
    CHECK(size > 0 && size < FILE_BYTES);
    return size;
}

static void secretive_run(struct rank *rank)
{
    char payload[] = "the payload is private";
    ncclUniqueId *id = job_shared(rank->job), own = context_share_id(rank);
    ncclComm_t comm;
    if (rank->index == 0)
        *id = own;
    CHECK_NCCL(ncclCommInitRank(&comm, 2, own, rank->index));
    CHECK_NCCL(ncclBroadcast(payload, payload, sizeof payload, ncclChar, 0, comm, NULL));
    CHECK_NCCL(ncclCommDestroy(comm));
}

Test(files, are_private_and_hold_no_payload_or_secret)
{
    enum { SECRET_AT = 24, SECRET_BYTES = 32 }; /* in a unique id */
    static char bytes[FILE_BYTES];
    struct path path;
    struct stat status;
    CHECK(!setenv("FERRY_COMM_SECRET", "the secret is private", 1));
    umask(0);
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = secretive_run});
    job_wait(job);
    json_decref(history_await(1, 2));
    CHECK_EQ(history_files(&path), 1);
    CHECK(stat(path.text, &status) == 0 && (status.st_mode & 0777) == 0600);
    CHECK(stat(history_folder().text, &status) == 0 && (status.st_mode & 0777) == 0700);
    size_t size = bytes_read(path.text, bytes);
    CHECK(!memmem(bytes, size, "is private", 10));
    for (size_t at = SECRET_AT; at < SECRET_AT + SECRET_BYTES; at += 8)
        CHECK(!memmem(bytes, size, (char *)job_shared(job) + at, 8));
    job_free(job);
}

static void alice_run(struct rank *rank)
{
    user_become(ALICE);
    job_completing(rank);
}

static bool user_can_open(uid_t uid, const char *path, int flags)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        user_become(uid);
        _exit(open(path, flags) < 0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    return status == 0;
}

Test(files, of_the_system_daemon_can_be_read_by_their_user_alone)
{
    glob_t found;
    system_daemon_run("bin/ferryd", -1, 20000 + getpid() % 8000);
    pid_t daemon = ferryctl_daemon_pid();
    job_run(2, alice_run, NULL);
    json_t *list = history_await(1, 2);
    CHECK_NUMBER(list, "0/uid", ALICE);
    CHECK(glob(sandbox_path("history-54321/*").text, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    const char *file = found.gl_pathv[0];
    CHECK(user_can_open(ALICE, sandbox_path("history-54321").text, O_RDONLY));
    CHECK(user_can_open(ALICE, file, O_RDONLY) && !user_can_open(ALICE, file, O_WRONLY));
    CHECK(!user_can_open(BOB, sandbox_path("history-54321").text, O_RDONLY));
    CHECK(!chmod(sandbox_path("history-54321").text, 0755) && !user_can_open(BOB, file, O_RDONLY));
    CHECK(!kill(daemon, SIGTERM));
    globfree(&found);
    json_decref(list);
}

Test(files, of_version_1_keep_opening)
{
    static char bytes[FILE_BYTES];
    history_file_put("old.history", bytes, bytes_read(build_path("tests/version1.history").text, bytes));
    json_t *list = ferryctl_json("history");
    CHECK_TEXT(list, "0/ending", "failed");
    CHECK_TEXT(list, "0/scheduler_job", "4711.0");
    CHECK_NUMBER(list, "0/first_failure/rank", 1);
    CHECK_TEXT(list, "0/comms/0/ranks/1/state", "died");
    static const char *const operations[] = {"AllReduce", "Reduce",    "ReduceScatter",
                                             "AllGather", "Broadcast", "Send"};
    for (size_t at = 0; at < sizeof operations / sizeof *operations; at++)
        CHECK_TEXT(json_array_get(json_at(list, "0/comms/0/ranks/1/operations"), at), "operation",
                   operations[at]);
    CHECK_TEXT(list, "0/comms/0/ranks/1/operations/0/type", "float32");
    json_decref(list);
}

Test(files, that_are_damaged_are_named_and_hide_no_other)
{
    static char bytes[FILE_BYTES];
    size_t size = bytes_read(build_path("tests/version1.history").text, bytes), damaged = 0;
    char name[64];
    for (size_t at = 0; at < size; at += at < sizeof(struct history_header) ? 1 : 13, damaged += 2) {
        snprintf(name, sizeof name, "cut%zu.history", at);
        history_file_put(name, bytes, at);
        snprintf(name, sizeof name, "flipped%zu.history", at);
        bytes[at] ^= 2;
        history_file_put(name, bytes, size);
        bytes[at] ^= 2;
    }
    history_file_put("unfinished.history.new", bytes, size / 2);
    CHECK(!chdir(history_folder().text) && !mkfifo("fifo.history", 0600) && !mkdir("folder.history", 0700));
    job_run(2, job_completing, NULL);
    json_decref(history_await(1, 2));

    struct command command = ferryctl("history");
    size_t lines = 0;
    for (const char *at = command.err; (at = strstr(at, "ferryctl: skipping ")); at++)
        lines++;
    CHECK_EQ(command.status, 0);
    CHECK_EQ(lines, damaged + 2);
    CHECK_CONTAINS(command.err, "/cut0.history: it is damaged\n");
    CHECK_CONTAINS(command.err, "/flipped8.history: its format is that of a later release\n");
    CHECK_CONTAINS(command.out, "completed");
    command_free(&command);
}

/* Its contents do not matter to the daemon. */
static void old_file_put(const char *name, size_t size, int hours)
{
    static const char zeros[FILE_BYTES];
    struct timespec then = {.tv_sec = time(NULL) - 3600L * hours};
    history_file_put(name, zeros, size);
    CHECK(!chdir(history_folder().text) && !utimensat(AT_FDCWD, name, (struct timespec[]){then, then}, 0));
}

Test(files, are_removed_oldest_first_beyond_the_size)
{
    CHECK(!setenv("FERRY_HISTORY_BYTES", "128K", 1));
    old_file_put("newest.history", 64 << 10, 1);
    old_file_put("older.history", 1, 2);
    old_file_put("unfinished.history.new", 1, 3);
    old_file_put("oldest.history", 1, 4);
    old_file_put("notes", 1, 5);
    job_run(2, job_completing, NULL);
    CHECK_EVENTUALLY(access("oldest.history", F_OK) != 0, SOON);
    CHECK_EVENTUALLY(access("unfinished.history.new", F_OK) != 0, SOON);
    CHECK(!access("newest.history", F_OK) && !access("older.history", F_OK) && !access("notes", F_OK));
}

Test(files, are_removed_after_30_days)
{
    old_file_put("kept.history", 1, 30 * 24 - 1);
    old_file_put("expired.history", 1, 30 * 24 + 1);
    job_run(2, job_completing, NULL);
    CHECK_EVENTUALLY(access("expired.history", F_OK) != 0, SOON);
    CHECK(!access("kept.history", F_OK));
}

Test(files, are_not_written_with_a_size_of_0)
{
    CHECK(!setenv("FERRY_HISTORY_BYTES", "0", 1));
    job_run(2, job_completing, NULL);
    pid_t daemon = ferryctl_daemon_pid();
    CHECK(!kill(daemon, SIGTERM));
    CHECK_EVENTUALLY(!process_alive(daemon), SOON);
    CHECK(access(history_folder().text, F_OK) != 0);
}

Test(files, a_full_disk_harms_no_job_and_no_record)
{
    static const int many = 3000; /* whose records need more than the disk has */
    if (unshare(CLONE_NEWNS) != 0)
        cr_skip_test("a mount namespace takes root");
    CHECK(!mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) && !mkdir(history_folder().text, 0700));
    CHECK(!mount("small", history_folder().text, "tmpfs", 0, "size=16K,mode=700"));
    CHECK(!setenv("NCCL_DEBUG", "WARN", 1));
    job_run(1, job_completing, NULL);
    json_decref(history_await(1, 1));
    job_run(1, job_completing, &many);
    struct path log = sandbox_path("ferryd" PROTOCOL_SUFFIX ".log");
    CHECK_EVENTUALLY(file_count(log.text, "No space left on device") == 1, SOON);
    job_run(2, job_completing, NULL);
    json_t *list = history_await(2, 2);
    CHECK_TEXT(list, "0/ending", "completed");
    CHECK_TEXT(list, "1/ending", "completed");
    json_decref(list);
    CHECK(!umount2(history_folder().text, MNT_DETACH));
}

Test(files, are_not_written_through_a_link_that_another_user_may_have_made)
{
    CHECK(!setenv("NCCL_DEBUG", "WARN", 1));
    CHECK(!mkdir(sandbox_path("elsewhere").text, 0700) && !symlink("elsewhere", history_folder().text));
    job_run(1, job_completing, NULL);
    struct path log = sandbox_path("ferryd" PROTOCOL_SUFFIX ".log");
    CHECK_EVENTUALLY(file_count(log.text, "cannot keep a job's history") == 1, SOON);
    CHECK_EQ(history_files(NULL), 0);
}
