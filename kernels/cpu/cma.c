/* Reads peers' inputs through the kernel, or through a bounce buffer where it refuses. */
#include "kernels/cpu/cma.h"

#include <string.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

/* Below this, the system call and the wait for the readers cost more than a second copy. */
enum { LEAST_BYTES = 16 * 1024 };

/* The second cache line of an arena. Its rank writes it, unless a field says otherwise. */
struct cma_line {
    /* A pid may name another process, in another namespace or after an exit. That one lacks the token. */
    uint64_t token;
    uint64_t *token_address;
    pid_t pid;
    uint32_t refused; /* set by any peer that could not read this rank */

    /* What this rank wants in its bounce buffer. */
    uint64_t address;
    uint32_t bytes;
    uint32_t asked; /* the owner's rank plus one, which the owner clears when it has copied the data */
};

static_assert(sizeof(struct cma_line) <= ARENA_DOORBELL_BYTES / 2, "it follows the doorbell's line");

static struct cma_line *line_of(const char *arena)
{
    return (struct cma_line *)(arena + ARENA_DOORBELL_BYTES / 2);
}

/* The two LL buffers that a rank would write for itself. */
static char *bounce_buffer(const struct task_view *view, uint32_t rank)
{
    return view->arenas[rank] + arena_ll(&view->task->layout, FAMILY_COLLECTIVE, 0, rank, 0);
}

static uint32_t bounce_bytes(const struct task_view *view)
{
    return 2 * view->task->layout.collective.ll_bytes;
}

void cma_enable(struct cma *cma, char *arena)
{
    if (getrandom(&cma->token, sizeof cma->token, 0) == sizeof cma->token)
        *line_of(arena) =
            (struct cma_line){.token = cma->token, .token_address = &cma->token, .pid = getpid()};
}

static uint64_t input_bytes(const struct work *work)
{
    return work->schedule->input_blocks * work->stride;
}

static bool input_overlaps(const struct work *work, const char *out, uint64_t bytes)
{
    return (uintptr_t)work->in < (uintptr_t)out + bytes &&
           (uintptr_t)out < (uintptr_t)work->in + input_bytes(work);
}

/*
 * A reduction would need a copy of its own. A rank that only sends has time to stage, beside its reader's
 * copy. So this is for a rank that receives as well, and not into that input.
 */
bool cma_suits(const struct cma *cma, const struct task_view *view, const struct work *works, uint32_t count)
{
    const struct work *work = &view->task->work;
    const struct schedule *schedule = work->schedule;
    bool receives = false;

    if (work->stride < LEAST_BYTES || !cma->token || view->port ||
        RELAXED_LOAD(&line_of(view->arenas[view->task->rank])->refused) ||
        schedule->staged != BUFFER_BIT(BUFFER_IN) || schedule->is_ll || signature_reduces(&work->signature))
        return false;
    if (work->signature.kind == OPERATION_ALL_TO_ALL)
        return !input_overlaps(work, work->out, view->task->size * work->stride);
    if (work->signature.kind != OPERATION_SEND)
        return schedule->sources & ~(1ull << view->task->me);
    for (const struct work *other = works; other < works + count; other++) {
        if (other->signature.kind != OPERATION_RECV)
            continue;
        if (input_overlaps(work, other->out, other->signature.count))
            return false;
        receives = true;
    }
    return receives;
}

/* The kernel stops at the first range that it cannot read, and takes both from one process. */
static bool process_read(const struct cma_line *owner, const struct operand *operand)
{
    uint64_t token = 0;
    const struct iovec to[] = {{&token, sizeof token}, {operand->target, operand->bytes}};
    const struct iovec from[] = {{owner->token_address, sizeof token},
                                 {(void *)((uintptr_t)operand->source - CMA_ADDRESS), operand->bytes}};

    return process_vm_readv(owner->pid, to, 2, from, 2, 0) == (ssize_t)(sizeof token + operand->bytes) &&
           token == owner->token;
}

/* Takes what the owner has copied, and asks for the next piece. Returns whether the operand is complete. */
static bool bounce_read(struct cma *cma, const struct task_view *view, const struct operand *operand,
                        struct cma_cursor *cursor)
{
    uint32_t rank = view->task->rank;
    struct cma_line *own = line_of(view->arenas[rank]);

    if (cma->bouncing) {
        if (cma->bouncing != cursor || __atomic_load_n(&own->asked, __ATOMIC_ACQUIRE))
            return false;
        memcpy(operand->target + cursor->done, bounce_buffer(view, rank), own->bytes);
        cursor->done += own->bytes;
    }
    cma->bouncing = cursor->done < operand->bytes ? cursor : NULL;
    if (!cma->bouncing)
        return true;
    own->address = (uintptr_t)operand->source - CMA_ADDRESS + cursor->done;
    own->bytes = (uint32_t)least(operand->bytes - cursor->done, bounce_bytes(view));
    __atomic_store_n(&own->asked, task_rank_of(view->task, operand->member) + 1, __ATOMIC_RELEASE);
    return false;
}

static bool operand_read(struct cma *cma, const struct task_view *view, const struct operand *operand,
                         struct cma_cursor *cursor)
{
    struct cma_line *owner = line_of(view->arenas[task_rank_of(view->task, operand->member)]);

    assert(operand->target);
    if (cma->token && !cma->bouncing && process_read(owner, operand))
        return true;
    if (!cma->bouncing)
        RELAXED_STORE(&owner->refused, 1);
    return bounce_read(cma, view, operand, cursor);
}

bool cma_read(struct cma *cma, const struct task_view *view, const struct progress *progress,
              const struct move *move, struct cma_cursor *cursor, uint32_t *owner)
{
    for (; cursor->operand < move->count; *cursor = (struct cma_cursor){.operand = cursor->operand + 1}) {
        const struct schedule_operand *entry =
            schedule_operands(view->schedule) + move->first + cursor->operand;
        *owner = entry->source.member;
        if (!(view->mailboxes[*owner * MAILBOX_WORDS + WORD_IN] & CMA_ADDRESS))
            continue;
        struct operand operand = operand_resolve(view, progress, entry, progress->iteration, 0);
        if (((uintptr_t)operand.source & CMA_ADDRESS) && !operand_read(cma, view, &operand, cursor))
            return false;
    }
    cursor->operand = 0;
    return true;
}

bool cma_serve(const struct task_view *view)
{
    const struct task *task = view->task;
    bool served = false;

    if (!RELAXED_LOAD(&line_of(view->arenas[task->rank])->refused))
        return false;
    for (uint32_t member = 0; member < task->size; member++) {
        uint32_t rank = task_rank_of(task, member);
        struct cma_line *reader = line_of(view->arenas[rank]);
        if (__atomic_load_n(&reader->asked, __ATOMIC_ACQUIRE) != task->rank + 1)
            continue;

        /* The request may be for another task's input. */
        uint64_t offset = reader->address - (uintptr_t)task->work.in,
                 bytes = least(reader->bytes, bounce_bytes(view));
        if (offset > input_bytes(&task->work) || bytes > input_bytes(&task->work) - offset)
            continue;
        memcpy(bounce_buffer(view, rank), task->work.in + offset, bytes);
        __atomic_store_n(&reader->asked, 0, __ATOMIC_RELEASE);
        served = true;
    }
    return served;
}
