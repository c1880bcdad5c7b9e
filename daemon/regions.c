/* Follows each region's way to each peer. Nothing here waits for a peer's answer. */
#include "daemon/regions.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "daemon/cache.h"
#include "ipc/region_table.h"

/* A region and one peer. Its notice takes the offer to the peer, and later the answer to the owner. */
struct link {
    struct notice notice;
    struct region *region;
    enum { LINK_IDLE, LINK_OFFERED, LINK_MAPPED, LINK_FAILED } state;
    uint32_t segments_sent;
    uint64_t value;
    char *failure;
};

struct region {
    struct member *owner;
    struct region_id id;
    Ferry__Extent extent;
    char *staged;
    struct segment **segments; /* none if it was shared under an earlier daemon */
    uint32_t segment_count;
    struct link links[]; /* by rank, unless it is staged */
};

static uint32_t link_peer(const struct link *link)
{
    return (uint32_t)(link - link->region->links);
}

static Ferry__RegionName region_name(const struct region *region, const struct member *recipient)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    name.member = recipient->number;
    name.owner = region->owner->rank;
    name.row = region->id.row;
    name.generation = region->id.generation;
    return name;
}

static Ferry__Segment segment_describe(struct segment *segment)
{
    Ferry__Segment message = FERRY__SEGMENT__INIT;
    message.serial = segment->serial;
    message.size = segment->size;
    message.handle = (ProtobufCBinaryData){segment->handle_size, segment->handle};
    message.has_descriptor = segment->fd >= 0;
    return message;
}

static bool offer_send_piece(struct client *client, struct link *link)
{
    struct region *region = link->region;
    Ferry__RegionName name = region_name(region, region->owner->comm->seats[link_peer(link)].member);
    Ferry__Segment segments[LIMIT_FRAME_FDS], *list[LIMIT_FRAME_FDS];
    Ferry__Import offer = FERRY__IMPORT__INIT;
    offer.name = &name;
    offer.extent = &region->extent;
    offer.first = link->segments_sent;
    offer.n_segments = MIN(region->segment_count - offer.first, LIMIT_FRAME_FDS);
    offer.segments = list;

    int fds[LIMIT_FRAME_FDS];
    size_t fd_count = 0;
    for (size_t i = 0; i < offer.n_segments; i++) {
        struct segment *segment = region->segments[offer.first + i];
        segments[i] = segment_describe(segment);
        list[i] = &segments[i];
        if (segment->fd >= 0)
            fds[fd_count++] = segment->fd;
    }
    if (!client_send(client, NOTICE(OFFER, offer, &offer), fds, fd_count))
        return false;
    link->state = LINK_OFFERED;
    link->segments_sent += (uint32_t)offer.n_segments;
    return true;
}

static bool offer_send(struct client *client, struct notice *notice)
{
    struct link *link = CONTAINER_OF(notice, struct link, notice);
    do {
        if (!offer_send_piece(client, link))
            return false;
    } while (link->segments_sent < link->region->segment_count);
    return true;
}

static bool answer_send(struct client *client, struct notice *notice)
{
    const struct link *link = CONTAINER_OF(notice, struct link, notice);
    Ferry__RegionName name = region_name(link->region, link->region->owner);
    Ferry__Link linked = FERRY__LINK__INIT;
    linked.name = &name;
    linked.peer = link_peer(link);
    linked.value = link->value;
    linked.failure = link->failure;
    return client_send(client, NOTICE(LINKED, linked, &linked), NULL, 0);
}

static void link_settle(struct link *link, uint64_t value, const char *failure)
{
    free(link->failure);
    link->state = failure ? LINK_FAILED : LINK_MAPPED;
    link->value = value;
    link->failure = failure ? must_copy(failure, LIMIT_REASON_BYTES) : NULL;
    notice_post(&link->notice, link->region->owner->client, answer_send);
}

/* Offers a region of an open member to a peer that is open, or reports a peer that is gone. */
static void link_start(struct region *region, uint32_t peer)
{
    const struct seat *seat = &region->owner->comm->seats[peer];
    if (region->staged || peer == region->owner->rank)
        return;
    if (seat->state == FERRY__RANK_REPORT__STATE__GONE)
        link_settle(&region->links[peer], 0, "the rank has left the communicator");
    else if (seat->member && seat->member->open)
        notice_post(&region->links[peer].notice, seat->member->client, offer_send);
}

static void links_start(struct member *owner, uint32_t peer)
{
    struct region *region;
    TABLE_EACH (&owner->regions, region)
        link_start(region, peer);
}

