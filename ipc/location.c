/* Chooses a daemon's folder and name, and connects to it. */
#include "ipc/location.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/hash.h"
#include "ipc/settings.h"

enum { RESTORE_LOOKS = 200, RESTORE_LOOK_US = 10000 };

__attribute__((format(printf, 3, 4))) static int reason_set(char *reason, int error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    errno = error;
    vsnprintf(reason, LOCATION_ERROR_BYTES, format, arguments);
    va_end(arguments);
    return -error;
}

/* Adds at most 31 bytes. A value that is long or unfit for a file's name goes in as its hash. */
static void name_add(char *name, const char *label, const char *value)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t used = strlen(name), length = strlen(value);
    if (length <= 25 && strspn(value, plain) == length)
        snprintf(name + used, LOCATION_NAME_BYTES - used, "+%s=%.25s", label, value);
    else
        snprintf(name + used, LOCATION_NAME_BYTES - used, "+%s~%016" PRIx64, label,
                 hash_bytes(0, value, length));
}

/* Appends the variable's value, or else `otherwise` unless that is NULL. */
static void variable_append(char ids[static PATH_MAX], const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    size_t used = strlen(ids);
    if ((value && *value) || (value = otherwise))
        snprintf(ids + used, PATH_MAX - used, "%s%s", used ? "." : "", value);
}

/* One scheduler may run inside another's job, so all count. Only Grid Engine's JOB_ID is too common a name.
 */
bool location_job(char ids[static PATH_MAX])
{
    static const char *const others[] = {"PBS_JOBID",  "LSB_JOBID", "LSB_JOBINDEX",       "FLUX_JOB_ID",
                                         "OAR_JOB_ID", "PJM_JOBID", "_CONDOR_SCRATCH_DIR"};
    *ids = '\0';
    variable_append(ids, "SLURM_JOB_ID", NULL);
    bool is_step = *ids;
    if (is_step)
        variable_append(ids, "SLURM_STEP_ID", "batch");
    for (size_t at = 0; at < sizeof others / sizeof *others; at++)
        variable_append(ids, others[at], NULL);
    if (!*ids) {
        variable_append(ids, "JOB_ID", NULL);
        variable_append(ids, "SGE_TASK_ID", NULL);
    }
    return is_step;
}

static void name_choose(char *name)
{
    const char *host = setting_text(SETTING_NCCL_HOSTID);
    char ids[PATH_MAX];
    bool is_step = location_job(ids);
    snprintf(name, LOCATION_NAME_BYTES, "ferryd");
    if (host)
        name_add(name, "host", host);
    if (*ids)
        name_add(name, is_step ? "step" : "job", ids);
}

size_t location_machine_length(const char *name)
{
    const char *last = strrchr(name, '+');
    return last && strncmp(last, "+host", 5) != 0 ? (size_t)(last - name) : strlen(name);
}

bool location_is_sibling(const char *own, const char *other)
{
    size_t length = location_machine_length(own);
    return strlen(other) < LOCATION_NAME_BYTES && !strchr(other, '/') && strcmp(own, other) != 0 &&
           location_machine_length(other) == length && memcmp(own, other, length) == 0;
}

/*
 * The default folder. Any user can take a name in /tmp, so there is a series: ferry-UID, ferry-UID.1 and so
 * on. The last one that is private to this user is used, since an earlier name may become free and be created
 * while a job runs in a later one. Only the user and root can create such a folder.
 */

static void default_name(unsigned number, char *path)
{
    snprintf(path, PATH_MAX, number ? "/tmp/ferry-%u.%u" : "/tmp/ferry-%u", geteuid(), number);
}

static bool is_private_folder(const struct stat *status)
{
    return S_ISDIR(status->st_mode) && status->st_uid == geteuid() && !(status->st_mode & 077);
}

/* Returns whether the folder exists. If not, `path` is the first name that is free. */
static bool default_find(char *path)
{
    struct stat status;
    long last = -1;
    unsigned first_free = 0;
    for (; default_name(first_free, path), lstat(path, &status) == 0; first_free++)
        last = is_private_folder(&status) ? first_free : last;

    char prefix[32];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "ferry-%u.", geteuid());
    DIR *tmp = opendir("/tmp");
    for (const struct dirent *entry; tmp && (entry = readdir(tmp));) {
        if (strncmp(entry->d_name, prefix, length) != 0)
            continue;
        unsigned number = (unsigned)strtoul(entry->d_name + length, NULL, 10);
        default_name(number, path);
        if (number > last && lstat(path, &status) == 0 && is_private_folder(&status))
            last = number;
    }
    if (tmp)
        closedir(tmp);
    default_name(last < 0 ? first_free : (unsigned)last, path);
    return last >= 0;
}

/* Looks again after mkdir(), since another process of this user, or another user, may have been faster. */
static int default_make(char *path)
{
    for (bool made = false; !default_find(path);) {
        if (made)
            return EPERM;
        if (!(made = mkdir(path, 0700) == 0) && errno != EEXIST)
            return errno;
    }
    return 0;
}

/* The default is under neither XDG_RUNTIME_DIR nor TMPDIR: launchers give those different values by rank. */
int location_find_private(struct location *location, char *reason)
{
    const char *chosen = setting_text(SETTING_FERRY_RUNTIME_DIR);
    char here[PATH_MAX] = "";
    location->kind = chosen ? LOCATION_CHOSEN : LOCATION_DEFAULT;
    name_choose(location->name);
    if (!chosen)
        default_find(location->folder);
    else if (*chosen != '/' && !getcwd(here, sizeof here))
        return reason_set(reason, errno,
                          "FERRY_RUNTIME_DIR is relative, and the current folder is unknown: %m");
    else if (snprintf(location->folder, PATH_MAX, "%s%s%s", here, *here ? "/" : "", chosen) >= PATH_MAX)
        return reason_set(reason, ENAMETOOLONG, "FERRY_RUNTIME_DIR is longer than %d bytes", PATH_MAX - 1);
    return 0;
}

