/*
 * A link's *usual* time for a byte is that of links like it: those that carry about as much for communicators
 * of the same size. One link's time says little, since it depends on what else uses its two NICs. So each
 * *side* of a NIC, sending or receiving, is judged by the sum over its links.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/slow.h"

enum { MOST_SUSPECTS = 8 };

static const double ALIKE = 1.25;         /* a greater ratio of bytes sets links apart */
static const double LEAST_RATIO = 1.5;    /* to the median side, leaving out the suspect's links */
static const double LEAST_CONTRAST = 1.3; /* the same in a slice, and to nearly all of those sides */
static const double NEARLY_ALL = 0.9;
static const double LEAST_SHARE = 0.02;

struct link_list {
    struct timed_link **links;
    size_t count;
    const struct table *nics;
    double *values; /* room for two for each link */
};

/* Links. */

static int link_compare(const void *left, const void *right)
{
    const struct timed_link *a = *(struct timed_link *const *)left, *b = *(struct timed_link *const *)right;
    if (a->comm->size != b->comm->size)
        return a->comm->size < b->comm->size ? -1 : 1;
    return (a->total_bytes > b->total_bytes) - (a->total_bytes < b->total_bytes);
}

/* In a small communicator most links can end at the slow NIC, so the usual is among the fastest. */
static void usual_times_find(const struct link_list *list)
{
    struct timed_link **links = list->links;

    qsort(links, list->count, sizeof(struct timed_link *), link_compare);
    for (size_t first = 0, end = 1; first < list->count; first = end++) {
        while (end < list->count && links[end]->comm->size == links[first]->comm->size &&
               links[end]->total_bytes <= ALIKE * links[end - 1]->total_bytes)
            end++;
        for (size_t at = first; at < end; at++)
            list->values[at - first] = links[at]->total_busy / links[at]->total_bytes;
        double usual = quantile(list->values, end - first, 0.25);
        for (size_t at = first; at < end; at++)
            links[at]->usual = usual;
    }
}

static bool link_ends_at(const struct timed_link *link, const struct timed_nic *nic)
{
    return link->nics[SIDE_SENDING] == nic || link->nics[SIDE_RECEIVING] == nic;
}

static double link_loss(const struct timed_link *link, double norm)
{
    return link->total_busy - norm * link->usual * link->total_bytes;
}

/* Sides. `norm` is the ratio of busy to usual time that counts as healthy. */

static void sides_sum(const struct link_list *list, const struct timed_nic *except)
{
    struct timed_nic *nic;

    TABLE_EACH (list->nics, nic)
        memset(nic->sides, 0, sizeof nic->sides);
    for (size_t at = 0; at < list->count; at++) {
        const struct timed_link *link = list->links[at];
        for (enum side end = 0; end < SIDES && !link_ends_at(link, except); end++) {
            struct nic_side *side = &link->nics[end]->sides[end];
            side->bytes += link->total_bytes;
            for (int slice = 0; slice < TIMING_SLICES; slice++) {
                side->busy[slice] += link->busy[slice];
                side->usual[slice] += link->usual * link->bytes[slice];
            }
        }
    }
}

static double side_ratio(const struct nic_side *side)
{
    return slices_mean(side->busy) / slices_mean(side->usual);
}

/* The time that it loses, as a share of a typical slice. */
static double side_loss(const struct nic_side *side, double norm)
{
    double losses[TIMING_SLICES];

    for (int slice = 0; slice < TIMING_SLICES; slice++)
        losses[slice] = side->busy[slice] - norm * side->usual[slice];
    return MIN(quantile(losses, TIMING_SLICES, 0.75), 1);
}

static bool side_is_slow(const struct nic_side *side, double norm, double high)
{
    int slow_slices = 0;

    for (int slice = 0; slice < TIMING_SLICES; slice++)
        slow_slices += side->busy[slice] > LEAST_CONTRAST * norm * side->usual[slice];
    return slow_slices >= TIMING_SLICES - 1 && side_loss(side, norm) >= LEAST_SHARE &&
           side_ratio(side) >= MAX(LEAST_RATIO * norm, LEAST_CONTRAST * high);
}

/* Suspects. */

/* A slow NIC slows its neighbours' sides too, but it loses most. */
static struct timed_nic *suspect_choose(const struct link_list *list)
{
    struct timed_nic *nic, *suspect = NULL;
    double most = 0;

