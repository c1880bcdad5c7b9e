/* Builds reports a page at a time, so that a long listing neither stalls the daemon nor fills its memory. */
#include "daemon/server/report.h"

#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/cluster/allgather.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/comm.h"
#include "daemon/peer/handshake.h"
#include "daemon/regcache/regions.h"
#include "daemon/rma/rma.h"
#include "daemon/server/stalls.h"
#include "ipc/hash.h"
#include "ipc/monotonic.h"
#include "ipc/region_table.h"

enum {
    PAGE_BUFFERS = 120,
    SCRAPING_NODES = 16,    /* so many may all ask each other */
    NODE_RECORDS = 1 << 16, /* which stay well within a viewer's limit on unread replies */
};

static_assert(PAGE_BUFFERS * (LIMIT_NAME_BYTES + LIMIT_REASON_BYTES + 128) < LIMIT_FRAME_BYTES,
              "a page of buffers fits in a frame");
static_assert(LIMIT_LOCAL_RANKS *
                      (sizeof(struct status_page) + 3 * LIMIT_NAME_BYTES + 8 * LIMIT_STALL_CHAIN) <
                  LIMIT_FRAME_BYTES,
              "a communicator fits in a frame");

static bool local_rank_is_shown(const struct local_rank *local_rank, const struct client *viewer,
                                const Ferry__Query *query)
{
    return client_may_see(viewer, local_rank->client) &&
           (!query->has_pid || local_rank->client->pid == query->pid) &&
           (!query->has_comm || local_rank->comm->id == query->comm);
}

static bool comm_is_shown(const struct comm *comm, const struct client *viewer, const Ferry__Query *query)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank_is_shown(local_rank, viewer, query))
            return true;
    return false;
}

/* A communicator leaves the list with its last rank. Count one that did not, since no listing shows it. */
static bool comm_has_leaked(const struct comm *comm)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        return false;
    return true;
}

/* Returns static storage. */
static Ferry__PeersReport *peers_describe(void)
{
    static Ferry__PeersReport peers;
    static struct address_text texts[MAX_PEER_LISTENERS];
    static char *list[MAX_PEER_LISTENERS];
    ferry__peers_report__init(&peers);
    peers.n_addresses = peer_listeners_list(texts);
    peers.addresses = list;
    for (size_t at = 0; at < peers.n_addresses; at++)
        list[at] = texts[at].text;
    peers.connects = peer_stats.connects;
    peers.accepts = peer_stats.accepts;
    peers.open = peer_stats.open;
    peers.messages = peer_stats.sent;
    peers.bytes = peer_stats.sent_bytes;
    peers.n_dropped = DROP_COUNT;
    peers.dropped = peer_stats.dropped;
    return &peers;
}