static void sweep_post(const struct member *member, uint32_t owner, bool gone)
{
    Ferry__Sweep sweep = FERRY__SWEEP__INIT;
    sweep.member = member->number;
    sweep.owner = owner;
    sweep.gone = gone;
    client_reply(member->client, NOTICE(SWEEP, sweep, &sweep));
}

static void member_note_departure(struct member *member, uint32_t rank)
{
    links_start(member, rank);
    sweep_post(member, rank, true);
}

void regions_note_departure(struct comm *comm, uint32_t rank)
{
    struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (member->open)
            member_note_departure(member, rank);
}

static void regions_offer(struct member *owner, const struct member *peer)
{
    links_start(owner, peer->rank);
    if (owner->comm->resumed)
        sweep_post(peer, owner->rank, false);
}

/* A rank that comes back after a restart adds its regions first, so the sweeps follow all their offers. */
const char *regions_serve_open(struct client *client, uint64_t number, struct frame_fds *fds)
{
    struct member *member = table_find(&client->members, number);
    if (!member)
        return NULL;
    struct comm *comm = member->comm;
    if (!comm->formed || member->open)
        return "regions opened out of turn";
    /* The table only gives ferryctl its counters, so the daemon can do without one that it has no room for.
     */
    if (fds->count &&
        !(member->region_table = sealed_map(fds->list[0], REGION_TABLE_BYTES(comm->size), false)) &&
        errno == EINVAL)
        return "a region table that is not a memfd of the right size sealed against shrinking";

    member->open = true;
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        struct member *peer = comm->seats[rank].member;
        if (comm->seats[rank].state == FERRY__RANK_REPORT__STATE__GONE) {
            member_note_departure(member, rank);
        } else if (peer && peer != member && peer->open) {
            regions_offer(member, peer);
            regions_offer(peer, member);
        }
    }
    return NULL;
}

static void region_put_segments(struct region *region)
{
    for (uint32_t i = 0; i < region->segment_count; i++)
        if (region->segments[i])
            segment_put(region->segments[i]);
    account_refund(&region->owner->client->account, RESOURCE_SEGMENT_USES, region->segment_count);
    free(region->segments);
    region->segments = NULL;
    region->segment_count = 0;
}

/* Returns NULL, or why the region cannot be shared. */
static const char *region_get_segments(struct region *region, const Ferry__Region *message)
{
    struct client *client = region->owner->client;
    const char *refusal = account_charge(&client->account, RESOURCE_SEGMENT_USES, message->n_serials);
    if (refusal)
        return refusal;
    region->segment_count = (uint32_t)message->n_serials;
    region->segments = must_alloc(region->segment_count * sizeof(struct segment *));
    for (uint32_t i = 0; i < region->segment_count; i++) {
        if (!(region->segments[i] = segment_get(client, message->serials[i]))) {
            region_put_segments(region);
            return client->segment_refusal ? client->segment_refusal : "the daemon lacks one of its segments";
        }
    }
    return NULL;
}

static struct region *region_new(struct member *member, const Ferry__Region *message)
{
    uint32_t link_count = message->staged ? 0 : member->comm->size;
    struct region *region = must_alloc(sizeof *region + link_count * sizeof *region->links);
    region->owner = member;
    region->id = (struct region_id){message->name->row, message->name->generation};
    region->extent = *message->extent;
    region->extent.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&ferry__extent__descriptor);
    region->extent.kind = must_copy(message->extent->kind, LIMIT_NAME_BYTES);
    for (uint32_t rank = 0; rank < link_count; rank++)
        region->links[rank].region = region;
    must(table_add(&member->regions, region->id.row, region));
    member->row_end = MAX(member->row_end, region->id.row + 1);
    return region;
}

static void region_refuse(struct client *client, Ferry__RegionName *name, const char *reason)
{
    Ferry__RegionName echo = *name;
    echo.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&ferry__region_name__descriptor);
    Ferry__Link refused = FERRY__LINK__INIT;
    refused.name = &echo;
    refused.failure = (char *)reason;
    client_reply(client, NOTICE(REFUSED, refused, &refused));
}

const char *regions_serve_add(struct client *client, const Ferry__Region *message)
{
    struct member *member = table_find(&client->members, message->name->member);
    if (!member)
        return NULL;
    uint32_t row = message->name->row, count = message->extent->segment_count;
    if (!member->comm->formed || row >= REGION_TABLE_ROWS(member->comm->size) ||
        table_find(&member->regions, row))
        return "a region in a row that is not free, or beyond its table of at most 32768";
    if (!message->staged &&
        (!count || count > LIMIT_REGION_SEGMENTS || (message->n_serials && message->n_serials != count)))
        return "a region with a bad number of segments (1 to 512, with a serial for each)";

    const char *refusal = account_charge(&client->account, RESOURCE_REGIONS, 1);
    if (!refusal) {
        struct region *region = region_new(member, message);
        if (message->staged || (refusal = region_get_segments(region, message)))
            region->staged = must_copy(refusal ? refusal : message->staged, LIMIT_REASON_BYTES);
        for (uint32_t rank = 0; member->open && rank < member->comm->size; rank++)
            link_start(region, rank);
    }
    if (refusal && !message->staged)
        region_refuse(client, message->name, refusal);
    return NULL;
}

