/*
 * Groups communicators into jobs, and decides when to write each. A daemon may be killed with its job, so it
 * also writes while the job runs: briefly now and then, and in full once the job stalls or fails.
 */
#include "daemon/server/history.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/recorder/recorder.h"
#include "ipc/history_file.h"

enum {
    TICK_MS = 250,
    FIRST_WRITE_MS = 1000, /* later writes are a quarter of the job's age apart */
    LONGEST_PAUSE_MS = 60000,
    STOP_MS = 1000,
    TIMED_MS = TIMING_SLICES * TIMING_SLICE_NS / 1000000,

    /* Records of one rank. All nodes may write to one home folder, so a large job gets fewer. */
    BRIEF_RECORDS = 64,
    FEW_RECORDS = 16,
    MOST_RECORDS = 4096,
    COMM_RECORDS = 1 << 17, /* of a job's largest communicator, on all nodes */
    NODE_RECORDS = 1 << 16, /* of a job's connected ranks */

    /* Bounds on ended communicators, in memory: of a job, and of all jobs. */
    JOB_ENDED_COMMS = 256,
    JOB_ENDED_BYTES = 4 << 20,
    ALL_ENDED_BYTES = 256 << 20,
    WAITING_JOBS = 1024, /* that have ended, and wait for the disk */
};

struct kept_job {
    uint64_t serial;
    struct history_file *file;
    Ferry__History stored;
    TAILQ_HEAD(, kept_comm) comms;
    uint32_t present, most_present, largest; /* ranks: connected; the most at once; of one communicator */
    size_t ended_comms, ended_bytes;
    int64_t started, due;
    int64_t timings_due; /* until then, `stored.timings` stay as they are */
    bool changed;        /* since the last write, in a way that cannot wait until `due` */
    bool lingering;      /* its end has been written, and a process may yet make another communicator */
};

/* What a client's hello said. */
struct kept_process {
    uint64_t job; /* the serial of its latest */
    bool has_failed;
    char *program, *scheduler_job, *pod;
};

static struct table processes; /* by client */
static struct table jobs;      /* by serial */
static struct table running;   /* communicators, by running_key() */
static size_t ended_bytes, running_jobs;
static struct event *tick;

static char *label_copy(const char *label)
{
    return label ? must_copy(label, LIMIT_NAME_BYTES) : NULL;
}

static uint64_t running_key(const struct local_rank *local_rank)
{
    return hash_word(local_rank->comm->alias, local_rank->client->account.uid);
}

static uint32_t job_most_records(const struct kept_job *job)
{
    uint32_t most = MIN(MAX(COMM_RECORDS / job->largest, FEW_RECORDS), MOST_RECORDS);
    most = MIN(most, MAX(NODE_RECORDS / job->most_present, 1));
    return ended_bytes > ALL_ENDED_BYTES ? MIN(most, FEW_RECORDS) : most;
}

/* Jobs. */

static struct kept_job *job_new(const struct local_rank *local_rank, const struct kept_process *process)
{
    static uint64_t serials;
    struct kept_job *job = must_alloc(sizeof *job);
    uid_t uid = local_rank->client->account.uid;
    *job = (struct kept_job){.serial = ++serials,
                             .file = history_file_new(uid, local_rank->comm->id),
                             .stored = FERRY__HISTORY__INIT,
                             .largest = 1,
                             .started = monotonic_ms(),
                             .due = monotonic_ms() + FIRST_WRITE_MS,
                             .timings_due = monotonic_ms() + TIMED_MS / 2};
    TAILQ_INIT(&job->comms);
    job->stored.host = node.host;
    job->stored.uid = uid;
    job->stored.has_daemon = true;
    job->stored.daemon = hash_word(node.identity, (uint64_t)node.started);
    job->stored.program = label_copy(process->program);
    job->stored.scheduler_job = label_copy(process->scheduler_job);
    job->stored.pod = label_copy(process->pod);
    must(table_add(&jobs, job->serial, job));
    return job;
}

static void job_drop_ended(struct kept_job *job, struct kept_comm *kept)
{
    size_t bytes = ferry__history_comm__get_packed_size(&kept->stored);
    job->ended_comms--;
    job->ended_bytes -= bytes;
    ended_bytes -= bytes;
    TAILQ_REMOVE(&job->comms, kept, link);
    kept_comm_free(kept);
}