int location_find(struct location *location, char *reason)
{
    if (setting_is_set(SETTING_FERRY_RUNTIME_DIR) ||
        access(LOCATION_SYSTEM_FOLDER "/ferryd" PROTOCOL_SUFFIX ".sock", F_OK) != 0)
        return location_find_private(location, reason);
    *location =
        (struct location){.kind = LOCATION_SYSTEM, .folder = LOCATION_SYSTEM_FOLDER, .name = "ferryd"};
    return 0;
}

bool location_find_other_version(char path[static PATH_MAX])
{
    glob_t found = {0};
    *path = '\0';
    glob(LOCATION_SYSTEM_FOLDER "/ferryd{.v*,}.sock", GLOB_BRACE, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !*path; i++)
        if (!strstr(found.gl_pathv[i], PROTOCOL_SUFFIX ".sock"))
            snprintf(path, PATH_MAX, "%s", found.gl_pathv[i]);
    globfree(&found);
    return *path;
}

int location_make(struct location *location, char *reason)
{
    int error = 0;
    if (location->kind == LOCATION_DEFAULT)
        error = default_make(location->folder);
    else if (mkdir(location->folder, location->kind == LOCATION_SYSTEM ? 0755 : 0700) != 0 && errno != EEXIST)
        error = errno;
    if (!error)
        return 0;
    return reason_set(reason, error,
                      "cannot make the daemon's folder %.512s: %m; FERRY_RUNTIME_DIR chooses it",
                      location->folder);
}

int location_open(const struct location *location, char *reason)
{
    bool in_tmp = location->kind == LOCATION_DEFAULT;
    int folder = open(location->folder, O_PATH | O_DIRECTORY | O_CLOEXEC | (in_tmp ? O_NOFOLLOW : 0));
    if (folder < 0)
        return reason_set(reason, errno, "cannot open the daemon's folder %.512s: %m", location->folder);
    struct stat status;
    if (in_tmp && (fstat(folder, &status) != 0 || !is_private_folder(&status))) {
        close(folder);
        return reason_set(reason, EPERM, "the daemon's folder %.512s is not for this user alone",
                          location->folder);
    }
    return folder;
}

struct location_file location_file(const struct location *location, const char *suffix)
{
    struct location_file file;
    snprintf(file.text, sizeof file.text, "%s" PROTOCOL_SUFFIX ".%s", location->name, suffix);
    return file;
}

struct sockaddr_un location_address(const struct location *location, int folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder,
             location_file(location, "sock").text);
    return address;
}

/* In a folder that others may write, the listener could be anybody's. */
static bool listener_trusted(int socket, int folder)
{
    struct ucred peer;
    struct stat status;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           fstat(folder, &status) == 0 &&
           (peer.uid == 0 || peer.uid == geteuid() || peer.uid == status.st_uid);
}

static int socket_connect(int socket, const struct location *location, int folder, char *reason)
{
    struct sockaddr_un address = location_address(location, folder);
    if (connect(socket, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno == ENOENT || errno == ECONNREFUSED)
            return reason_set(reason, ECONNREFUSED, "no daemon listens at %.512s/%s", location->folder,
                              location_file(location, "sock").text);
        return reason_set(reason, errno, "cannot connect to %.512s/%s: %m", location->folder,
                          location_file(location, "sock").text);
    }
    if (!listener_trusted(socket, folder))
        return reason_set(reason, EPERM, "%.512s/%s belongs to another user's program; set FERRY_RUNTIME_DIR",
                          location->folder, location_file(location, "sock").text);
    return 0;
}

int location_connect(const struct location *location, char *reason)
{
    int folder = location_open(location, reason);
    if (folder < 0)
        return folder;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int result = fd < 0 ? reason_set(reason, errno, "cannot make a socket for the daemon: %m")
                        : socket_connect(fd, location, folder, reason);
    close(folder);
    if (result && fd >= 0)
        close(fd);
    return result ? result : fd;
}

/* The mark is a shared lock on one byte of "/", which survives /tmp clean-ups and is private to a container.
 * Any user can take that lock, so it may only ever cause a short wait. */
static struct flock mark_of(const struct location *location, short type)
{
    struct location_file file = location_file(location, "sock");
    uint64_t hash = hash_bytes(geteuid(), file.text, strlen(file.text));
    if (location->kind != LOCATION_DEFAULT)
        hash = hash_bytes(hash, location->folder, strlen(location->folder));
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)(hash >> 2), .l_len = 1};
}

void location_mark(const struct location *location)
{
    struct flock mark = mark_of(location, F_RDLCK);
    fcntl(open("/", O_RDONLY | O_CLOEXEC), F_OFD_SETLK, &mark);
}

void location_await_restore(const struct location *location)
{
    char path[PATH_MAX + sizeof(struct location_file)];
    snprintf(path, sizeof path, "%s/%s", location->folder, location_file(location, "sock").text);
    int root = open("/", O_RDONLY | O_CLOEXEC);
    if (root < 0)
        return;
    for (int look = 0; look < RESTORE_LOOKS && access(path, F_OK) != 0; look++) {
        struct flock mark = mark_of(location, F_WRLCK);
        if (fcntl(root, F_OFD_GETLK, &mark) != 0 || mark.l_type == F_UNLCK)
            break;
        usleep(RESTORE_LOOK_US);
    }
    close(root);
}
