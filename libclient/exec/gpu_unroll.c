/* Takes a task through its iterations as an executor would, once with each parity, and notes its steps. */
#include "libclient/exec/gpu_unroll.h"

#include <string.h>
#include <sys/param.h>

#include "kernels/gpu/unrolled.h"
#include "kernels/net/message.h"

enum {
    MAX_MEMBERS = 16,
    MAX_OPERANDS = 40,
    MAX_MOVES = 16,
    MAX_MESSAGES = 32,
    MAX_ITERATIONS = 12,
    MAX_SHIFT = INT32_MAX >> SHIFT_BIT_BITS,
};

struct unroller {
    struct task_view even, odd;
    struct progress progress;
    struct unrolled unrolled;
    struct unrolled_operand operands[MAX_OPERANDS];
    struct unrolled_move moves[MAX_MOVES];
    struct unrolled_message messages[MAX_MESSAGES];
    struct unrolled_iteration iterations[MAX_ITERATIONS];
};

static int32_t shift_of(uint64_t even, uint64_t odd, struct block_ref at)
{
    uint32_t bit = at.buffer == BUFFER_NET ? at.exchange : PARITY_STAGING_SHIFT;
    return (int32_t)((uint32_t)(odd - even) << SHIFT_BIT_BITS | bit);
}

/* The functions that add return false if there is no room. */

static bool operand_add(struct unroller *unroller, const struct schedule_operand *entry, uint32_t row,
                        struct unrolled_move *move)
{
    const struct progress *progress = &unroller->progress;
    struct operand even = operand_resolve(&unroller->even, progress, entry, progress->iteration, row);

    if (!even.bytes && !move->reduction.sources)
        return true;
    if (unroller->unrolled.operand_count == MAX_OPERANDS)
        return false;
    struct operand odd = operand_resolve(&unroller->odd, progress, entry, progress->iteration, row);
    unroller->operands[unroller->unrolled.operand_count++] = (struct unrolled_operand){
        even, shift_of((uintptr_t)even.source, (uintptr_t)odd.source, entry->source),
        shift_of((uintptr_t)even.target, (uintptr_t)odd.target, entry->target),
        shift_of((uintptr_t)even.staged, (uintptr_t)odd.staged, entry->staged)};
    move->count++;
    move->flags |= even.flags | odd.flags;
    return true;
}

/* The rows of a copy become one move, and those of a reduction one each. */
static bool move_add(struct unroller *unroller, const struct move *move, struct unrolled_iteration *iteration)
{
    struct unrolled *unrolled = &unroller->unrolled;
    const struct schedule_operand *entries = schedule_operands(unroller->even.schedule) + move->first;
    const struct reduction reduction = move_reduction(&unroller->even, move);

    for (uint32_t row = 0; row < move->rows;) {
        struct unrolled_move made = {reduction, unrolled->operand_count, .stages_each = move->stages_each};
        for (uint32_t end = reduction.sources ? row + 1 : move->rows; row < end; row++)
            for (uint32_t index = 0; index < move->count; index++)
                if (!operand_add(unroller, entries + index, row, &made))
                    return false;
        if (!made.flags) {
            unrolled->operand_count = made.first;
            continue;
        }
        if (unrolled->move_count == MAX_MOVES)
            return false;
        unroller->moves[unrolled->move_count++] = made;
        iteration->releases |= move->stages;
    }
    return true;
}

static bool message_add(struct unroller *unroller, const struct message *message)
{
    if (unroller->unrolled.message_count == MAX_MESSAGES || message->to.direct || message->phase == NET_GRANT)
        return false;

    const struct put even = message_put(&unroller->even, &unroller->progress, message);
    const struct put odd = message_put(&unroller->odd, &unroller->progress, message);
    const uint64_t *reply = message_reply(&unroller->even, &unroller->progress, message);
    unroller->messages[unroller->unrolled.message_count++] = (struct unrolled_message){
        even.peer,
        (uint32_t)even.bytes,
        (uint32_t)even.from,
        (uint32_t)even.to,
        (uint32_t)even.signal,
        (uint32_t)port_offset(unroller->even.port, reply),
        shift_of(even.from, odd.from, message->from),
        shift_of(even.to, odd.to, message->to),
        shift_of(even.signal, odd.signal, message->to),
    };
    return true;
}

