/* Reads history files, and converts the daemon's report on running jobs to the same form. */
#include "daemon/ctl/jobs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/diagnosis/diagnosis.h"
#include "ipc/history_file.h"
#include "ipc/settings.h"
#include "ipc/table.h"

enum { READ_TRIES = 8 };

static void *allocated(void *memory)
{
    if (!memory)
        die("out of memory");
    return memory;
}

void *zeroed(size_t size)
{
    return allocated(calloc(1, size));
}

/* The capacity is the next power of two. */
void *array_grow(void *array, size_t count, size_t size)
{
    if ((count & (count - 1)) == 0)
        array = allocated(reallocarray(array, count ? 2 * count : 1, size));
    memset((char *)array + count * size, 0, size);
    return array;
}

void table_put(struct table *table, uint64_t key, void *value)
{
    if (!table_add(table, key, value))
        die("out of memory");
}

/* Files. */

/* Returns NULL, or what is wrong with the file. */
static const char *file_parse(int fd, const struct stat *status, Ferry__History **history)
{
    static const char damaged[] = "it is damaged";
    struct history_header header;
    if (!S_ISREG(status->st_mode) || read(fd, &header, sizeof header) != sizeof header ||
        memcmp(header.magic, HISTORY_MAGIC, sizeof header.magic) != 0)
        return damaged;
    if (header.version != HISTORY_VERSION)
        return "its format is that of a later release";
    if (header.size > HISTORY_MAX_BYTES || (size_t)status->st_size != sizeof header + header.size)
        return damaged;
    uint8_t *body = zeroed(header.size + 1);
    bool whole =
        read(fd, body, header.size) == header.size && hash_bytes(0, body, header.size) == header.checksum;
    *history = whole ? ferry__history__unpack(NULL, header.size, body) : NULL;
    free(body);
    return *history && (*history)->n_comms ? NULL : damaged;
}

/* A daemon unlocks a file once it has replaced it, so one that has no name any more is opened again. */
static const char *file_read(struct job_parts *parts, int folder, const char *name)
{
    for (int tries = 1;; tries++) {
        struct job_part part = {0};
        struct stat status = {0};
        int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (fd < 0)
            return errno == ENOENT ? NULL : strerror(errno);
        part.is_maintained = flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        if ((fstat(fd, &status) != 0 || status.st_nlink == 0) && tries < READ_TRIES) {
            close(fd);
            continue;
        }
        const char *fault = file_parse(fd, &status, &part.history);
        close(fd);
        if (!fault)
            *APPEND(parts->parts, parts->count) = part;
        return fault;
    }
}

/* In a root that others may write, a folder could be anybody's. */
static void folder_read(struct job_parts *parts, const char *root, const char *name)
{
    char path[PATH_MAX + NAME_MAX + 1];
    struct stat outer, inner;
    snprintf(path, sizeof path, "%s/%s", root, name);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) {
        if (errno != ENOENT && errno != ENOTDIR)
            warn("cannot read %s: %m", path);
        return;
    }
    DIR *folder = allocated(fdopendir(fd));
    bool trusted = stat(root, &outer) == 0 && fstat(fd, &inner) == 0 &&
                   (inner.st_uid == outer.st_uid || inner.st_uid == 0 ||
                    inner.st_uid == strtoul(name + strlen(HISTORY_FOLDER_PREFIX), NULL, 10));
    if (!trusted)
        warn("skipping %s: it belongs to another user", path);
    for (const struct dirent *entry; trusted && (entry = readdir(folder));) {
        const char *suffix = strrchr(entry->d_name, '.'), *fault;
        if (suffix && strcmp(suffix, HISTORY_SUFFIX) == 0 && (fault = file_read(parts, fd, entry->d_name)))
            warn("skipping %s/%s: %s", path, entry->d_name, fault);
    }
    closedir(folder);
}

static void root_read(struct job_parts *parts, const char *root)
{
    char own[32];
    DIR *folders = geteuid() == 0 ? opendir(root) : NULL;
    if (!folders) {
        snprintf(own, sizeof own, HISTORY_FOLDER_PREFIX "%u", geteuid());
        folder_read(parts, root, own);
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folders));)
        if (strncmp(entry->d_name, HISTORY_FOLDER_PREFIX, strlen(HISTORY_FOLDER_PREFIX)) == 0)
            folder_read(parts, root, entry->d_name);
    closedir(folders);
}

