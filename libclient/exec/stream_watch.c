#include "libclient/exec/stream_watch.h"

#include <errno.h>
#include <pthread.h>

#include "ipc/fork.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "ipc/status_departure.h"
#include "kernels/failure.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/error.h"

#define LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)

/* Waits are released one by one, so the thread looks more often for a while after each. */
enum { POLL_US = 20000, RELEASE_POLL_US = 20, RELEASE_POLLS = 200 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t woken = PTHREAD_COND_INITIALIZER;
static struct stream_watch *watches;
static bool is_running;
static uint32_t quick_polls;
FORK_RESET(lock);
FORK_RESET(woken);
FORK_RESET(watches);
FORK_RESET(is_running);

/* A parked kernel checks for failures itself once it runs again. Until then its wait goes on. */
static void parked_serve(const struct stream_watch *watch, int64_t now)
{
    struct status_page *status = watch->status;
    struct rank_flags *own = &watch->flags[watch->rank];

    if (!LOAD(&own->parked))
        return;
    for (uint64_t *wait = status->waits; wait < status->waits + WAIT_SLOTS; wait++) {
        uint64_t word = LOAD(wait),
                 elapsed = WAIT_WORD(0, (uint64_t)(now - watch->polled) * status->clock_khz);
        if (word)
            __atomic_compare_exchange_n(wait, &word, word + elapsed, false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED);
    }
    if (!(LOAD(&status->error) | LOAD(&status->departed) | LOAD(&status->failed)))
        return;
    for (uint32_t family = 0; family < FAMILY_SENT; family++)
        for (uint32_t peer = 0; peer < watch->ranks; peer++)
            STORE(&own->doorbells[family][peer], 1);
    STORE(&own->any_doorbell, 1);
}

/* The word of `peer` that a stream at `position` waits for, or NULL. Sets the value that ends the wait. */
static uint64_t *word_awaited(const struct stream_watch *watch, uint64_t position, uint32_t peer,
                              uint64_t *value)
{
    uint32_t kind = COPY_KIND(position), index = COPY_POSITION_INDEX(position);

    *value = COPY_POSITION_TAG(position);
    if (peer == watch->rank || index == COPY_SLOTS || (kind >= OPERATION_SEND && peer != COPY_ROOT(position)))
        return NULL;
    if (kind < OPERATION_SEND)
        return &watch->flags[watch->rank].barriers[index][peer];
    *value = kind == OPERATION_SEND ? 0 : COPY_SLOT_TAG(position);
    return kind == OPERATION_SEND ? &watch->flags[peer].slots[watch->rank][index]
                                  : &watch->flags[watch->rank].slots[peer][index];
}

static struct signature tag_signature(uint64_t tag)
{
    return (struct signature){COPY_BYTES(tag), COPY_ROOT(tag), COPY_KIND(tag), TYPE_U8, 0, 0};
}

/* The tag of a call of `peer` that differs from this rank's, or 0. A send of another size may be in the other
 * ring. */
static uint64_t tag_that_differs(const struct stream_watch *watch, uint64_t position, uint32_t peer,
                                 uint64_t found)
{
    if (COPY_KIND(position) == OPERATION_SEND)
        return 0;
    for (uint32_t slot = 0; !found && COPY_KIND(position) == OPERATION_RECV && slot < COPY_SLOTS; slot++) {
        uint64_t tag = LOAD(&watch->flags[watch->rank].slots[peer][slot]);
        if (COPY_NUMBER(tag) == COPY_NUMBER(position) && COPY_BYTES(tag) != COPY_BYTES(position))
            found = tag;
    }
    return found;
}

struct finding {
    bool is_blocked;
    uint32_t culprit;
    uint64_t failure, their_tag;
};

/* A peer's end is read before its word, since it may have done its part and then left. */
static struct finding wait_inspect(const struct stream_watch *watch, uint64_t position)
{
    struct finding finding = {.failure = LOAD(&watch->flags[watch->rank].spoiled)};
    uint64_t departed = LOAD(&watch->status->departed), value;

