/* Headers, signals and waits on real mailbox words, with the vector clocks that they carry. */
#include <string.h>

#include "kernels/failure.h"
#include "tests/plan/model.h"

struct message {
    uint64_t signals;
    struct clocks clocks;
    const struct message *earlier; /* of the same task */
};

struct mailbox {
    uint64_t words[MAILBOX_WORDS];
    const struct message *header, *signal;
    uint32_t strand;
    uint32_t read; /* on its owner's clock */
};

static struct mailbox *mailbox_find(struct checker *checker, const struct job *job, uint32_t member,
                                    uint32_t offset)
{
    size_t count = 2 * (size_t)arena_channel_count(&job->task.layout);
    size_t index = (offset - ARENA_MAILBOXES) / MAILBOX_BYTES;

    if (index >= count)
        verdict_reject(&checker->verdict, FAULT_BOUNDS, "there is no mailbox at %u", offset);
    struct mailbox **mailbox = &checker->mailboxes[task_rank_of(&job->task, member) * count + index];
    if (!*mailbox) {
        *mailbox = pool_allocate(&checker->pool, sizeof(**mailbox));
        (*mailbox)->strand = job->strand;
    }
    if ((*mailbox)->strand != job->strand)
        verdict_reject(&checker->verdict, FAULT_RACE, "two channels share the mailbox at %u", offset);
    return *mailbox;
}

#define FOR_PEERS(member, task)                                                                              \
    for (uint32_t member = 0; (member) < (task)->size; (member)++)                                           \
        if ((member) != (task)->me)

static struct mailbox *outgoing(struct checker *checker, const struct job *job, uint32_t member)
{
    return mailbox_find(checker, job, member, mailbox_to_peers(&job->task));
}

static struct mailbox *incoming(struct checker *checker, const struct job *job, uint32_t member)
{
    return mailbox_find(checker, job, job->task.me, mailbox_from(&job->task, member));
}

static uint32_t job_tick(struct job *job)
{
    struct clocks *clocks = &job->channel->clocks;
    return clocks->polled[job->task.rank] = ++clocks->data[job->task.rank];
}

static void clock_join(uint32_t *restrict clock, const uint32_t *restrict other)
{
    for (uint32_t rank = 0; rank < MAX_LOCAL_RANKS; rank++)
        clock[rank] = clock[rank] > other[rank] ? clock[rank] : other[rank];
}

static struct message *message_new(struct checker *checker, struct job *job)
{
    struct message *message = pool_allocate(&checker->pool, sizeof(*message));

    message->signals = job->cursor.signals;
    message->clocks = job->channel->clocks;
    job_tick(job);
    return message;
}

static uint32_t job_lend(struct checker *checker, const struct job *job, uint32_t buffer)
{
    bool mapped = !job->part->call->flickers || random_below(&checker->random, 2);
    return mapped && header_may_lend(&job->task, buffer) ? BUFFER_BIT(buffer) : 0;
}

static void header_write(const struct job *job, uint32_t member, uint64_t *words)
{
    const struct task *task = &job->task;
    int64_t shift = ((int64_t)task_rank_of(task, member) - task->rank) * (1LL << VIEW_SHIFT);

    for (uint32_t index = 0; index < HEADER_WORDS; index++)
        words[index] =
            header_word(task, index, job->cursor.lent, REGION_PEER_WORD(1, shift), task->work.scalar);
}

void job_begin(struct checker *checker, struct job *job)
{
    struct task *task = &job->task;
    uint32_t lent = job_lend(checker, job, BUFFER_IN) | job_lend(checker, job, BUFFER_OUT);

    task->operation = checker->skipped + job->channel->state.operations;
    job->cursor = cursor_start(task, job->channel->state.signals, lent);
    job->state = JOB_RUNNING;
    job->began = job_tick(job);
    header_write(job, task->me, job->mailboxes + (size_t)task->me * MAILBOX_WORDS);

    const struct message *header = message_new(checker, job);
    FOR_PEERS(member, task)
    {
        struct mailbox *mailbox = outgoing(checker, job, member);
        uint32_t rank = task_rank_of(task, member);
        if (mailbox->read > header->clocks.polled[rank])
            verdict_reject(&checker->verdict, FAULT_RACE, "rank %u may yet read the last header", rank);
        if (mailbox->header && mailbox->words[WORD_COUNT] >> HEADER_TAG_SHIFT == header_tag(task))
            verdict_reject(&checker->verdict, FAULT_STALE_TAG, "the last header has the same tag");
        header_write(job, member, mailbox->words);
        mailbox->header = header;
        mailbox->signal = NULL;
        mailbox->read = UINT32_MAX;
    }
}

