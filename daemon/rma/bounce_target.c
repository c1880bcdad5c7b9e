/* Serves bounce requests on the node that owns the memory: assigns slots, and has the rank copy. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/rma/link.h"

enum {
    POOL_SLOTS = BOUNCE_SLOTS / 2,
    PACKETS_PER_POLL = 32,
};

struct bounce_job {
    TAILQ_ENTRY(bounce_job) waiting;
    struct rma_link *link; /* NULL if it was cancelled while the rank was running its command */
    struct rma_endpoint *endpoint;
    uint64_t id;
    enum { JOB_WAITING, JOB_HOLDING, JOB_RUNNING } state;
    bool own;
    struct bounce_cmd cmd; /* with no op, the job only reserves a slot */
};

static void result_send(struct rma_link *link, uint64_t id, bool done, uint32_t slot)
{
    Ferry__BounceResult result = FERRY__BOUNCE_RESULT__INIT;
    result.id = id;
    result.done = done;
    result.slot = slot;
    link_send(link, LINK_MESSAGE(BOUNCE_RESULT, bounce_result, &result));
}

static void job_free(struct bounce_job *job)
{
    if (job->link)
        table_remove(&job->link->bounce_jobs, job->id);
    if (job->state == JOB_WAITING)
        TAILQ_REMOVE(&job->endpoint->waiting[job->own], job, waiting);
    else
        job->endpoint->slots[job->cmd.slot] = NULL;
    free(job);
}

static void job_finish(struct bounce_job *job, bool done)
{
    job->state = JOB_HOLDING;
    if (job->link)
        result_send(job->link, job->id, done, job->cmd.slot);
    if (!job->link || !done || job->cmd.op == BOUNCE_STORE || job->cmd.op == BOUNCE_ADD)
        job_free(job);
}

/* The doorbell socket has room for one command for each slot, unless the rank has broken it. */
static void job_start(struct bounce_job *job)
{
    job->state = JOB_RUNNING;
    if (!job->cmd.op)
        job_finish(job, true);
    else if (send(job->endpoint->doorbell.fd, &job->cmd, sizeof job->cmd, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        job_finish(job, false);
}

static void slots_assign(struct rma_endpoint *endpoint)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++) {
        int pool = slot / POOL_SLOTS;
        for (struct bounce_job *job;
             !endpoint->slots[slot] && (job = TAILQ_FIRST(&endpoint->waiting[pool]));) {
            TAILQ_REMOVE(&endpoint->waiting[pool], job, waiting);
            endpoint->slots[slot] = job;
            job->cmd.slot = (uint8_t)slot;
            job_start(job);
        }
    }
}

static void job_cancel(struct bounce_job *job)
{
    if (job->state != JOB_RUNNING) {
        job_free(job);
        return;
    }
    table_remove(&job->link->bounce_jobs, job->id);
    job->link = NULL;
}

/* The rank validates each command against its own table of keys. */
static const char *job_begin(struct rma_link *link, const Ferry__BounceRequest *message)
{
    if (link->bounce_jobs.count >= LIMIT_LINK_BOUNCES)
        return "more than 32768 bounce requests at once";
    struct rma_endpoint *endpoint = endpoint_find(link->rma, message->name->rank);
    if (!endpoint || message->step == FERRY__BOUNCE_REQUEST__STEP__STORE) {
        result_send(link, message->id, false, 0);
        return NULL;
    }
    struct bounce_job *job = must_alloc(sizeof *job);
    *job = (struct bounce_job){
        .link = link,
        .endpoint = endpoint,
        .id = message->id,
        .own = message->own && link_is_local(link),
        .cmd = {.offset = message->offset,
                .amount = message->amount,
                .mark_offset = message->mark_offset,
                .mark_value = message->mark_value,
                .key = message->name->key},
    };
    if (message->step != FERRY__BOUNCE_REQUEST__STEP__RESERVE)
        job->cmd.op = message->step == FERRY__BOUNCE_REQUEST__STEP__ADD ? BOUNCE_ADD : BOUNCE_FETCH;
    must(table_add(&link->bounce_jobs, job->id, job));
    TAILQ_INSERT_TAIL(&endpoint->waiting[job->own], job, waiting);
    slots_assign(endpoint);
    return NULL;
}

const char *bounce_on_request(struct rma_link *link, const Ferry__BounceRequest *message)
{
    struct bounce_job *job = table_find(&link->bounce_jobs, message->id);
    if (!job)
        return message->step == FERRY__BOUNCE_REQUEST__STEP__CANCEL ? NULL : job_begin(link, message);
    struct rma_endpoint *endpoint = job->endpoint;
    if (message->step == FERRY__BOUNCE_REQUEST__STEP__CANCEL) {
        job_cancel(job);
    } else if (message->step == FERRY__BOUNCE_REQUEST__STEP__STORE && job->state == JOB_HOLDING) {
        job->cmd.op = BOUNCE_STORE;
        job_start(job);
    } else {
        return "a bounce request out of order";
    }
    slots_assign(endpoint);
    return NULL;
}

/* Receiving a packet with fds would close them here, which may block. Such a packet counts as EOF. */
static ssize_t doorbell_receive(int doorbell, struct bounce_cmd *cmd)
{
    struct msghdr packet = {0};
    if (recvmsg(doorbell, &packet, MSG_PEEK | MSG_DONTWAIT) < 0)
        return -1;
    /* NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): MSG_DONTWAIT */
    return packet.msg_flags & MSG_CTRUNC ? 0 : recv(doorbell, cmd, sizeof *cmd, MSG_DONTWAIT);
}

void bounce_on_doorbell(struct watch *watch, uint32_t events)
{
    (void)events;
    struct rma_endpoint *endpoint = CONTAINER_OF(watch, struct rma_endpoint, doorbell);
    for (int count = 0; count < PACKETS_PER_POLL; count++) {
        struct bounce_cmd cmd;
        ssize_t size = doorbell_receive(watch->fd, &cmd);
        if (size == 0 || (size < 0 && errno != EAGAIN))
            worker_watch(endpoint->nic->net.worker, watch, 0);
        if (size != sizeof cmd)
            break;
        links_lock(endpoint->rma);
        struct bounce_job *job = cmd.slot < BOUNCE_SLOTS ? endpoint->slots[cmd.slot] : NULL;
        if (job && job->state == JOB_RUNNING)
            job_finish(job, cmd.done);
        slots_assign(endpoint);
        links_unlock(endpoint->rma);
    }
}

void bounce_clear_link(struct rma_link *link)
{
    struct bounce_job *job;
    struct rma_endpoint *endpoint;
    TABLE_EACH (&link->bounce_jobs, job)
        job_cancel(job);
    table_free(&link->bounce_jobs);
    TABLE_EACH (&link->rma->endpoints, endpoint)
        slots_assign(endpoint);
}

bool bounce_has_cancelled(const struct rma_endpoint *endpoint)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++)
        if (endpoint->slots[slot] && !endpoint->slots[slot]->link)
            return true;
    return false;
}

/* No results are sent. The initiators learn that the rank is gone. */
void bounce_clear_endpoint(struct rma_endpoint *endpoint)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++)
        if (endpoint->slots[slot])
            job_free(endpoint->slots[slot]);
    for (int pool = 0; pool < 2; pool++) {
        for (struct bounce_job *job = TAILQ_FIRST(&endpoint->waiting[pool]), *next; job; job = next) {
            next = TAILQ_NEXT(job, waiting);
            job_free(job);
        }
    }
}
