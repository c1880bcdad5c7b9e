/*
 * A link is slow if a byte keeps it busy for longer than it does links like it: those that carry about as
 * much for communicators of the same size. If slow links share a NIC, that is the cause.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/ctl/slow.h"

static const double ALIKE = 1.25;         /* a greater ratio of bytes sets links apart */
static const double LEAST_RATIO = 1.5;    /* to the usual time for a byte */
static const double LEAST_CONTRAST = 1.3; /* the same in a slice, and to most links that are not to blame */
static const double LEAST_SHARE = 0.02;

static double link_ratio(const struct timed_link *link)
{
    return link->total_busy / link->total_bytes / link->usual;
}

/* The time that it loses, as a share of a typical slice. */
static double link_loss(const struct timed_link *link)
{
    double losses[TIMING_SLICES];

    for (int slice = 0; slice < TIMING_SLICES; slice++)
        losses[slice] = link->busy[slice] - link->bytes[slice] * link->usual;
    return MIN(quantile(losses, TIMING_SLICES, 0.75), 1);
}

static int link_compare(const void *left, const void *right)
{
    const struct timed_link *a = *(struct timed_link *const *)left, *b = *(struct timed_link *const *)right;
    if (a->comm->size != b->comm->size)
        return a->comm->size < b->comm->size ? -1 : 1;
    return (a->total_bytes > b->total_bytes) - (a->total_bytes < b->total_bytes);
}

/* In a small communicator most links can end at the slow NIC, so the usual is among the fastest. */
static void alike_compare(struct timed_link **links, size_t count, double *values)
{
    for (size_t at = 0; at < count; at++)
        values[at] = links[at]->total_busy / links[at]->total_bytes;
    double usual = quantile(values, count, 0.25);

    for (size_t at = 0; at < count; at++) {
        struct timed_link *link = links[at];
        int slow_slices = 0;
        link->usual = usual;
        for (int slice = 0; slice < TIMING_SLICES; slice++)
            slow_slices += link->busy[slice] > LEAST_CONTRAST * usual * link->bytes[slice];
        link->is_slow = slow_slices >= TIMING_SLICES - 1 && link_ratio(link) >= LEAST_RATIO;
    }
}

static const struct timed_device *device_of(const struct timed_comm *comm, uint32_t rank)
{
    for (uint32_t at = 0; at < comm->count; at++)
        if (comm->members[at]->rank == rank)
            return comm->members[at]->device;
    return NULL;
}

/* How many slow links of a communicator, to or from other NICs than `except`, end at a NIC. */
static size_t slow_count(const struct timed_comm *comm, uint32_t nic, uint32_t except)
{
    const struct timed_link *link;
    size_t count = 0;

    TABLE_EACH (&comm->links, link)
        count += link->is_slow &&
                 ((link->from == nic && link->to != except) || (link->to == nic && link->from != except));
    return count;
}

/* Starts from the link that loses most. */
static void alike_examine(struct timed_link **links, size_t count, double *values)
{
    const struct timed_link *worst = NULL, *link;
    size_t others = 0;

    alike_compare(links, count, values);
    for (size_t at = 0; at < count; at++)
        if (links[at]->is_slow && (!worst || link_loss(links[at]) > link_loss(worst)))
            worst = links[at];
    if (!worst || link_loss(worst) < LEAST_SHARE)
        return;

    struct timed_comm *comm = worst->comm;
    size_t at_sender = slow_count(comm, worst->from, worst->to),
           at_receiver = slow_count(comm, worst->to, worst->from);
    uint32_t nic = at_receiver > at_sender ? worst->to : worst->from;
    for (size_t at = 0; at < count; at++)
        if (links[at]->from != nic && links[at]->to != nic)
            values[others++] = link_ratio(links[at]);
    if (others && link_ratio(worst) < LEAST_CONTRAST * quantile(values, others, 0.75))
        return;

    double rate = worst->total_bytes / worst->total_busy / (TIMING_SLICE_NS / 1e9);
    struct slow_cause cause = {.verdict = VERDICT_SLOW_LINK,
                               .share = link_loss(worst),
                               .device = device_of(comm, nic == worst->from ? worst->rank : worst->peer),
                               .is_nic = at_sender || at_receiver,
                               .rate = rate,
                               .usual_rate = rate * link_ratio(worst)};
    cause.peer = cause.is_nic ? NULL : device_of(comm, worst->peer);
    TABLE_EACH (&comm->links, link)
        cause.nic = link->from == nic ? link->nic : cause.nic;
    if (cause.device)
        cause_offer(comm, cause);
}

void slow_links_find(struct timings *timings)
{
    struct timed_link **links = array_new(timings->link_count, sizeof(struct timed_link *)), *link;
    double *values = array_new(timings->link_count, sizeof *values);
    const struct timed_comm *comm;
    size_t count = 0;

    TABLE_EACH (&timings->comms, comm)
        TABLE_EACH (&comm->links, link)
            if (link->total_bytes > 0 && link->total_busy > 0)
                links[count++] = link;
    qsort(links, count, sizeof(struct timed_link *), link_compare);
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && links[end]->comm->size == links[first]->comm->size &&
               links[end]->total_bytes <= ALIKE * links[end - 1]->total_bytes)
            end++;
        alike_examine(links + first, end - first, values);
    }
    free(values);
    free(links);
}
