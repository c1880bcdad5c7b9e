/* Writes history files atomically, for their owners alone, and removes those beyond a user's bounds. */
#include "daemon/server/history.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "daemon/base/thread.h"
#include "ipc/history_file.h"
#include "ipc/log.h"
#include "ipc/settings.h"

enum {
    SIZE_STEP = 32 << 10, /* files count in these, which bounds their number too */
    DAY_SECONDS = 24 * 3600,
};

struct history_file {
    STAILQ_ENTRY(history_file) link;
    uid_t uid;
    char name[64], temporary[64];
    _Atomic bool busy;
    bool is_closed; /* so the thread frees it */

    /* The thread's, while `busy`. */
    int fd;                        /* holds the lock; at first it only reserves a descriptor */
    struct history_header *header; /* and the body after it; NULL to remove the file */
};

static struct {
    char root[PATH_MAX];
    int levels; /* how many of the root's last components may be made */
    int chosen; /* the root if it is the daemon's folder, so that once removed it gets no more files; else -1
                 */
    size_t user_bytes;
    time_t seconds;
    struct account account;

    pthread_mutex_t lock;
    pthread_cond_t queued;
    STAILQ_HEAD(, history_file) queue;
} store = {.lock = PTHREAD_MUTEX_INITIALIZER,
           .queued = PTHREAD_COND_INITIALIZER,
           .queue = STAILQ_HEAD_INITIALIZER(store.queue)};

/* Bounds. */

struct stored_file {
    char name[64];
    double written;
    size_t bytes;
};

static int newest_first(const void *a, const void *b)
{
    double first = ((const struct stored_file *)a)->written,
           second = ((const struct stored_file *)b)->written;
    return (first < second) - (first > second);
}

/* Also counts the temporary files that killed daemons left. Other daemons may be pruning the same folder. */
static void folder_prune(int folder)
{
    struct dirent **entries;
    int found = scandirat(folder, ".", &entries, NULL, NULL);
    if (found < 0)
        return;
    struct stored_file *files = must_alloc(((size_t)found + 1) * sizeof *files);
    size_t count = 0, total = 0;
    for (int at = 0; at < found; free(entries[at++])) {
        struct stat status;
        const char *name = entries[at]->d_name;
        if (!strstr(name, HISTORY_SUFFIX) || strlen(name) >= sizeof files->name ||
            fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        memcpy(files[count].name, name, strlen(name));
        files[count].written = (double)status.st_mtime + (double)status.st_mtim.tv_nsec / 1e9;
        files[count++].bytes = roundup((size_t)MAX(status.st_size, 1), SIZE_STEP);
    }
    free(entries);
    qsort(files, count, sizeof *files, newest_first);
    for (const struct stored_file *file = files; file < files + count; file++)
        if ((total += file->bytes) > store.user_bytes || file->written < (double)(time(NULL) - store.seconds))
            unlinkat(folder, file->name, 0);
    free(files);
}

/* Others may be able to write the root, so the folder must be the daemon's own. Returns -1 with errno. */
static int own_folder_open(int root, const char *path)
{
    struct stat status;
    int folder = openat(root, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder >= 0 && (fstat(folder, &status) != 0 || status.st_uid != geteuid())) {
        close(folder);
        errno = EPERM;
        return -1;
    }
    return folder;
}

/* Also for users who run no more jobs. */
static void folders_prune(void)
{
    struct dirent **entries = NULL;
    int root = open(store.root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root < 0)
        return;
    for (int at = scandirat(root, ".", &entries, NULL, NULL); at-- > 0; free(entries[at])) {
        const char *name = entries[at]->d_name;
        int folder = strstr(name, HISTORY_FOLDER_PREFIX) == name ? own_folder_open(root, name) : -1;
        if (folder < 0)
            continue;
        folder_prune(folder);
        close(folder);
    }
    free((void *)entries);
    close(root);
}

/* Writing, on the thread. */

/* The system's daemon cannot give a file away, so it lets the user read through an ACL. Where the file system
 * has none, only root can. */
static void reader_allow(int fd, uid_t uid, uint16_t permissions)
{
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entries[5];
    } acl = {{POSIX_ACL_XATTR_VERSION},
             {{ACL_USER_OBJ, permissions | ACL_WRITE, 0},
              {ACL_USER, permissions, uid},
              {ACL_GROUP_OBJ, 0, 0},
              {ACL_MASK, permissions, 0},
              {ACL_OTHER, 0, 0}}};
    if (uid != geteuid() && uid != 0)
        fsetxattr(fd, "system.posix_acl_access", &acl, sizeof acl, 0);
}

static void root_make(const char *path, int levels)
{
    char parent[PATH_MAX];
    if (levels == 0 || mkdir(path, node.system ? 0755 : 0700) == 0 || errno != ENOENT)
        return;
    snprintf(parent, sizeof parent, "%s", path);
    root_make(dirname(parent), levels - 1);
    mkdir(path, 0700);
}

/* Returns -1 with errno. */
static int folder_open(uid_t uid)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/" HISTORY_FOLDER_PREFIX "%u", store.chosen < 0 ? store.root : ".", uid);
    root_make(store.root, store.levels);
    bool made = mkdirat(store.chosen, path, 0700) == 0;
    if (!made && errno != EEXIST)
        return -1;
    int folder = own_folder_open(store.chosen, path);
    if (folder >= 0 && made)
        reader_allow(folder, uid, ACL_READ | ACL_EXECUTE);
    return folder;
}

