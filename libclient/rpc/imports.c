/* Calls a member's region handlers for the daemon's notices, and remembers what it has mapped. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "libclient/rpc/session.h"

struct mapped_region {
    uint32_t owner;
    struct region_id id;
    uint64_t epoch; /* of the connection over which it was last offered */
    uint64_t value;
    void *mapping;
};

/* A member whose handlers may run, and which cannot be closed until visit_end(). */
struct visit {
    struct member *member;
    const struct region_handlers *handlers;
};

/* The segments of the offer that is arriving. They belong to the process that has made `forks` forks. */
static struct {
    struct shared_segment segments[LIMIT_REGION_SEGMENTS];
    size_t count;
    bool lost;
    unsigned forks;
} partial;

void imports_discard_partial(void)
{
    for (size_t i = 0; partial.forks == session.forks && i < partial.count; i++)
        if (partial.segments[i].exported.fd >= 0)
            close(partial.segments[i].exported.fd);
    partial.count = 0;
    partial.lost = false;
    partial.forks = session.forks;
}

static void partial_add(const Ferry__Import *offer, struct frame_fds *fds)
{
    if (offer->first == 0)
        imports_discard_partial();
    partial.lost |= fds->lost;
    for (size_t i = 0, taken = 0; i < offer->n_segments && partial.count < LIMIT_REGION_SEGMENTS; i++) {
        const Ferry__Segment *message = offer->segments[i];
        struct shared_segment *segment = &partial.segments[partial.count++];
        segment->segment = (struct segment_info){message->serial, message->size};
        segment->exported.fd = message->has_descriptor ? frame_take(fds, taken++) : -1;
        segment->exported.handle_size = message->handle.len <= LIMIT_HANDLE_BYTES ? message->handle.len : 0;
        if (segment->exported.handle_size)
            memcpy(segment->exported.handle, message->handle.data, message->handle.len);
    }
}

static bool visit_begin(uint64_t number, struct visit *visit)
{
    pthread_mutex_lock(&session.lock);
    struct member *member = table_find(&session.members, number);
    *visit = (struct visit){member, member ? member->handlers : NULL};
    if (visit->handlers)
        member->handling = true;
    pthread_mutex_unlock(&session.lock);
    return visit->handlers;
}

static void visit_end(const struct visit *visit)
{
    pthread_mutex_lock(&session.lock);
    visit->member->handling = false;
    if (!visit->member->handlers)
        pthread_cond_broadcast(&session.changed);
    pthread_mutex_unlock(&session.lock);
}

static uint64_t key_of(uint32_t owner, uint32_t row)
{
    return (uint64_t)owner << 32 | row;
}

static void mapped_drop(const struct visit *visit, struct mapped_region *mapped)
{
    table_remove(&visit->member->imports, key_of(mapped->owner, mapped->id.row));
    visit->handlers->drop(visit->member->context, (int)mapped->owner, mapped->id, mapped->mapping);
    free(mapped);
}

static void handler_import(const struct visit *visit, const Ferry__Import *offer,
                           struct import_answer *answer)
{
    const Ferry__Extent *extent = offer->extent;
    uint64_t process = visit->member->peers[visit->member->local_peers[offer->name->owner].rank].process;
    struct region_import region = {.owner = (int)offer->name->owner,
                                   .process = process,
                                   .same_process = process == session.process,
                                   .id = {offer->name->row, offer->name->generation},
                                   .purpose = (enum region_purpose)extent->purpose,
                                   .address = extent->address,
                                   .size = extent->size,
                                   .base = extent->start,
                                   .kind = extent->kind,
                                   .segments = partial.segments,
                                   .segment_count = partial.count};
    visit->handlers->import(visit->member->context, &region, answer);
    answer->failure[sizeof answer->failure - 1] = '\0';
}