/* Drops the oldest ended communicators, except the first that failed. */
static void job_add_ended(struct kept_job *job, struct kept_comm *kept)
{
    size_t bytes = ferry__history_comm__get_packed_size(&kept->stored);
    job->ended_comms++;
    job->ended_bytes += bytes;
    ended_bytes += bytes;
    if (!kept->stored.n_ranks)
        job_drop_ended(job, kept);
    bool has_failure = false;
    for (struct kept_comm *oldest = TAILQ_FIRST(&job->comms), *next;
         oldest && (job->ended_comms > JOB_ENDED_COMMS || job->ended_bytes > JOB_ENDED_BYTES);
         oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        if (!has_failure && oldest->stored.failure)
            has_failure = true;
        else if (!oldest->comm)
            job_drop_ended(job, oldest);
    }
}

static void job_free(struct kept_job *job)
{
    for (struct kept_comm *kept = TAILQ_FIRST(&job->comms), *next; kept; kept = next) {
        next = TAILQ_NEXT(kept, link);
        job_drop_ended(job, kept);
    }
    table_remove(&jobs, job->serial);
    history_file_close(job->file);
    free(job->stored.program);
    free(job->stored.scheduler_job);
    free(job->stored.pod);
    free(job->stored.timings.data);
    free(job);
}

static void on_timings(void *bytes, Ferry__CommReport *piece)
{
    Ferry__HistoryTimings timings = FERRY__HISTORY_TIMINGS__INIT;
    timings.n_pieces = 1;
    timings.pieces = &piece;
    must(packed_append(bytes, &timings.base));
}

/* A device's timings cover all its communicators, so one that brings no new device is left out. */
static void job_read_timings(struct kept_job *job)
{
    struct table devices = {0};
    struct kept_comm *kept;
    const struct local_rank *local_rank;
    job->stored.timings.len = 0;
    TAILQ_FOREACH (kept, &job->comms, link) {
        size_t known = devices.count;
        if (!kept->comm || !kept->comm->formed)
            continue;
        COMM_EACH_LOCAL_RANK (kept->comm, local_rank) {
            uint64_t key = hash_word((uintptr_t)local_rank->client, (uint64_t)local_rank->device);
            if (!table_find(&devices, key))
                must(table_add(&devices, key, kept));
        }
        if (devices.count > known)
            recorder_report_timings(kept->comm, 0, on_timings, &job->stored.timings);
    }
    table_free(&devices);
    job->stored.has_timings = job->stored.has_timed = job->stored.timings.len != 0;
    job->stored.timed = realtime_ns();
}

static void job_write(struct kept_job *job)
{
    if (job->present && monotonic_ms() >= job->timings_due)
        job_read_timings(job);
    Ferry__History history = job->stored;
    struct kept_comm *kept;
    uint32_t most_records = MIN(job_most_records(job), BRIEF_RECORDS);
    history.comms = must_alloc((job->ended_comms + job->present + 1) * sizeof(Ferry__HistoryComm *));
    TAILQ_FOREACH (kept, &job->comms, link) {
        history.comms[history.n_comms++] = &kept->stored;
        if (kept->comm && (kept->stored.stall || kept->stored.failure))
            most_records = job_most_records(job);
    }
    TAILQ_FOREACH (kept, &job->comms, link)
        if (kept->comm)
            kept_comm_read(kept, most_records);
    history.written = realtime_ns();
    history.monotonic = monotonic_ns();
    history_file_write(job->file, &history);
    free(history.comms);
    TAILQ_FOREACH (kept, &job->comms, link)
        kept_comm_trim(kept);

    int64_t now = monotonic_ms();
    job->due = now + MIN(MAX((now - job->started) / 4, FIRST_WRITE_MS), LONGEST_PAUSE_MS);
    job->lingering = !job->present;
    job->changed = false;
}

static void job_tick(struct kept_job *job)
{
    struct kept_comm *kept;
    TAILQ_FOREACH (kept, &job->comms, link)
        if (kept->comm && kept_comm_diagnose(kept))
            job->changed = true;
    if (history_file_is_busy(job->file))
        return;
    if (job->changed || (job->present && monotonic_ms() >= job->due))
        job_write(job);
    else if (!job->present)
        job_free(job);
}

static void on_tick(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    struct kept_job *job;
    TABLE_EACH (&jobs, job)
        job_tick(job);
    if (jobs.count)
        event_arm(tick, TICK_MS);
}

