/* Chooses a daemon's folder and name, and connects to it. */
#include "ipc/place.h"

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

__attribute__((format(printf, 3, 4))) static int fault_set(char *fault, int error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    errno = error;
    vsnprintf(fault, PLACE_FAULT_BYTES, format, arguments);
    va_end(arguments);
    return -error;
}

/* Adds at most 31 bytes. A value that is long or unfit for a file's name goes in as its hash. */
static void name_add(char *name, const char *label, const char *value)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t used = strlen(name), length = strlen(value);
    if (length <= 25 && strspn(value, plain) == length)
        snprintf(name + used, PLACE_NAME_BYTES - used, "+%s=%.25s", label, value);
    else
        snprintf(name + used, PLACE_NAME_BYTES - used, "+%s~%016" PRIx64, label,
                 hash_bytes(0, value, length));
}

static void name_choose(char *name)
{
    const char *host = setting_text(SETTING_NCCL_HOSTID);
    const char *job = getenv("SLURM_JOB_ID"), *step = getenv("SLURM_STEP_ID");
    snprintf(name, PLACE_NAME_BYTES, "ferryd");
    if (host)
        name_add(name, "host", host);
    if (job && *job) {
        char both[128];
        snprintf(both, sizeof both, "%s.%s", job, step && *step ? step : "batch");
        name_add(name, "step", both);
    }
}

/*
 * The default folder. Any user may take a name in /tmp, so there is a series of them: ferry-UID, ferry-UID.1
 * and so on. Only the user and root can make a folder that is the user's alone, and the last such is in use.
 * It is the last because an earlier name may become free, and be made, while a job runs in a later one.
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
int place_find_private(struct place *place, char *fault)
{
    const char *chosen = setting_text(SETTING_FERRY_RUNTIME_DIR);
    char here[PATH_MAX] = "";
    place->kind = chosen ? PLACE_CHOSEN : PLACE_DEFAULT;
    name_choose(place->name);
    if (!chosen)
        default_find(place->folder);
    else if (*chosen != '/' && !getcwd(here, sizeof here))
        return fault_set(fault, errno,
                         "FERRY_RUNTIME_DIR is relative, and the current folder is unknown: %m");
    else if (snprintf(place->folder, PATH_MAX, "%s%s%s", here, *here ? "/" : "", chosen) >= PATH_MAX)
        return fault_set(fault, ENAMETOOLONG, "FERRY_RUNTIME_DIR is longer than %d bytes", PATH_MAX - 1);
    return 0;
}

int place_find(struct place *place, char *fault)
{
    if (setting_is_set(SETTING_FERRY_RUNTIME_DIR) ||
        access(PLACE_SYSTEM_FOLDER "/ferryd" PROTOCOL_SUFFIX ".sock", F_OK) != 0)
        return place_find_private(place, fault);
    *place = (struct place){.kind = PLACE_SYSTEM, .folder = PLACE_SYSTEM_FOLDER, .name = "ferryd"};
    return 0;
}

bool place_find_other_version(char path[static PATH_MAX])
{
    glob_t found = {0};
    *path = '\0';
    glob(PLACE_SYSTEM_FOLDER "/ferryd{.v*,}.sock", GLOB_BRACE, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !*path; i++)
        if (!strstr(found.gl_pathv[i], PROTOCOL_SUFFIX ".sock"))
            snprintf(path, PATH_MAX, "%s", found.gl_pathv[i]);
    globfree(&found);
    return *path;
}

int place_make(struct place *place, char *fault)
{
    int error = 0;
    if (place->kind == PLACE_DEFAULT)
        error = default_make(place->folder);
    else if (mkdir(place->folder, place->kind == PLACE_SYSTEM ? 0755 : 0700) != 0 && errno != EEXIST)
        error = errno;
    if (!error)
        return 0;
    return fault_set(fault, error, "cannot make the daemon's folder %.512s: %m; FERRY_RUNTIME_DIR chooses it",
                     place->folder);
}

int place_open(const struct place *place, char *fault)
{
    bool in_tmp = place->kind == PLACE_DEFAULT;
    int folder = open(place->folder, O_PATH | O_DIRECTORY | O_CLOEXEC | (in_tmp ? O_NOFOLLOW : 0));
    if (folder < 0)
        return fault_set(fault, errno, "cannot open the daemon's folder %.512s: %m", place->folder);
    struct stat status;
    if (in_tmp && (fstat(folder, &status) != 0 || !is_private_folder(&status))) {
        close(folder);
        return fault_set(fault, EPERM, "the daemon's folder %.512s is not for this user alone",
                         place->folder);
    }
    return folder;
}

struct place_file place_file(const struct place *place, const char *suffix)
{
    struct place_file file;
    snprintf(file.text, sizeof file.text, "%s" PROTOCOL_SUFFIX ".%s", place->name, suffix);
    return file;
}

struct sockaddr_un place_address(const struct place *place, int folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder,
             place_file(place, "sock").text);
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

static int socket_connect(int socket, const struct place *place, int folder, char *fault)
{
    struct sockaddr_un address = place_address(place, folder);
    if (connect(socket, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno == ENOENT || errno == ECONNREFUSED)
            return fault_set(fault, ECONNREFUSED, "no daemon listens at %.512s/%s", place->folder,
                             place_file(place, "sock").text);
        return fault_set(fault, errno, "cannot connect to %.512s/%s: %m", place->folder,
                         place_file(place, "sock").text);
    }
    if (!listener_trusted(socket, folder))
        return fault_set(fault, EPERM, "%.512s/%s belongs to another user's program; set FERRY_RUNTIME_DIR",
                         place->folder, place_file(place, "sock").text);
    return 0;
}

int place_connect(const struct place *place, char *fault)
{
    int folder = place_open(place, fault);
    if (folder < 0)
        return folder;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int result = fd < 0 ? fault_set(fault, errno, "cannot make a socket for the daemon: %m")
                        : socket_connect(fd, place, folder, fault);
    close(folder);
    if (result && fd >= 0)
        close(fd);
    return result ? result : fd;
}

/*
 * The mark is a shared lock on one byte of "/", which no clean-up removes and each container has for itself.
 * Any user can take that lock, so it is only ever a reason for a short wait.
 */
static struct flock mark_of(const struct place *place, short type)
{
    struct place_file file = place_file(place, "sock");
    uint64_t hash = hash_bytes(geteuid(), file.text, strlen(file.text));
    if (place->kind != PLACE_DEFAULT)
        hash = hash_bytes(hash, place->folder, strlen(place->folder));
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)(hash >> 2), .l_len = 1};
}

void place_mark(const struct place *place)
{
    struct flock mark = mark_of(place, F_RDLCK);
    fcntl(open("/", O_RDONLY | O_CLOEXEC), F_OFD_SETLK, &mark);
}

void place_await_restore(const struct place *place)
{
    char path[PATH_MAX + sizeof(struct place_file)];
    snprintf(path, sizeof path, "%s/%s", place->folder, place_file(place, "sock").text);
    int root = open("/", O_RDONLY | O_CLOEXEC);
    if (root < 0)
        return;
    for (int look = 0; look < RESTORE_LOOKS && access(path, F_OK) != 0; look++) {
        struct flock mark = mark_of(place, F_WRLCK);
        if (fcntl(root, F_OFD_GETLK, &mark) != 0 || mark.l_type == F_UNLCK)
            break;
        usleep(RESTORE_LOOK_US);
    }
    close(root);
}