static bool iteration_add(struct unroller *unroller)
{
    const struct task_view *view = &unroller->even;
    const struct schedule *schedule = view->schedule;
    struct progress *progress = &unroller->progress;
    struct unrolled_iteration *iteration = &unroller->iterations[unroller->unrolled.iteration_count++];

    *iteration = (struct unrolled_iteration){0};
    for (const struct move *move = schedule_moves(schedule);
         move < schedule_moves(schedule) + schedule->move_count; move++)
        if (move->lag == progress->iteration && move->count && !move_add(unroller, move, iteration))
            return false;
    iteration->signals = progress_reach_barrier(view, progress);
    struct message_range range = messages_active(view, progress);
    for (uint32_t index = range.first; index < range.first + range.count; index++)
        if (!message_add(unroller, schedule_messages(schedule) + index))
            return false;
    progress->phase = TASK_WAITING;
    iteration->waiting = *progress;
    iteration->peers = (uint16_t)progress_peers(view, progress);
    iteration->barrier = (uint8_t)progress->barriers;
    iteration->move_end = unroller->unrolled.move_count;
    iteration->message_end = unroller->unrolled.message_count;
    return true;
}

/* It assumes that every rank of the node stages. The kernel finds out in its first wait. */
static bool task_unroll(struct unroller *unroller)
{
    const struct task_view *view = &unroller->even;
    struct progress *progress = &unroller->progress;

    *progress = (struct progress){0};
    progress_start(progress, view->task);
    unroller->unrolled = (struct unrolled){.signal = message_signal(view)};
    for (uint32_t word = 0; word < WORD_SIGNAL; word++)
        unroller->unrolled.header[word] = HEADER_VALUE(task_header_word(view, progress, word, 0));
    for (;; progress_advance(view, progress, POLL_STAGES)) {
        if (!iteration_add(unroller))
            return false;
        if (progress_is_last(view, progress))
            break;
    }
    unroller->unrolled.parities = progress_counters(view, progress).parities;
    return true;
}

static bool work_may_be_unrolled(const struct network_launch *arguments, const struct work *work)
{
    const struct launch *launch = &arguments->launch;
    const struct arena_layout *layout = &launch->context.layout;

    return launch->work_count == 1 && launch->has_one_task_each && work_family(work) == FAMILY_COLLECTIVE &&
           work->channels == 1 && work->first_channel == 0 && work->span <= work->chunk && !work->direct &&
           !work->wait_us && !work->defers && work->signature.op != REDUCE_PREMUL_SUM &&
           work->schedule->depth < MAX_ITERATIONS && layout->ranks <= MAX_MEMBERS &&
           MAX(layout->collective.staging_bytes, arguments->port.layout.buffer_bytes) <= MAX_SHIFT;
}

/* Copies an array to *end bytes after `start`, if that leaves it within `room`. Returns its offset. */
static uint16_t array_append(char *start, size_t *end, size_t room, const void *array, size_t bytes)
{
    size_t offset = *end;

    *end += roundup(bytes, sizeof(uint64_t));
    if (*end <= room)
        memcpy(start + offset, array, bytes);
    return (uint16_t)offset;
}

static bool unroller_pack(struct unroller *unroller, char *start, size_t room)
{
    struct unrolled *unrolled = &unroller->unrolled;
    size_t end = sizeof *unrolled;

    unrolled->operands = array_append(start, &end, room, unroller->operands,
                                      unrolled->operand_count * sizeof *unroller->operands);
    unrolled->moves =
        array_append(start, &end, room, unroller->moves, unrolled->move_count * sizeof *unroller->moves);
    unrolled->messages = array_append(start, &end, room, unroller->messages,
                                      unrolled->message_count * sizeof *unroller->messages);
    unrolled->iterations = array_append(start, &end, room, unroller->iterations,
                                        unrolled->iteration_count * sizeof *unroller->iterations);
    if (end <= room)
        memcpy(start, unrolled, sizeof *unrolled);
    return end <= room;
}

void gpu_unroll(struct network_launch *arguments, size_t size, const struct network_planner *network,
                char *const *arenas, const struct work *work)
{
    static const uint64_t mailboxes[MAX_MEMBERS * MAILBOX_WORDS];
    struct launch *launch = &arguments->launch;

    arguments->unrolled = 0;
    if (!work_may_be_unrolled(arguments, work))
        return;

    struct port port = arguments->port;
    struct task even = {.work = *work, .layout = launch->context.layout};
    port.topology = network->topology;
    task_place(&even, work, even.layout.ranks, launch->context.rank, 0);
    struct task odd = even;
    odd.counters.parities = UINT32_MAX;

    struct unroller unroller;
    unroller.even = (struct task_view){&even, work->schedule, arenas, mailboxes, &port};
    unroller.odd = (struct task_view){&odd, work->schedule, arenas, mailboxes, &port};
    if (!task_unroll(&unroller) ||
        !unroller_pack(&unroller, (char *)launch->program + size, sizeof launch->program - size))
        return;
    arguments->unrolled = (uint32_t)size;
    launch->has_one_task_each = false; /* so that the block copies the program */

    /* If the executor takes over, it must send the same header. */
    struct work *copy = (struct work *)launch->program;
    copy->regions[0] = copy->regions[1] = (struct region_id){0};
}
