/* Chooses a daemon's folder and name, and connects to it. */
#include "ipc/place.h"

#include <errno.h>
#include <fcntl.h>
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

/* The default is under neither XDG_RUNTIME_DIR nor TMPDIR: launchers give those different values by rank. */
int place_find_private(struct place *place, char *fault)
{
    const char *chosen = setting_text(SETTING_FERRY_RUNTIME_DIR);
    char here[PATH_MAX] = "";
    place->kind = chosen ? PLACE_CHOSEN : PLACE_DEFAULT;
    name_choose(place->name);
    if (!chosen)
        snprintf(place->folder, PATH_MAX, "/tmp/ferry-%u", geteuid());
    else if (*chosen != '/' && !getcwd(here, sizeof here))
        return fault_set(fault, errno,
                         "FERRY_RUNTIME_DIR is relative, and the current folder is unknown: %m");
    else if (snprintf(place->folder, PATH_MAX, "%s%s%s", here, *here ? "/" : "", chosen) >= PATH_MAX)
        return fault_set(fault, ENAMETOOLONG, "FERRY_RUNTIME_DIR is longer than %d bytes", PATH_MAX - 1);
    return 0;
}

int place_find(struct place *place, char *fault)
{
    if (setting_is_set(SETTING_FERRY_RUNTIME_DIR) || access(PLACE_SYSTEM_FOLDER "/ferryd.sock", F_OK) != 0)
        return place_find_private(place, fault);
    *place = (struct place){.kind = PLACE_SYSTEM, .folder = PLACE_SYSTEM_FOLDER, .name = "ferryd"};
    return 0;
}

int place_make(const struct place *place, char *fault)
{
    if (mkdir(place->folder, place->kind == PLACE_SYSTEM ? 0755 : 0700) == 0 || errno == EEXIST)
        return 0;
    return fault_set(fault, errno, "cannot make the daemon's folder %.512s: %m; FERRY_RUNTIME_DIR chooses it",
                     place->folder);
}

int place_open(const struct place *place, char *fault)
{
    bool in_tmp = place->kind == PLACE_DEFAULT;
    int folder = open(place->folder, O_PATH | O_DIRECTORY | O_CLOEXEC | (in_tmp ? O_NOFOLLOW : 0));
    if (folder < 0)
        return fault_set(fault, errno, "cannot open the daemon's folder %.512s: %m", place->folder);
    struct stat status;
    if (in_tmp && (fstat(folder, &status) != 0 || status.st_uid != geteuid() || (status.st_mode & 077))) {
        close(folder);
        return fault_set(fault, EPERM,
                         "the daemon's folder %.512s is not for this user alone; remove it, or set "
                         "FERRY_RUNTIME_DIR",
                         place->folder);
    }
    return folder;
}

struct place_file place_file(const struct place *place, const char *suffix)
{
    struct place_file file;
    snprintf(file.text, sizeof file.text, "%s.%s", place->name, suffix);
    return file;
}

struct sockaddr_un place_address(const struct place *place, int folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s.sock", folder, place->name);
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
            return fault_set(fault, ECONNREFUSED, "no daemon listens at %.512s/%s.sock", place->folder,
                             place->name);
        return fault_set(fault, errno, "cannot connect to %.512s/%s.sock: %m", place->folder, place->name);
    }
    if (!listener_trusted(socket, folder))
        return fault_set(fault, EPERM,
                         "%.512s/%s.sock belongs to another user's program; set FERRY_RUNTIME_DIR",
                         place->folder, place->name);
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