static int oldest_first(const void *a, const void *b)
{
    int64_t first = ((const struct job_part *)a)->history->written,
            second = ((const struct job_part *)b)->history->written;
    return (first > second) - (first < second);
}

void job_parts_read_files(struct job_parts *parts)
{
    char root[PATH_MAX];
    const char *chosen = setting_text(SETTING_FERRY_RUNTIME_DIR);
    root_read(parts, chosen ? chosen : HISTORY_SYSTEM_ROOT);
    if (!chosen && history_user_root(root))
        root_read(parts, root);
    if (parts->count)
        qsort(parts->parts, parts->count, sizeof *parts->parts, oldest_first);
}

/* The daemon's report. */

struct answers {
    struct job_parts *parts;
    size_t first;         /* part of the current communicator */
    struct table by_node; /* each part's History, by communicator and host */
};

uint64_t process_key(const char *host, int pid)
{
    return hash_bytes((uint64_t)pid << 32, host, strlen(host));
}

static Ferry__History *answer_find(struct answers *answers, const Ferry__CommReport *piece)
{
    const char *host = piece->host ? piece->host : "";
    uint64_t key = hash_bytes(piece->id, host, strlen(host));
    Ferry__History *history = table_find(&answers->by_node, key);
    if (history)
        return history;
    Ferry__HistoryComm *comm = zeroed(sizeof *comm);
    ferry__history_comm__init(comm);
    comm->id = piece->id;
    comm->name = "";
    ferry__history__init(history = zeroed(sizeof *history));
    history->host = allocated(strdup(host));
    *APPEND(history->comms, history->n_comms) = comm;
    *APPEND(answers->parts->parts, answers->parts->count) =
        (struct job_part){.history = history, .is_live = true, .is_maintained = true};
    table_put(&answers->by_node, key, history);
    return history;
}

static Ferry__HistoryRank *answer_rank(Ferry__History *history, uint32_t number)
{
    Ferry__HistoryComm *comm = history->comms[0];
    for (size_t at = 0; at < comm->n_ranks; at++)
        if (comm->ranks[at]->rank == number)
            return comm->ranks[at];
    Ferry__HistoryRank *rank = *APPEND(comm->ranks, comm->n_ranks) = zeroed(sizeof *rank);
    ferry__history_rank__init(rank);
    rank->rank = number;
    rank->process = hash_word(comm->id, number);
    rank->backend = "host";
    rank->seen = history->monotonic;
    return rank;
}

static void answer_add(struct answers *answers, const Ferry__CommReport *piece)
{
    Ferry__History *history = answer_find(answers, piece);
    Ferry__HistoryComm *comm = history->comms[0];
    if (piece->has_monotonic) {
        history->monotonic = piece->monotonic;
        history->written = piece->realtime;
    }
    comm->started = INT64_MAX;
    comm->size = piece->has_size ? piece->size : comm->size;
    if (!*comm->name && *piece->name)
        comm->name = allocated(strdup(piece->name));
    for (size_t at = 0; at < piece->n_records; at++)
        allocated(packed_append(&answer_rank(history, piece->records[at]->rank)->records,
                                &piece->records[at]->base));
    allocated(packed_append_links(&comm->links, piece));
    for (size_t at = 0; at < piece->n_ranks; at++) {
        const Ferry__RankReport *report = piece->ranks[at];
        if (!report->has_status)
            continue;
        Ferry__HistoryRank *rank = answer_rank(history, report->rank);
        struct rank_wait wait = rank_snapshot_read(piece, report, history->host).wait;
        history->uid = report->uid;
        rank->pid = report->pid;
        if (report->pid)
            rank->process = process_key(history->host, report->pid);
        rank->backend = allocated(strdup(report->backend ? report->backend : ""));
        rank->waiting = (char *)wait_name(&wait);
    }
}

/* A communicator belongs to its user on this node, whose part comes first. */
static void on_page(const Ferry__Report *report, void *context)
{
    struct answers *answers = context;
    for (size_t at = 0; at < report->n_comms; at++)
        answer_add(answers, report->comms[at]);
    if (report->more)
        return;
    for (size_t at = answers->first; at < answers->parts->count; at++)
        answers->parts->parts[at].history->uid = answers->parts->parts[answers->first].history->uid;
    answers->first = answers->parts->count;
}

void job_parts_ask_daemon(struct job_parts *parts, const struct ctl_options *options)
{
    struct answers answers = {.parts = parts, .first = parts->count};
    daemon_query(options, FERRY__QUERY__SUBJECT__RECORDS, on_page, &answers);
    table_free(&answers.by_node);
}