/* Events. */

void history_note_join(struct local_rank *local_rank, uint32_t ranks)
{
    struct kept_process *process = table_find(&processes, (uintptr_t)local_rank->client);
    if (!process)
        return;
    struct kept_comm *kept = table_find(&running, running_key(local_rank));
    if (!kept) {
        struct kept_job *job = table_find(&jobs, process->job);
        if (!job && jobs.count - running_jobs >= WAITING_JOBS)
            return;
        kept = kept_comm_new(local_rank->comm);
        kept->job = job ? job : job_new(local_rank, process);
        TAILQ_INSERT_TAIL(&kept->job->comms, kept, link);
        must(table_add(&running, running_key(local_rank), kept));
    }
    struct kept_job *job = kept->job;
    kept_comm_add(kept, local_rank, ranks);
    process->job = job->serial;
    running_jobs += job->present++ == 0;
    job->most_present = MAX(job->most_present, job->present);
    job->largest = MAX(job->largest, ranks);
    if (job->lingering)
        job->changed = true;
    if (!event_pending(tick, EV_TIMEOUT, NULL))
        event_arm(tick, TICK_MS);
}

/* A process that saw an error in one communicator then fails its others, so that error must be dated first.
 */
static void process_diagnose(const struct client *client)
{
    const struct local_rank *local_rank;
    TABLE_EACH (&client->local_ranks, local_rank) {
        struct kept_comm *kept = table_find(&running, running_key(local_rank));
        if (kept && kept_comm_diagnose(kept))
            kept->job->changed = true;
    }
}

void history_note_departure(struct local_rank *local_rank)
{
    struct kept_process *process = table_find(&processes, (uintptr_t)local_rank->client);
    struct kept_comm *kept = table_find(&running, running_key(local_rank));
    if (!kept || !kept_comm_has(kept, local_rank))
        return;
    struct kept_job *job = kept->job;
    if (local_rank->comm->slots[local_rank->slot].departure && !process->has_failed) {
        process->has_failed = true;
        process_diagnose(local_rank->client);
    }
    /* A rank's timings go with it, so those from before the first of several departures are kept. */
    if (monotonic_ms() >= job->timings_due) {
        job_read_timings(job);
        job->timings_due = monotonic_ms() + TIMED_MS;
    }
    kept_comm_remove(kept, local_rank, job_most_records(job));
    running_jobs -= --job->present == 0;
    if (!job->present || kept->stored.failure)
        job->changed = true;
    if (!kept->present) {
        table_remove(&running, running_key(local_rank));
        kept->comm = NULL;
        job_add_ended(job, kept);
    }
    /* A program that makes and destroys communicators in a loop is written only once a tick. */
    if (!job->present && !job->lingering && !history_file_is_busy(job->file))
        job_write(job);
}

void history_note_hello(struct client *client, const Ferry__Hello *hello)
{
    if (!tick)
        return;
    struct kept_process *process = must_alloc(sizeof *process);
    *process = (struct kept_process){.program = label_copy(hello->program),
                                     .scheduler_job = label_copy(hello->scheduler_job),
                                     .pod = label_copy(hello->pod)};
    must(table_add(&processes, (uintptr_t)client, process));
}

void history_forget(struct client *client)
{
    struct kept_process *process = table_remove(&processes, (uintptr_t)client);
    if (!process)
        return;
    free(process->program);
    free(process->scheduler_job);
    free(process->pod);
    free(process);
}

void history_start(const struct location *location)
{
    if (history_store_open(location))
        tick = must_event(-1, 0, on_tick, NULL);
}

bool history_is_ending(void)
{
    const struct kept_job *job;
    TABLE_EACH (&jobs, job)
        if (!job->present && (job->changed || history_file_is_busy(job->file)))
            return true;
    return false;
}

static bool job_await_disk(const struct kept_job *job, int64_t deadline)
{
    while (history_file_is_busy(job->file) && monotonic_ms() < deadline)
        usleep(1000);
    return !history_file_is_busy(job->file);
}

void history_stop(void)
{
    int64_t deadline = monotonic_ms() + STOP_MS;
    struct kept_job *job;
    TABLE_EACH (&jobs, job)
        if ((job->changed || job->present) && job_await_disk(job, deadline))
            job_write(job);
    TABLE_EACH (&jobs, job)
        job_await_disk(job, deadline);
}