static void status_report(struct client *viewer, const Ferry__Query *query)
{
    Ferry__StatusReport status = FERRY__STATUS_REPORT__INIT;
    status.pid = getpid();
    status.system = node.system;
    status.uptime = (uint64_t)(monotonic_ms() - node.started) / 1000;
    status.descriptor_limit = accounts_descriptor_limit();
    struct rlimit locked;
    if ((status.has_locked_limit =
             getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY))
        status.locked_limit = locked.rlim_cur;
    status.peers = peers_describe();
    const struct client *client;
    LIST_FOREACH (client, &clients, link) {
        const size_t *used = client->account.used;
        if (client == viewer || !client_may_see(viewer, client))
            continue;
        status.clients++;
        status.ranks += used[RESOURCE_RANKS];
        status.regions += used[RESOURCE_REGIONS];
        status.segments += used[RESOURCE_SEGMENTS];
        status.descriptors += used[RESOURCE_DESCRIPTORS] + used[RESOURCE_CACHE_DESCRIPTORS];
    }
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        status.comms += comm_is_shown(comm, viewer, query) || comm_has_leaked(comm);

    Ferry__Report report = FERRY__REPORT__INIT;
    report.status = &status;
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

static void status_copy(const struct status_page *page, struct status_page *copy)
{
    for (size_t at = 0; at < sizeof *copy; at += sizeof(uint64_t)) {
        uint64_t word = __atomic_load_n((const uint64_t *)((const char *)page + at), __ATOMIC_RELAXED);
        __builtin_memcpy((char *)copy + at, &word, sizeof word);
    }
    copy->zero_copy += copy->zero_copy_enqueued;
}

void node_report_start(struct node_report *node_report, const struct comm *comm, const char *host)
{
    Ferry__CommReport *row = &node_report->row;
    ferry__comm_report__init(row);
    row->id = comm->id;
    row->name = comm->name ? comm->name : "";
    row->formed = comm->formed;
    row->ranks = node_report->list;
    row->has_size = row->has_rootless = true;
    row->size = comm->ranks;
    row->host = (char *)host;
    row->rootless = comm->root_client != NULL;
}

Ferry__RankReport *node_report_add(struct node_report *node_report, uint32_t rank, int pid,
                                   Ferry__RankReport__State state)
{
    size_t at = node_report->row.n_ranks++;
    Ferry__RankReport *report = node_report->list[at] = &node_report->ranks[at];
    ferry__rank_report__init(report);
    report->has_rank = true;
    report->rank = rank;
    report->pid = pid;
    report->state = state;
    return report;
}

static void local_rank_describe(struct local_rank *local_rank, Ferry__RankReport *rank,
                                struct status_page *copy)
{
    status_copy(local_rank->status, copy);
    rank->has_uid = rank->has_device = rank->has_status = rank->has_in_allgather = true;
    rank->uid = local_rank->client->account.uid;
    rank->backend = local_rank->backend;
    rank->device = local_rank->device;
    rank->bus_id = local_rank->bus_id;
    rank->status = (ProtobufCBinaryData){sizeof *copy, (uint8_t *)copy};
    rank->in_allgather = local_rank->contribution != NULL;
    if ((rank->has_waited = local_rank->contribution || !local_rank->comm->formed))
        rank->waited = (uint64_t)(monotonic_ms() - local_rank->since);
    rank->awaits = local_rank->contribution ? allgather_awaited(local_rank) : local_rank->comm->local_size;
    rank->has_awaits = rank->awaits < local_rank->comm->local_size;

    uint64_t delivered;
    if (local_rank->waits_long && rma_rank_is_idle(local_rank, &delivered)) {
        rank->has_progress = rank->has_involves_others = true;
        rank->progress = hash_word(hash_word(hash_word(0, copy->completed), copy->replays), delivered);
        rank->involves_others = timeline_involves_others(local_rank);
    }
}

/* A stopped rank cannot reconnect to a new daemon, so check that its pid has not been reused. */
static bool slot_is_stopped(const struct rank_slot *slot)
{
    if (slot->state == FERRY__RANK_REPORT__STATE__GONE || !process_is_stopped(slot->pid))
        return false;
    return slot->local_rank || process_started(slot->pid) == slot->started;
}

void node_report_local(struct node_report *node_report, const struct comm *comm)
{
    node_report_start(node_report, comm, node.host);
    node_report->row.paths = rma_report_paths(comm);
    for (uint32_t at = 0; at < comm->local_size; at++) {
        const struct rank_slot *slot = &comm->slots[at];
        Ferry__RankReport *rank = node_report_add(node_report, slot->rank, slot->pid, slot->state);
        rank->departure = slot->departure;
        rank->has_stopped = true;
        rank->stopped = slot_is_stopped(slot);
        if (!slot->local_rank)
            continue;
        local_rank_describe(slot->local_rank, rank, &node_report->pages[at]);
        rank->chain = node_report->chains[at];
        rank->n_chain = stalls_chain(slot->local_rank, rank->chain);
    }
}

void node_report_emit(const struct comm *comm, Ferry__PeerHello__Purpose purpose, uint32_t age_ms,
                      piece_function *emit, void *context)
{
    struct node_report local;
    struct local_rank *local_rank;
    if (purpose == FERRY__PEER_HELLO__PURPOSE__RECORDS) {
        COMM_EACH_LOCAL_RANK (comm, local_rank)
            recorder_report_rank(local_rank, NODE_RECORDS / comm->present, emit, context);
        recorder_report_links(comm, emit, context);
    } else if (purpose == FERRY__PEER_HELLO__PURPOSE__QUERY) {
        recorder_report_timings(comm, age_ms, emit, context);
    }
    node_report_local(&local, comm);
    emit(context, &local.row);
}

void report_send_piece(void *viewer, Ferry__CommReport *row)
{
    Ferry__Report report = FERRY__REPORT__INIT;
    report.has_more = report.more = true;
    report.n_comms = 1;
    report.comms = &row;
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

static bool comm_is_scraped_here(const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    for (uint32_t other = 0; cluster && cluster->nodes > SCRAPING_NODES && other < cluster->node; other++)
        if (cluster->node_info[other].live)
            return false;
    return comm->formed || comm->is_root;
}

static void comms_report(struct client *viewer, const Ferry__Query *query)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        if (comm->serial >= query->cursor && comm_is_shown(comm, viewer, query) &&
            (!query->scrapes || comm_is_scraped_here(comm)))
            break;
    if (!comm) {
        client_reply(viewer, NOTIFICATION(REPORT, report, &(Ferry__Report)FERRY__REPORT__INIT));
        return;
    }
    remote_query_start(viewer, comm, query);
}

/* The cursor encodes a rank's serial and a row. */
static void buffers_report(struct client *viewer, const Ferry__Query *query)
{
    Ferry__BufferReport rows[PAGE_BUFFERS], *list[PAGE_BUFFERS];
    char reasons[PAGE_BUFFERS][LIMIT_REASON_BYTES];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.buffers = list;
    uint64_t first = query->cursor / REGION_TABLE_MAX_ROWS;
    for (const struct local_rank *local_rank = TAILQ_FIRST(&local_ranks); local_rank && !report.next;
         local_rank = TAILQ_NEXT(local_rank, link)) {
        if (local_rank->serial < first || !local_rank_is_shown(local_rank, viewer, query))
            continue;
        uint32_t row = local_rank->serial == first ? query->cursor % REGION_TABLE_MAX_ROWS : 0;
        for (; row < local_rank->row_end && !report.next; row++) {
            size_t at = report.n_buffers;
            list[at] = &rows[at];
            if (region_describe(local_rank, row, &rows[at], reasons[at]) &&
                ++report.n_buffers == PAGE_BUFFERS)
                report.next = local_rank->serial * REGION_TABLE_MAX_ROWS + row + 1;
        }
    }
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

static bool comm_crosses(const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster || cluster->isolated)
        return !comm->formed;
    for (uint32_t other = 0; other < cluster->nodes; other++)
        if (other != cluster->node && cluster->node_info[other].live)
            return true;
    return false;
}

static Ferry__ActivityReport activity_describe(const struct comm *comm)
{
    Ferry__ActivityReport row = FERRY__ACTIVITY_REPORT__INIT;
    const Ferry__PathsReport *paths = rma_report_paths(comm);
    row.has_failovers = row.has_degraded_paths = true;
    row.failovers = paths ? paths->failovers : 0;
    row.degraded_paths = paths ? paths->degraded : 0;
    row.comm = comm->id;
    row.name = comm->name ? comm->name : "";
    row.ranks = comm->ranks;
    row.crosses = comm_crosses(comm);
    row.inside = comm->inside_ns;
    row.stalls = comm->stalls;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        struct status_page page;
        status_copy(local_rank->status, &page);
        if (!row.local_ranks++) {
            row.uid = local_rank->client->account.uid;
            row.pid = local_rank->client->pid;
        }
        row.waiting = MAX(row.waiting, (uint64_t)rank_waited_ms(local_rank));
        row.failed |= page.error != 0;
        row.operations = MAX(row.operations, page.completed + page.replayed);
        row.zero_copy = MAX(row.zero_copy, page.zero_copy);
    }
    return row;
}