    sides_sum(list, NULL);
    TABLE_EACH (list->nics, nic) {
        double loss = side_loss(&nic->sides[SIDE_SENDING], 1) + side_loss(&nic->sides[SIDE_RECEIVING], 1);
        if (!nic->was_examined && loss > most) {
            most = loss;
            suspect = nic;
        }
    }
    return suspect;
}

static const struct timed_device *device_of(const struct timed_comm *comm, uint32_t rank)
{
    for (uint32_t at = 0; at < comm->count; at++)
        if (comm->members[at]->rank == rank)
            return comm->members[at]->device;
    return NULL;
}

/* Slow links with just one other NIC do not show which of the two is at fault. */
static void suspect_blame(const struct link_list *list, const struct timed_nic *suspect, enum side end,
                          const struct nic_side *side, double norm)
{
    const struct timed_link *worst = NULL;
    double rate = side->bytes / slices_mean(side->busy) / (TIMING_SLICES * (TIMING_SLICE_NS / 1e9));
    struct slow_cause cause = {.verdict = VERDICT_SLOW_LINK,
                               .share = side_loss(side, norm),
                               .rate = rate,
                               .usual_rate = rate * side_ratio(side) / norm};

    for (size_t at = 0; at < list->count; at++) {
        const struct timed_link *link = list->links[at];
        if (link->nics[end] == suspect && (!worst || link_loss(link, norm) > link_loss(worst, norm)))
            worst = link;
    }
    for (size_t at = 0; worst && at < list->count; at++) {
        const struct timed_link *link = list->links[at];
        cause.is_nic |= link_ends_at(link, suspect) && !link_ends_at(link, worst->nics[!end]) &&
                        link_loss(link, LEAST_CONTRAST * norm) > 0;
    }
    if (!worst)
        return;
    enum side named = cause.is_nic ? end : SIDE_SENDING;
    cause.nic = *worst->nics[named]->name ? worst->nics[named]->name : NULL;
    cause.device = device_of(worst->comm, named == SIDE_SENDING ? worst->rank : worst->peer);
    cause.peer = cause.is_nic ? NULL : device_of(worst->comm, worst->peer);
    for (size_t at = 0; cause.device && at < list->count; at++)
        if (list->links[at]->nics[end] == suspect && link_loss(list->links[at], norm) > 0)
            cause_offer(list->links[at]->comm, cause);
}

/* The links of a NIC that is to blame leave the list. */
static void suspect_examine(struct link_list *list, struct timed_nic *suspect)
{
    const struct timed_nic own = *suspect, *nic;
    size_t others = 0, kept = 0;
    bool is_slow = false;

    suspect->was_examined = true;
    sides_sum(list, suspect);
    TABLE_EACH (list->nics, nic)
        for (enum side end = 0; end < SIDES; end++)
            if (nic->sides[end].bytes > 0)
                list->values[others++] = side_ratio(&nic->sides[end]);
    double norm = others ? quantile(list->values, others, 0.5) : 1;
    double high = others ? quantile(list->values, others, NEARLY_ALL) : 1;

    /* If both are slow, the sending side has the exact figures: senders' waits for a receiver overlap. */
    for (enum side end = 0; end < SIDES && !is_slow; end++)
        if ((is_slow = side_is_slow(&own.sides[end], norm, high)))
            suspect_blame(list, suspect, end, &own.sides[end], norm);
    for (size_t at = 0; at < list->count; at++)
        if (!is_slow || !link_ends_at(list->links[at], suspect))
            list->links[kept++] = list->links[at];
    list->count = kept;
}

void slow_links_find(struct timings *timings)
{
    struct link_list list = {.links = array_new(timings->link_count, sizeof(struct timed_link *)),
                             .nics = &timings->nics,
                             .values = array_new(SIDES * timings->link_count, sizeof(double))};
    const struct timed_comm *comm;
    struct timed_link *link;
    struct timed_nic *nic;

    TABLE_EACH (&timings->comms, comm) {
        TABLE_EACH (&comm->links, link) {
            link->nics[SIDE_RECEIVING] = receiver_find(timings, link);
            if (link->total_bytes > 0 && link->total_busy > 0)
                list.links[list.count++] = link;
        }
    }
    TABLE_EACH (&timings->nics, nic)
        nic->was_examined = false;
    usual_times_find(&list);
    for (int examined = 0; examined < MOST_SUSPECTS && (nic = suspect_choose(&list)); examined++)
        suspect_examine(&list, nic);
    free(list.values);
    free(list.links);
}
