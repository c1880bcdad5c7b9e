/* Runs each task once its leaders have ended. Every block has a CPU thread, so all are resident at once. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "tests/standin/work.h"

enum { WORKER_IDLE_MICROSECONDS = 500000, QUERY_MICROSECONDS = 500, PAGE_BYTES = 4096 };

/* A block of a kernel, another task, or a callback. */
struct job {
    struct task *task;
    uint32_t part;
    uint64_t seed;
    void (*function)(void *context);
    void *context;
};

struct worker {
    LIST_ENTRY(worker) link;
    pthread_cond_t wake;
    bool busy;
    struct job job;
};

static LIST_HEAD(, worker) idle_workers;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static unsigned in_flight, stalls;

static void task_finish(struct task *task);

static struct timespec time_after(long microseconds)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long nanoseconds = time.tv_nsec + microseconds * 1000;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

/* Zeroing an arena would otherwise touch every page of it. */
static void fill_run(const struct action *fill)
{
    bool whole_pages = ((uintptr_t)fill->to | fill->size) % PAGE_BYTES == 0;
    if (fill->byte || !whole_pages || madvise(fill->to, fill->size, MADV_REMOVE) != 0)
        memset(fill->to, fill->byte, fill->size);
}

static void job_run(const struct job *job, struct fibers **fibers)
{
    if (!job->task) {
        job->function(job->context);
        return;
    }
    const struct action *action = &job->task->action;
    if (action->kind == ACTION_KERNEL)
        block_run(fibers, &(struct block_order){action->kernel, action->argument, action->device, job->part,
                                                action->threads, job->seed, action->blocks,
                                                action->dynamic_bytes, machine.late_signals});
    else if (action->kind == ACTION_COPY)
        memmove(action->to, action->from, action->size);
    else
        fill_run(action);
}

static void *worker_main(void *context)
{
    struct worker *worker = context;
    struct fibers *fibers = NULL;

    for (bool busy = true; busy;) {
        struct job job = worker->job;
        job_run(&job, &fibers);
        pthread_mutex_lock(&lock);
        worker->busy = false;
        LIST_INSERT_HEAD(&idle_workers, worker, link);
        if (job.task && --job.task->parts == 0)
            task_finish(job.task);
        struct timespec deadline = time_after(WORKER_IDLE_MICROSECONDS);
        while (!worker->busy && !pthread_cond_clockwait(&worker->wake, &lock, CLOCK_MONOTONIC, &deadline))
            ;
        busy = worker->busy;
        if (!busy)
            LIST_REMOVE(worker, link);
        pthread_mutex_unlock(&lock);
    }
    fibers_free(fibers);
    free(worker);
    return NULL;
}

static void job_post(struct job job)
{
    struct worker *worker = LIST_FIRST(&idle_workers);
    sigset_t all, previous;
    pthread_t thread;

    if (worker) {
        LIST_REMOVE(worker, link);
        worker->job = job;
        worker->busy = true;
        pthread_cond_signal(&worker->wake);
        return;
    }
    worker = allocate(sizeof(*worker));
    *worker = (struct worker){.wake = PTHREAD_COND_INITIALIZER, .busy = true, .job = job};
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, worker_main, worker) != 0)
        standin_abort("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_detach(thread);
}

void callback_post(void (*function)(void *context), void *context)
{
    job_post((struct job){.function = function, .context = context});
}

/* Returns whether the task has ended, as it has nothing to run. */
static bool task_unblock(struct task *task)
{
    static uint64_t blocks_run;
    enum action_kind kind = task->action.kind;

    if (--task->blockers)
        return false;
    if ((kind != ACTION_KERNEL && kind != ACTION_COPY && kind != ACTION_FILL) || kernel_has_trapped())
        return true;
    task->parts = kind == ACTION_KERNEL ? task->action.blocks : 1;
    for (uint32_t part = 0; part < task->parts; part++)
        job_post((struct job){.task = task, .part = part, .seed = machine.seed << 32 | blocks_run++});
    return false;
}

static void task_finish(struct task *task)
{
    struct timespec now = time_after(0);
    struct set finished = {0};

    for (set_add(&finished, task); finished.count; task_put(task)) {
        task = finished.items[--finished.count];
        task->done = true;
        task->done_at = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
        for (size_t i = 0; i < task->followers.count; i++)
            if (task_unblock(task->followers.items[i]))
                set_add(&finished, task->followers.items[i]);
        set_clear(&task->followers);
        objects_release(&task->objects);
        in_flight--;
    }
    set_clear(&finished);
    pthread_cond_broadcast(&ended);
}

struct action action_copy(const struct action *action)
{
    struct action copy = *action;
    if (action->kind == ACTION_KERNEL) {
        size_t bytes = action->kernel->argument_bytes;
        copy.argument = memcpy(allocate(bytes), action->argument, bytes);
    }
    return copy;
}

/* The second reference lasts until it has ended. */
struct task *task_new(const struct action *action)
{
    struct task *task = allocate(sizeof(*task));
    *task = (struct task){.action = action_copy(action), .references = 2, .blockers = 1};
    in_flight++;
    return task;
}

bool task_done(const struct task *task)
{
    return !task || task->done;
}

void task_follow(struct task *task, struct task *leader)
{
    if (!task_done(leader) && set_add(&leader->followers, task))
        task->blockers++;
}

void task_start(struct task *task)
{
    if (task_unblock(task))
        task_finish(task);
}

void task_put(struct task *task)
{
    if (task && --task->references == 0) {
        free(task->action.argument);
        free(task);
    }
}

void task_assign(struct task **slot, struct task *task)
{
    if (task)
        task->references++;
    task_put(*slot);
    *slot = task;
}

static hipError_t tasks_outcome(void)
{
    return kernel_has_trapped() ? hipErrorLaunchFailure : hipSuccess;
}

hipError_t task_await(struct task *task)
{
    struct task *held = NULL;
    task_assign(&held, task);
    while (!task_done(held))
        pthread_cond_wait(&ended, &lock);
    task_put(held);
    return tasks_outcome();
}

/* An application that spins on a query would take the CPU from the kernel that it waits for. */
hipError_t task_query(struct task *task)
{
    struct timespec deadline = time_after(QUERY_MICROSECONDS);
    struct task *held = NULL;
    task_assign(&held, task);
    while (!task_done(held) && !pthread_cond_clockwait(&ended, &lock, CLOCK_MONOTONIC, &deadline))
        ;
    bool done = task_done(held);
    task_put(held);
    return done ? tasks_outcome() : hipErrorNotReady;
}

hipError_t tasks_drain(bool stalling)
{
    stalls += stalling;
    while (in_flight)
        pthread_cond_wait(&ended, &lock);
    stalls -= stalling;
    pthread_cond_broadcast(&ended);
    return tasks_outcome();
}

void tasks_await_stall(void)
{
    while (stalls)
        pthread_cond_wait(&ended, &lock);
}
