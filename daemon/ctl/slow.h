/*
 * Finds the rank or the link that slows a job down, from how its devices and links spent the last few
 * seconds. It compares only durations, so the nodes' clocks need not agree.
 *
 * A *device* is a GPU of one process, or a `host` rank's thread, with its ranks in all communicators.
 */
#pragma once

#include <jansson.h>

#include "daemon/diagnosis/diagnosis.h"
#include "ipc/records.h"
#include "ipc/table.h"

/* Times are fractions of a slice. */

struct timed_device {
    char host[LIMIT_NAME_BYTES];
    int pid;
    uint64_t comm; /* its largest, by which it is named */
    uint32_t rank, size;
    double outside[TIMING_SLICES]; /* any operation; less than 0 if they overlap much */
    bool is_suspect, is_slow;
    uint32_t member_count;
    struct timed_member *members;
};

struct timed_member {
    struct timed_device *device;
    struct timed_comm *comm;
    uint32_t rank;
    double inside[TIMING_SLICES];
    double cost; /* the share of the time that its peers lose, if it is a suspect */
};

/* What is usual among a communicator's members. */
struct usual_times {
    double inside[TIMING_SLICES], outside[TIMING_SLICES];
    double least_excess; /* of a slow rank's time outside */
};

struct slow_cause {
    enum verdict verdict;              /* VERDICT_HEALTHY if there is none */
    double share;                      /* of the time, that it costs */
    const struct timed_device *device; /* that is slow, or uses the link */

    bool is_nic;                     /* its links with several other NICs are slow */
    const struct timed_device *peer; /* else the one at the other end; may be NULL */
    const char *nic;                 /* may be NULL */
    double rate, usual_rate;         /* bytes a second */
};

struct timed_comm {
    uint64_t id;
    uint32_t size;
    bool has_collectives, has_transfers;
    uint32_t count; /* of members that have been heard of, and were active */
    struct timed_member **members;
    struct table links;
    struct table senders; /* the NICs, by the links' `from` */

    /* Communicators that share devices hold each other up. They form a tree, whose root has the cause. */
    struct timed_comm *parent;
    struct slow_cause cause;

    bool was_asked_for; /* by a forward */

    /* For slow_ranks.c. */
    struct usual_times usual;
    bool may_differ;
    const struct timed_comm *seen_from;
};

enum side { SIDE_SENDING, SIDE_RECEIVING, SIDES };

struct timed_nic {
    char name[LIMIT_NAME_BYTES]; /* empty if it has only been heard of as a receiver */

    /* For slow_links.c. */
    struct nic_side {
        double busy[TIMING_SLICES], usual[TIMING_SLICES], bytes;
    } sides[SIDES];
    bool was_examined;
};

struct timed_link {
    struct timed_comm *comm;
    struct timed_nic *nics[SIDES];
    uint32_t rank, peer, to;
    double busy[TIMING_SLICES], bytes[TIMING_SLICES], total_busy, total_bytes;
    double usual; /* the time for a byte on links like it */
};

/* All zeros is empty. */
struct timings {
    struct table devices, comms; /* by id */
    struct table nics;           /* by a hash of host and name */
    size_t link_count;
};

/* timings.c */

/* Takes what is new among a piece's `devices` and `rates`. */
void timings_add(struct timings *timings, const Ferry__CommReport *piece);
void timings_clear(struct timings *timings);

/* Only its own node knows a NIC's name, so call this once all has been added. */
struct timed_nic *receiver_find(struct timings *timings, const struct timed_link *link);

/* Keeps the cause, if it is the costliest of those that hold up the communicator. */
void cause_offer(struct timed_comm *comm, struct slow_cause cause);

/* Sorts the values, and returns the one at that fraction of the way, rounded down. */
double quantile(double *values, size_t count, double fraction);

double slices_mean(const double *slices);

/* Zeroed, for free(). */
void *array_new(size_t count, size_t size);

/* After the next two: what holds up the communicator, or NULL. */
const struct slow_cause *cause_find(const struct timings *timings, uint64_t comm);

/* slow_ranks.c and slow_links.c. They may be called again after more has been added. */

void slow_ranks_find(struct timings *timings);
void slow_links_find(struct timings *timings);

/* slow_format.c */

/* A diagnosis's `cause`. `host` may be NULL, and `pid` 0. */
json_t *cause_describe(uint64_t comm, uint32_t rank, const char *host, int pid);

/* Rewrites the JSON of a healthy diagnosis, if something holds up the communicator. */
void slow_describe(const struct timings *timings, uint64_t comm, json_t *diagnosis);