static void mapped_add(const struct visit *visit, const Ferry__Import *offer, struct import_answer *answer)
{
    const Ferry__RegionName *name = offer->name;
    struct mapped_region *mapped = malloc(sizeof *mapped);
    if (!mapped || !table_add(&visit->member->imports, key_of(name->owner, name->row), mapped)) {
        snprintf(answer->failure, sizeof answer->failure, "out of memory");
        free(mapped);
        return;
    }
    handler_import(visit, offer, answer);
    *mapped = (struct mapped_region){
        name->owner, {name->row, name->generation}, session.epoch, answer->value, answer->mapping};
    if (*answer->failure)
        free(table_remove(&visit->member->imports, key_of(name->owner, name->row)));
}

static void offer_take(const struct visit *visit, const Ferry__Import *offer, struct import_answer *answer)
{
    const Ferry__RegionName *name = offer->name;
    struct mapped_region *mapped = table_find(&visit->member->imports, key_of(name->owner, name->row));
    if (mapped && mapped->id.generation == name->generation) {
        mapped->epoch = session.epoch;
        answer->value = mapped->value;
        return;
    }
    if (mapped)
        mapped_drop(visit, mapped);

    struct rlimit limit = {0};
    if (!partial.count)
        snprintf(answer->failure, sizeof answer->failure,
                 "the daemon was restarted before this rank had mapped it");
    else if (partial.lost && getrlimit(RLIMIT_NOFILE, &limit) == 0)
        snprintf(answer->failure, sizeof answer->failure,
                 "out of descriptors (RLIMIT_NOFILE is %llu; `ulimit -n` raises it)",
                 (unsigned long long)limit.rlim_cur);
    else
        mapped_add(visit, offer, answer);
}

void imports_note_offer(const Ferry__Import *offer, struct frame_fds *fds)
{
    partial_add(offer, fds);
    if (partial.count && partial.count < offer->extent->segment_count)
        return;
    struct import_answer answer = {0};
    struct visit visit;
    if (visit_begin(offer->name->rank_id, &visit)) {
        if (offer->name->owner < visit.member->local_ranks)
            offer_take(&visit, offer, &answer);
        visit_end(&visit);
    } else {
        snprintf(answer.failure, sizeof answer.failure, "the rank is closing its communicator");
    }
    imports_discard_partial();

    Ferry__ImportResult link = FERRY__IMPORT_RESULT__INIT;
    link.name = offer->name;
    link.value = answer.value;
    link.failure = *answer.failure ? answer.failure : NULL;
    pthread_mutex_lock(&session.lock);
    session_send(REQUEST(IMPORT_RESULT, import_result, &link), NULL, 0);
    pthread_mutex_unlock(&session.lock);
}

void imports_note_drop(const Ferry__RegionName *name)
{
    struct visit visit;
    if (!visit_begin(name->rank_id, &visit))
        return;
    struct mapped_region *mapped = table_find(&visit.member->imports, key_of(name->owner, name->row));
    if (mapped && mapped->id.generation == name->generation)
        mapped_drop(&visit, mapped);
    visit_end(&visit);
}

void imports_note_sweep(const Ferry__PruneImports *sweep)
{
    struct visit visit;
    if (!visit_begin(sweep->rank_id, &visit))
        return;
    struct mapped_region *mapped;
    TABLE_EACH (&visit.member->imports, mapped)
        if (mapped->owner == sweep->owner && (sweep->gone || mapped->epoch != session.epoch))
            mapped_drop(&visit, mapped);
    visit_end(&visit);
}

void imports_note_link(const Ferry__ImportResult *link, bool refused)
{
    struct visit visit;
    if (!visit_begin(link->name->rank_id, &visit))
        return;
    struct region_id id = {link->name->row, link->name->generation};
    if (refused)
        visit.handlers->refused(visit.member->context, id, link->failure ? link->failure : "");
    else
        visit.handlers->linked(visit.member->context, id, (int)link->peer, link->value, link->failure);
    visit_end(&visit);
}

void imports_drop_all(struct member *member, const struct region_handlers *handlers)
{
    struct mapped_region *mapped;
    TABLE_EACH (&member->imports, mapped)
        mapped_drop(&(struct visit){member, handlers}, mapped);
    table_free(&member->imports);
}
