/* Creates the daemon's files, and recreates them if their folder is cleaned up. */
#include "daemon/server/server.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "daemon/base/daemon.h"

enum { KEEP_LOG_SECONDS = 24 * 60 * 60 };

/* Only the lock's holder binds or unlinks the socket. The lock file stays, so all daemons lock one inode. */
static struct {
    struct location location;
    int folder, lock;
    struct stat folder_status, lock_status, socket_status;
    bool has_log, restored, folder_restored;
} files = {.folder = -1, .lock = -1};

static int files_fail(char *errmsg, const char *action, const char *suffix)
{
    int error = errno;
    snprintf(errmsg, LOCATION_ERROR_BYTES, "cannot %s %.512s/%s: %m", action, files.location.folder,
             location_file(&files.location, suffix).text);
    return -error;
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Looks up the path, as clients do. Only an error that proves the file gone counts as losing it. */
static bool file_is_ours(const char *suffix, const struct stat *ours)
{
    char path[PATH_MAX + sizeof(struct location_file)];
    struct stat found;
    snprintf(path, sizeof path, "%s/%s", files.location.folder, location_file(&files.location, suffix).text);
    return stat(path, &found) == 0 ? is_same_file(&found, ours) : errno != ENOENT && errno != ENOTDIR;
}

static int lock_take(char *errmsg)
{
    struct stat status;
    int lock = openat(files.folder, location_file(&files.location, "lock").text,
                      O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock < 0)
        return files_fail(errmsg, "lock", "lock");
    if (fstat(lock, &status) == 0 && files.lock >= 0 && is_same_file(&status, &files.lock_status)) {
        close(lock);
        return 0;
    }
    if (flock(lock, LOCK_EX | LOCK_NB) != 0) {
        int result = files_fail(errmsg, "lock", "lock");
        close(lock);
        return result;
    }
    if (files.lock >= 0)
        close(files.lock);
    files.lock = lock;
    files.lock_status = status;
    return 0;
}

static int socket_bind(char *errmsg)
{
    struct location_file file = location_file(&files.location, "sock");
    struct sockaddr_un address = location_address(&files.location, files.folder);
    unlinkat(files.folder, file.text, 0);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    mode_t mask = umask(node.system ? 0111 : 0177);
    bool bound = fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    umask(mask);
    if (bound && listen(fd, SOMAXCONN) == 0 && fstatat(files.folder, file.text, &files.socket_status, 0) == 0)
        return fd;
    int result = files_fail(errmsg, "listen at", "sock");
    if (fd >= 0)
        close(fd);
    return result;
}

/* A daemon that has just opened the lock file will find it removed, and recreate it. */
static void ended_daemon_remove(const struct location *location)
{
    int lock = openat(files.folder, location_file(location, "lock").text, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    if (lock < 0)
        return;
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
        unlinkat(files.folder, location_file(location, "sock").text, 0);
        unlinkat(files.folder, location_file(location, "log").text, 0);
        unlinkat(files.folder, location_file(location, "lock").text, 0);
    }
    close(lock);
}

/* Each scheduled job has files of its own, and its daemon is killed with it, so later daemons remove them. */
static void ended_daemons_remove(void)
{
    static const char suffix[] = PROTOCOL_SUFFIX ".log";
    struct location other = files.location;
    struct stat log;
    DIR *folder = opendir(other.folder);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (fnmatch("ferryd+*" PROTOCOL_SUFFIX ".log", entry->d_name, 0) != 0 ||
            fstatat(files.folder, entry->d_name, &log, AT_SYMLINK_NOFOLLOW) != 0 ||
            log.st_mtime > time(NULL) - KEEP_LOG_SECONDS)
            continue;
        snprintf(other.name, sizeof other.name, "%.*s", (int)(strlen(entry->d_name) - strlen(suffix)),
                 entry->d_name);
        ended_daemon_remove(&other);
    }
    closedir(folder);
}

int runtime_files_create(const struct location *location, char *errmsg)
{
    files.location = *location;
    if ((files.folder = location_open(location, errmsg)) < 0)
        return files.folder;
    fstat(files.folder, &files.folder_status);
    location_await_restore(location);
    int result = lock_take(errmsg);
    if (result == 0 && (result = socket_bind(errmsg)) >= 0) {
        location_mark(location);
        ended_daemons_remove();
    }
    return result;
}

static void log_open(int flags)
{
    int log = openat(files.folder, location_file(&files.location, "log").text,
                     O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | flags, 0600);
    if (log < 0)
        return;
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    close(log);
}

void runtime_files_open_log(void)
{
    files.has_log = true;
    log_open(O_TRUNC);
}

bool runtime_files_are_lost(void)
{
    return files.lock >= 0 &&
           !(file_is_ours("lock", &files.lock_status) && file_is_ours("sock", &files.socket_status));
}

/* Another user may have taken the name meanwhile. The default folder then moves to a new name. */
static int folder_restore(char *errmsg)
{
    struct stat status;
    if (files.location.kind == LOCATION_DEFAULT)
        location_make(&files.location, errmsg);
    else if (mkdir(files.location.folder, 0700) == 0)
        chmod(files.location.folder, files.folder_status.st_mode & 07777);
    int folder = location_open(&files.location, errmsg);
    if (folder < 0)
        return folder;
    if (fstat(folder, &status) != 0 ||
        (status.st_uid != geteuid() && status.st_uid != files.folder_status.st_uid)) {
        close(folder);
        return -EPERM;
    }
    files.folder_restored |= !is_same_file(&status, &files.folder_status);
    files.folder_status = status;
    close(files.folder);
    files.folder = folder;
    return 0;
}

int runtime_files_restore(void)
{
    char errmsg[LOCATION_ERROR_BYTES];
    int result = folder_restore(errmsg);
    if (result || (result = lock_take(errmsg)))
        return result;
    files.restored = true;
    if (files.has_log)
        log_open(0);
    return socket_bind(errmsg);
}

/* A daemon that has just opened the lock file will find it removed, and recreate it. */
void runtime_files_remove(void)
{
    if (files.lock < 0 || !file_is_ours("lock", &files.lock_status))
        return;
    unlinkat(files.folder, location_file(&files.location, "sock").text, 0);
    if (files.restored) {
        unlinkat(files.folder, location_file(&files.location, "log").text, 0);
        unlinkat(files.folder, location_file(&files.location, "lock").text, 0);
    }
    if (files.folder_restored)
        rmdir(files.location.folder);
}