    for (uint32_t peer = 0; peer < watch->ranks; peer++) {
        uint64_t failure = LOAD(&watch->flags[peer].failure),
                 *word = word_awaited(watch, position, peer, &value);
        uint64_t found = word ? LOAD(word) : value;
        if (found == value)
            continue;
        finding.is_blocked = true;
        finding.culprit = peer;
        if ((finding.their_tag = tag_that_differs(watch, position, peer, found)))
            return (struct finding){true, peer, FAILURE_WORD(FAILURE_MISMATCH, watch->rank),
                                    finding.their_tag};
        if (!finding.failure)
            finding.failure =
                failure || !(departed >> peer & 1) ? failure : failure_of_departure(watch->status, peer);
    }
    return finding;
}

static void failure_set(struct status_page *status, uint64_t position, const struct finding *finding)
{
    if (LOAD(&status->error))
        return;
    if (finding->their_tag) {
        status->mismatch_own = tag_signature(position);
        status->mismatch_peer = tag_signature(finding->their_tag);
        status->mismatch_peer_rank = finding->culprit;
    }
    status_set_error(status, finding->failure);
}

/* Judges only a wait that has lasted since the last poll. Returns whether it has shown one. */
static bool branch_serve(struct stream_watch *watch, uint64_t *word, int64_t now)
{
    uint64_t position = LOAD(word);

    if (!(position & COPY_POSITION_SEEN)) {
        if (position)
            __atomic_compare_exchange_n(word, &position, position | COPY_POSITION_SEEN, false,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED);
        return false;
    }
    const struct finding finding = wait_inspect(watch, position);
    const struct signature signature = tag_signature(position);
    if (LOAD(word) != position)
        return false;
    if (finding.failure)
        failure_set(watch->status, position, &finding);
    if (!finding.is_blocked)
        return false;
    status_show_call(watch->status, &signature, finding.culprit);
    wait_status_show(&watch->shown, watch->status, WAIT_OTHER, WAIT_WHAT(signature.kind, 0, finding.culprit),
                     (uint64_t)now * watch->status->clock_khz);
    return true;
}

static void calls_compare(const struct stream_watch *watch)
{
    const uint64_t *own = watch->flags[watch->rank].calls;

    for (uint32_t index = 0; index < COPY_LOGGED_CALLS; index++) {
        uint64_t call = LOAD(&own[index]);
        for (uint32_t peer = 0; call && peer < watch->ranks; peer++) {
            uint64_t theirs = LOAD(&watch->flags[peer].calls[index]);
            if (LOGGED_NUMBER(theirs) != LOGGED_NUMBER(call) || !LOGGED_ON_COPY_ENGINES(call ^ theirs))
                continue;
            const struct finding finding = {true, peer, FAILURE_WORD(FAILURE_MISMATCH, watch->rank),
                                            COPY_TAG(LOGGED_KIND(theirs), 0, 0, 0)};
            failure_set(watch->status, COPY_TAG(LOGGED_KIND(call), 0, 0, 0), &finding);
        }
    }
}

static void branch_release(const struct stream_watch *watch, uint64_t position)
{
    uint64_t value;

    for (uint32_t peer = 0; peer < watch->ranks; peer++) {
        uint64_t *word = word_awaited(watch, position, peer, &value);
        if (word)
            STORE(word, value);
    }
    STORE(&watch->flags[watch->rank].spoiled, 0);
    quick_polls = RELEASE_POLLS;
}

/*
 * A failed operation must not look complete, so its wait stays until the application knows. A released stream
 * goes on to overwrite its staging, so every peer's operations are made to fail first.
 */
static void failure_serve(struct stream_watch *watch, uint64_t error, int64_t now)
{
    struct rank_flags *own = &watch->flags[watch->rank];
    int64_t grace = setting_int(SETTING_FERRY_ERROR_GRACE);

    STORE(&own->failure, error);
    for (uint32_t branch = 0; branch < COPY_BRANCHES; branch++) {
        uint64_t position = LOAD(&own->positions[branch]);
        if (!position)
            continue;
        for (uint32_t peer = 0; !watch->has_spoiled && peer < watch->ranks; peer++)
            __atomic_compare_exchange_n(&watch->flags[peer].spoiled, &(uint64_t){0}, error, false,
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED);
        watch->failed_since = watch->has_spoiled ? watch->failed_since : now;
        watch->has_spoiled = true;
        if (LOAD(&watch->status->error_seen))
            branch_release(watch, position);
        else if (now - watch->failed_since > grace)
            watch->must_fault = true;
    }
}

static void watch_serve(struct stream_watch *watch)
{
    int64_t now = monotonic_ms();
    bool shows = false;

    parked_serve(watch, now);
    if (LOAD(watch->flags[watch->rank].positions) || LOAD(&watch->status->waits[WAIT_NUMBERED]))
        calls_compare(watch);
    for (uint32_t branch = 0; branch < COPY_BRANCHES; branch++)
        shows |= branch_serve(watch, &watch->flags[watch->rank].positions[branch], now);
    if (!shows)
        wait_status_end(&watch->shown, watch->status);

    uint64_t error = LOAD(&watch->status->error);
    if (error)
        failure_serve(watch, error, now);
    watch->polled = now;
}

static void *watcher_run(void *unused)
{
    pthread_mutex_lock(&lock);
    while (watches) {
        quick_polls -= quick_polls > 0;
        for (struct stream_watch *watch = watches; watch; watch = watch->next)
            watch_serve(watch);

        int64_t until = monotonic_ns() + 1000LL * (quick_polls ? RELEASE_POLL_US : POLL_US);
        pthread_cond_clockwait(&woken, &lock, CLOCK_MONOTONIC,
                               &(struct timespec){until / 1000000000, until % 1000000000});
    }
    is_running = false;
    pthread_mutex_unlock(&lock);
    return unused;
}

ncclResult_t stream_watch_add(struct stream_watch *watch)
{
    pthread_t thread;

    if (watch->is_listed)
        return ncclSuccess;
    pthread_mutex_lock(&lock);
    int code = is_running ? 0 : background_thread_start(&thread, watcher_run, NULL);
    if (!code) {
        if (!is_running)
            pthread_detach(thread);
        is_running = watch->is_listed = true;
        watch->polled = monotonic_ms();
        watch->next = watches;
        watches = watch;
    }
    pthread_mutex_unlock(&lock);
    errno = code;
    return code ? error_from_errno("cannot start the thread that watches streams") : ncclSuccess;
}

void stream_watch_remove(struct stream_watch *watch)
{
    if (!watch->is_listed)
        return;
    pthread_mutex_lock(&lock);
    struct stream_watch **link = &watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    pthread_cond_signal(&woken);
    pthread_mutex_unlock(&lock);
}

void stream_watch_wake(void)
{
    pthread_mutex_lock(&lock);
    quick_polls = RELEASE_POLLS;
    pthread_cond_signal(&woken);
    pthread_mutex_unlock(&lock);
}