static bool bytes_write(int fd, const char *bytes, size_t size)
{
    for (ssize_t written; size; bytes += written, size -= (size_t)written)
        if ((written = write(fd, bytes, size)) < 0)
            return false;
    return true;
}

/* Returns 0 or an errno. After a failure, the file is as it was. */
static int file_replace(struct history_file *file, int folder)
{
    size_t size = sizeof *file->header + file->header->size, counted = roundup(size, SIZE_STEP);
    if (counted > MIN(store.user_bytes, HISTORY_MAX_BYTES))
        return EFBIG;
    struct stat old;
    bool grows =
        fstatat(folder, file->name, &old, 0) != 0 || counted > roundup((size_t)old.st_size, SIZE_STEP);
    file->header->checksum = hash_bytes(0, file->header + 1, file->header->size);
    int fd = openat(folder, file->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno;
    flock(fd, LOCK_EX | LOCK_NB);
    reader_allow(fd, file->uid, ACL_READ);
    if (!bytes_write(fd, (const char *)file->header, size) || fdatasync(fd) != 0 ||
        renameat(folder, file->temporary, folder, file->name) != 0) {
        int error = errno;
        close(fd);
        unlinkat(folder, file->temporary, 0);
        return error;
    }
    if (grows)
        folder_prune(folder);
    if (file->fd >= 0)
        close(file->fd);
    file->fd = fd;
    return 0;
}

static void file_store(struct history_file *file)
{
    static int last_error;
    int folder = folder_open(file->uid), error = folder < 0 ? errno : 0;
    if (folder >= 0) {
        if (file->header)
            error = file_replace(file, folder);
        else
            unlinkat(folder, file->name, 0);
        close(folder);
    }
    if (error && error != last_error) {
        errno = last_error = error;
        log_warn("cannot keep a job's history in %s: %m", store.root);
    }
    free(file->header);
    file->header = NULL;
    file->busy = false;
}

/* Returns NULL at `until`. */
static struct history_file *queue_take(time_t until)
{
    pthread_mutex_lock(&store.lock);
    while (STAILQ_EMPTY(&store.queue) &&
           pthread_cond_timedwait(&store.queued, &store.lock, &(struct timespec){.tv_sec = until}) == 0)
        ;
    struct history_file *file = STAILQ_FIRST(&store.queue);
    if (file)
        STAILQ_REMOVE_HEAD(&store.queue, link);
    pthread_mutex_unlock(&store.lock);
    return file;
}

static void *store_run(void *argument)
{
    pthread_setname_np(pthread_self(), "ferryd-history");
    for (;;) {
        folders_prune();
        time_t tomorrow = time(NULL) + DAY_SECONDS;
        for (struct history_file *file; (file = queue_take(tomorrow));) {
            if (file->is_closed) {
                close(file->fd);
                free(file);
            } else {
                file_store(file);
            }
        }
    }
    return argument;
}

/* The control thread's part. */

static void queue_add(struct history_file *file)
{
    file->busy = true;
    pthread_mutex_lock(&store.lock);
    STAILQ_INSERT_TAIL(&store.queue, file, link);
    pthread_mutex_unlock(&store.lock);
    pthread_cond_signal(&store.queued);
}

void history_file_write(struct history_file *file, const Ferry__History *history)
{
    size_t size = ferry__history__get_packed_size(history);
    if (history->n_comms) {
        file->header = must_alloc(sizeof *file->header + size);
        *file->header = (struct history_header){.version = HISTORY_VERSION, .size = (uint32_t)size};
        memcpy(file->header->magic, HISTORY_MAGIC, sizeof file->header->magic);
        ferry__history__pack(history, (uint8_t *)(file->header + 1));
    }
    queue_add(file);
}

bool history_file_is_busy(const struct history_file *file)
{
    return file->busy;
}

/* Daemons of many nodes may share the folder, and all have the communicator. */
struct history_file *history_file_new(uid_t uid, uint64_t comm)
{
    struct history_file *file = must_alloc(sizeof *file);
    *file = (struct history_file){.uid = uid, .fd = open("/dev/null", O_RDONLY | O_CLOEXEC)};
    snprintf(file->name, sizeof file->name, "%016" PRIx64 "-%016" PRIx64 HISTORY_SUFFIX, comm,
             hash_word(node.identity, (uint64_t)monotonic_ns()));
    snprintf(file->temporary, sizeof file->temporary, "%.48s.new", file->name);
    account_force_charge(&store.account, RESOURCE_DESCRIPTORS, 1);
    return file;
}

void history_file_close(struct history_file *file)
{
    account_refund(&store.account, RESOURCE_DESCRIPTORS, 1);
    file->is_closed = true;
    queue_add(file);
}

bool history_store_open(const struct location *location)
{
    store.user_bytes = (size_t)setting_int(SETTING_FERRY_HISTORY_BYTES);
    store.seconds = (time_t)setting_int(SETTING_FERRY_HISTORY_DAYS) * DAY_SECONDS;
    if (!store.user_bytes)
        return false;
    if (location->kind != LOCATION_DEFAULT) {
        store.levels = location->kind == LOCATION_SYSTEM;
        snprintf(store.root, sizeof store.root, "%s", store.levels ? HISTORY_SYSTEM_ROOT : location->folder);
    } else if (history_user_root(store.root)) {
        store.levels = 3;
    } else {
        log_warn("jobs leave no history, since neither XDG_STATE_HOME nor HOME is an absolute path");
        return false;
    }
    store.chosen = store.levels ? -1 : open(store.root, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (thread_start(store_run, NULL))
        return true;
    log_warn("jobs leave no history, since no thread can be started to write it: %m");
    return false;
}