void job_signal(struct checker *checker, struct job *job)
{
    job->cursor.signals++;

    struct message *signal = message_new(checker, job);
    FOR_PEERS(member, &job->task)
    {
        struct mailbox *mailbox = outgoing(checker, job, member);
        mailbox->words[WORD_SIGNALS] = signal->signals;
        signal->earlier = mailbox->signal;
        mailbox->signal = signal;
    }
}

static void mailbox_hear(struct mailbox *mailbox, const struct job *job)
{
    struct clocks *clocks = &job->channel->clocks;
    const struct message *signal = mailbox->signal;

    mailbox->read = clocks->polled[job->task.rank];
    if (!job->cursor.news)
        clock_join(clocks->polled, mailbox->header->clocks.polled);
    while (signal && signal->signals > job->cursor.signals)
        signal = signal->earlier;
    if (signal) {
        clock_join(clocks->data, signal->clocks.data);
        clock_join(clocks->polled, signal->clocks.polled);
    }
}

static bool signatures_agree(const struct signature *a, const struct signature *b, bool collective)
{
    return collective ? signatures_match(a, b) : a->count == b->count;
}

/* Gives up, and checks that the report names a rank that does disagree, with the call that it made. */
static void job_fail(struct checker *checker, struct job *job, uint64_t failure, uint32_t culprit)
{
    const struct task *task = &job->task;
    bool collective = task->family == FAMILY_COLLECTIVE;
    struct status_page status = {0};

    failure_describe(task, job->mailboxes, culprit, &status);
    const struct signature *theirs = &job->part->team[status.mismatch_peer_rank].work.signature;
    if (failure != FAILURE_WORD(FAILURE_MISMATCH, task->rank) ||
        !signatures_agree(&status.mismatch_own, &task->work.signature, true) ||
        !signatures_agree(&status.mismatch_peer, theirs, collective) ||
        signatures_agree(&task->work.signature, theirs, collective))
        verdict_reject(&checker->verdict, FAULT_UNNOTICED, "cause %u with rank %u is the wrong report",
                       FAILURE_CAUSE(failure), status.mismatch_peer_rank);
    FOR_PEERS(member, task)
    outgoing(checker, job, member)->words[WORD_FAILURE] = failure;
    job->state = JOB_FAILED;
}

bool job_wait(struct checker *checker, struct job *job)
{
    static const struct status_page nobody_left;
    const struct task *task = &job->task;
    uint32_t news = cursor_own_news(&job->cursor, task), culprit = 0;

    FOR_PEERS(member, task)
    {
        uint64_t *copy = job->mailboxes + (size_t)member * MAILBOX_WORDS;
        memcpy(copy, incoming(checker, job, member)->words, MAILBOX_BYTES);
        news |= header_judge_all(task, job->cursor.signals, copy);
    }
    if (news & (NEWS_MISMATCH | NEWS_GAVE_UP)) {
        uint64_t failure = failure_find(task, &job->cursor, job->mailboxes, &nobody_left, 0, &culprit);
        if (failure)
            job_fail(checker, job, failure, culprit);
        return failure != 0;
    }
    if (news & NEWS_MISSING)
        return false;

    FOR_PEERS(member, task)
    mailbox_hear(incoming(checker, job, member), job);
    job_tick(job);
    cursor_hear(&job->cursor, task, news);
    return true;
}

void job_end(struct checker *checker, struct job *job)
{
    if (job->task.size > 1 && !job->cursor.news)
        verdict_reject(&checker->verdict, FAULT_UNNOTICED, "it ends without having read its peers' headers");
    for (uint32_t rank = 0; rank < checker->ranks; rank++)
        if (job->borrowed[rank] > job->channel->clocks.data[rank])
            verdict_reject(&checker->verdict, FAULT_RACE, "it ends while rank %u may be reading its buffers",
                           rank);
    job_tick(job);
    if (packet_wipe_due(&job->task))
        job_wipe(checker, job);
    job->channel->state.operations++;
    job->channel->state.signals = job->cursor.signals;
    job->state = JOB_DONE;
}
