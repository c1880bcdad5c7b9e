/* Who holds a communicator up. These are pure functions of what its ranks were seen to be doing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"
#include "ipc/status_page.h"

#define NO_RANK UINT32_MAX

enum presence {
    PRESENCE_UNKNOWN, /* it may have joined on another node */
    PRESENCE_ABSENT,  /* yet to join, or to come back to a new daemon */
    PRESENCE_SILENT,  /* its daemon did not answer */
    PRESENCE_HERE,
    PRESENCE_GONE,
};

enum wait_sort { SORT_NONE, SORT_COLLECTIVE, SORT_SEND, SORT_RECV, SORT_SIGNAL, SORT_SETUP, SORT_JOIN };

struct wait {
    enum wait_sort sort;
    unsigned kind;   /* enum operation_kind; for SORT_SETUP, enum setup_kind */
    uint64_t number; /* of a collective, from 1; or 0 if that is not known */
    uint32_t peer;   /* a rank that has not answered, or NO_RANK */
    bool grouped;
    int64_t ms; /* without progress */
};

struct failure {
    enum failure_cause cause;
    uint32_t rank;
    uint32_t peer; /* with which it disagrees, or NO_RANK. Else the signatures mean nothing. */
    struct signature own, theirs;
};

/* All ranks here are those of the communicator, and any may be out of range. */
struct sighting {
    enum presence presence;
    const char *host; /* NULL if it is not known */
    int pid;
    bool stopped, on_gpu;
    bool untimed;     /* it waits, but its library does not say for how long */
    uint64_t backlog; /* operations enqueued and not completed */
    struct wait wait;
    struct failure failure; /* its own departure, or else its error word */
};

struct scene {
    uint32_t size; /* at most LIMIT_RANKS */
    bool formed;
    int64_t patience_ms; /* a shorter wait is part of normal work */
    struct sighting *ranks;
};

enum verdict {
    VERDICT_HEALTHY,
    VERDICT_STRAGGLER,
    VERDICT_STOPPED,
    VERDICT_SEND_CYCLE,
    VERDICT_RECV_CYCLE,
    VERDICT_DEADLOCK,
    VERDICT_NETWORK,
    VERDICT_FORMING,
    VERDICT_FAILED,
    VERDICT_SILENT,
    VERDICT_UNKNOWN,
};

struct diagnosis {
    enum verdict verdict;
    struct wait wait;       /* that is being held up, or of SORT_NONE */
    uint32_t waiter;        /* whose wait that is */
    struct failure failure; /* for VERDICT_FAILED */

    uint32_t waiters; /* ranks that wait for the culprits, also by way of others */
    uint32_t others;  /* ranks that wait for something else */
    int64_t shortest_ms, longest_ms;

    /* Ascending, but in a cycle each waits for the next. */
    uint32_t culprit_count;
    uint32_t culprits[LIMIT_RANKS];
};

/* diagnosis.c. It takes time in proportion to the ranks. */

void diagnosis_make(const struct scene *scene, struct diagnosis *diagnosis);

/* Whether the rank is running, and has waited for longer than is normal. */
bool rank_is_held(const struct scene *scene, uint32_t rank);

/* Whether nothing suggests that the rank has begun the operation of `wait`. */
bool sighting_is_outside(const struct sighting *sighting, const struct wait *wait);

/* sentence.c. Hosts' names are copied as they are, so the text is no safer than they. */

enum { SENTENCE_BYTES = 1536 };

struct sentence {
    char text[SENTENCE_BYTES];
    size_t length;
};

struct sentence diagnosis_sentence(const struct scene *scene, const struct diagnosis *diagnosis);

/* Adds that `rank` waits in another communicator. */
void sentence_add_elsewhere(struct sentence *sentence, uint32_t rank, const struct wait *wait, uint64_t comm);

const char *verdict_name(enum verdict verdict);

/* Such as "AllReduce" or "ncclWaitSignal". NULL for SORT_NONE. */
const char *wait_name(const struct wait *wait);
