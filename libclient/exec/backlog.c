/* Every operation has channel 0, or is in a group that all ranks have agreed on, so that channel tells all.
 */
#include "libclient/exec/backlog.h"

#include "ipc/status_departure.h"
#include "kernels/flag_page.h"
#include "kernels/net/message.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/gpu.h"

/* Peers may be writing the words. */
static ncclResult_t words_read(const struct backlog *backlog, void *to, const void *from, size_t bytes)
{
    if (backlog->device->is_gpu)
        return gpu_copy(backlog->device, to, from, bytes);
    for (size_t index = 0; index < bytes / sizeof(uint64_t); index++)
        ((uint64_t *)to)[index] = __atomic_load_n((const uint64_t *)from + index, __ATOMIC_RELAXED);
    return ncclSuccess;
}

static ncclResult_t ring_read(const struct backlog *backlog, const struct task *task, uint32_t member,
                              uint64_t (*ring)[MAILBOX_WORDS])
{
    return words_read(backlog, ring, backlog->arena + mailbox_from(task, member, 0),
                      (size_t)task->layout.ring * MAILBOX_BYTES);
}

static ncclResult_t peer_check(const struct backlog *backlog, const struct task *task, uint32_t member,
                               uint64_t (*own)[MAILBOX_WORDS], bool *pending)
{
    uint64_t theirs[MAX_MAILBOX_RING][MAILBOX_WORDS], mailboxes[MAX_LOCAL_RANKS][MAILBOX_WORDS];
    const struct task_view view = {.task = task, .mailboxes = mailboxes[0]};

    TRY(ring_read(backlog, task, member, theirs));
    for (uint32_t left = task->counters.backlog; left > 0; left--) {
        uint64_t slot = (task->counters.operations - left) % task->layout.ring;
        for (uint32_t word = 0; word < MAILBOX_WORDS; word++) {
            mailboxes[task->me][word] = own[slot][word];
            mailboxes[member][word] = theirs[slot][word];
        }
        *pending |= mailbox_check(&view, member, HEADER_WORDS) & POLL_MISSING;
        if (mailbox_disagrees(&view, member) && !__atomic_load_n(&backlog->status->error, __ATOMIC_ACQUIRE)) {
            failure_describe_mismatch(&view, member, backlog->status);
            status_set_error(backlog->status, FAILURE_WORD(FAILURE_MISMATCH, task->rank));
        }
    }
    return ncclSuccess;
}

/*
 * The replies lie in host memory, which stays while the communicator is suspended. A rank looks once its own
 * messages have landed, so of two partners that disagree, at least one sees it.
 */
static void owed_check(const struct backlog *backlog, const struct task *task)
{
    const struct port *port = backlog->port;
    const struct task_view view = {.task = task, .port = port};

    network_drain(backlog->member);
    for (uint32_t partner = 0; partner < port->topology.partner_count; partner++) {
        struct notice notice = {0};
        if (port->topology.partners[partner] != NO_PARTNER)
            partner_inspect(&view, partner, &notice);
        if (FAILURE_CAUSE(notice.failure) == FAILURE_MISMATCH)
            notice_record(&notice, port);
    }
}

static ncclResult_t channel_check(const struct backlog *backlog, struct signature signature, bool *pending)
{
    struct task task = {.work.signature = signature, .layout = *backlog->layout};
    uint64_t own[MAX_MAILBOX_RING][MAILBOX_WORDS];

    task.work.may_differ = signature.kind == OPERATION_SEND && backlog->sizes_may_differ;
    task_place(&task, &task.work, task.layout.ranks, backlog->rank, 0);
    TRY(words_read(backlog, &task.counters, backlog->counters + work_counters(&task.work, &task.layout, 0),
                   sizeof task.counters));
    if (task.counters.owed)
        owed_check(backlog, &task);
    if (!task.counters.backlog)
        return ncclSuccess;
    TRY(ring_read(backlog, &task, task.me, own));
    for (uint32_t member = 0; member < task.size; member++)
        if (member != task.me)
            TRY(peer_check(backlog, &task, member, own, pending));
    return ncclSuccess;
}

ncclResult_t backlog_check(const struct backlog *backlog, bool *pending)
{
    *pending = false;
    TRY(channel_check(backlog, (struct signature){.kind = OPERATION_BROADCAST}, pending));
    for (uint32_t peer = 0; peer < backlog->layout->ranks; peer++)
        if (peer != backlog->rank)
            TRY(channel_check(backlog, (struct signature){.root = peer, .kind = OPERATION_SEND}, pending));
    for (uint32_t peer = 0; backlog->flags && peer < backlog->layout->ranks; peer++)
        for (uint32_t slot = 0; slot < COPY_SLOTS; slot++)
            *pending |=
                __atomic_load_n(&backlog->flags[peer].slots[backlog->rank][slot], __ATOMIC_RELAXED) != 0;
    return ncclSuccess;
}