static void activities_report(struct client *viewer, const Ferry__Query *query)
{
    Ferry__ActivityReport rows[PAGE_BUFFERS], *list[PAGE_BUFFERS];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.activities = list;
    for (const struct comm *comm = TAILQ_FIRST(&comms); comm && !report.next; comm = TAILQ_NEXT(comm, link)) {
        if (comm->serial < query->cursor || !comm_is_shown(comm, viewer, query))
            continue;
        rows[report.n_activities] = activity_describe(comm);
        list[report.n_activities] = &rows[report.n_activities];
        if (++report.n_activities == PAGE_BUFFERS)
            report.next = comm->serial + 1;
    }
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

/* A page is one user, and the cursor counts users. */
static void users_report(struct client *viewer, const Ferry__Query *query)
{
    Ferry__UsageReport rows[RESOURCE_CACHE_DESCRIPTORS], *list[RESOURCE_CACHE_DESCRIPTORS];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.usages = list;
    const struct user *user;
    uint64_t count = 0;
    STAILQ_FOREACH (user, &users, link)
        if ((viewer->account.uid == 0 || viewer->account.user == user) && count++ == query->cursor)
            break;
    for (enum resource resource = 0; user && resource < RESOURCE_CACHE_DESCRIPTORS; resource++) {
        Ferry__UsageReport *row = list[report.n_usages++] = &rows[resource];
        ferry__usage_report__init(row);
        row->uid = user->uid;
        row->resource = (char *)resource_name(resource);
        row->used = user->usage[resource].used;
        row->limit = user_limit(user, resource);
        row->has_limit = row->limit != SIZE_MAX;
        row->refusals = user->usage[resource].refusals;
        report.next = count;
    }
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

const char *report_serve(struct client *client, const Ferry__Query *query)
{
    if (remote_query_is_running(client))
        return "a query before the last was answered";
    switch (query->subject) {
    case FERRY__QUERY__SUBJECT__STATUS:
        status_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__COMMS:
    case FERRY__QUERY__SUBJECT__RECORDS:
        comms_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__BUFFERS:
        buffers_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__NICS:
        rma_report_nics(client, query->cursor);
        return NULL;
    case FERRY__QUERY__SUBJECT__QUEUES: {
        const struct local_rank *local_rank;
        TAILQ_FOREACH (local_rank, &local_ranks, link)
            if (local_rank->serial >= query->cursor && local_rank_is_shown(local_rank, client, query))
                break;
        rma_report_queues(client, local_rank);
        return NULL;
    }
    case FERRY__QUERY__SUBJECT__ACTIVITY:
        activities_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__USERS:
        users_report(client, query);
        return NULL;
    default:
        return "a query about an unknown subject";
    }
}