static void region_free(struct region *region)
{
    for (uint32_t rank = 0; !region->staged && rank < region->owner->comm->size; rank++) {
        notice_cancel(&region->links[rank].notice);
        free(region->links[rank].failure);
    }
    region_put_segments(region);
    account_refund(&region->owner->client->account, RESOURCE_REGIONS, 1);
    free(region->extent.kind);
    free(region->staged);
    free(region);
}

static struct region *region_find(const struct member *owner, const Ferry__RegionName *name)
{
    struct region *region = owner ? table_find(&owner->regions, name->row) : NULL;
    return region && region->id.generation == name->generation ? region : NULL;
}

/* A peer that has not been sent the offer hears nothing, so one that is stopped accumulates nothing. */
const char *regions_serve_remove(struct client *client, const Ferry__RegionName *name)
{
    struct region *region = region_find(table_find(&client->members, name->member), name);
    if (!region)
        return NULL;
    const struct member *peer;
    COMM_EACH_MEMBER (region->owner->comm, peer) {
        const struct link *link = region->staged ? NULL : &region->links[peer->rank];
        if (link && (link->state == LINK_OFFERED || link->state == LINK_MAPPED)) {
            Ferry__RegionName dropped = region_name(region, peer);
            client_tell(peer->client, NOTICE(DROP, drop, &dropped));
        }
    }
    table_remove(&region->owner->regions, region->id.row);
    region_free(region);
    return NULL;
}

const char *regions_serve_answer(struct client *client, const Ferry__Link *answer)
{
    const struct member *peer = table_find(&client->members, answer->name->member);
    if (!peer)
        return NULL;
    if (answer->name->owner >= peer->comm->size)
        return "an answer for a rank that does not exist";
    struct region *region = region_find(peer->comm->seats[answer->name->owner].member, answer->name);
    if (region && !region->staged && region->links[peer->rank].state == LINK_OFFERED)
        link_settle(&region->links[peer->rank], answer->value, answer->failure);
    return NULL;
}

void regions_forget(struct member *member)
{
    struct region *region;
    const struct member *owner;
    COMM_EACH_MEMBER (member->comm, owner)
        TABLE_EACH (&owner->regions, region)
            if (!region->staged)
                notice_cancel(&region->links[member->rank].notice);
    TABLE_EACH (&member->regions, region)
        region_free(region);
    table_free(&member->regions);
    if (member->region_table)
        munmap((void *)member->region_table, REGION_TABLE_BYTES(member->comm->size));
}

static uint64_t region_uses(const struct region *region)
{
    const struct member *owner = region->owner;
    if (!owner->region_table)
        return 0;
    size_t word = (size_t)region->id.row * REGION_ROW_WORDS(owner->comm->size);
    uint64_t uses = __atomic_load_n(&owner->region_table[word], __ATOMIC_RELAXED);
    return REGION_WORD_GENERATION(uses) == region->id.generation ? REGION_USES_COUNT(uses) : 0;
}

bool region_describe(const struct member *member, uint32_t row, Ferry__BufferReport *report,
                     char reason[LIMIT_REASON_BYTES])
{
    const struct region *region = table_find(&member->regions, row);
    if (!region)
        return false;
    ferry__buffer_report__init(report);
    report->pid = member->client->pid;
    report->rank = member->comm->seats[member->rank].rank;
    report->comm = member->comm->id;
    report->purpose = region->extent.purpose;
    report->address = region->extent.address;
    report->size = region->extent.size;
    report->kind = region->extent.kind;
    report->segments = region->extent.segment_count;
    report->uses = region_uses(region);
    report->reason = region->staged;
    for (uint32_t rank = 0; !region->staged && rank < member->comm->size; rank++) {
        const struct link *link = &region->links[rank];
        if (link->state == LINK_MAPPED) {
            report->mapped |= (uint64_t)1 << rank;
        } else if (link->state != LINK_FAILED) {
            report->pending |= (uint64_t)(rank != member->rank) << rank;
        } else if (!report->reason) {
            snprintf(reason, LIMIT_REASON_BYTES, "rank %u: %.230s", member->comm->seats[rank].rank,
                     link->failure);
            report->reason = reason;
        }
    }
    return true;
}
