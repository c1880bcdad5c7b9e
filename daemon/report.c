/* Builds one page of a report at a time, so that a long listing neither stalls the daemon nor fills its
 * memory. */
#include "daemon/report.h"

#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/comm.h"
#include "daemon/exchange.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/handshake.h"
#include "daemon/peers/survey.h"
#include "daemon/regions.h"
#include "daemon/rma/rma.h"
#include "ipc/monotonic.h"
#include "ipc/region_table.h"

enum { PAGE_BUFFERS = 120 };

static_assert(PAGE_BUFFERS * (LIMIT_NAME_BYTES + LIMIT_REASON_BYTES + 128) < LIMIT_FRAME_BYTES,
              "a page of buffers fits in a frame");
static_assert(LIMIT_LOCAL_RANKS * (sizeof(struct status_page) + 3 * LIMIT_NAME_BYTES) < LIMIT_FRAME_BYTES,
              "a communicator fits in a frame");

static bool comm_is_shown(const struct comm *comm, const struct client *viewer, const Ferry__Query *query)
{
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (client_sees(viewer, member->client) && (!query->has_pid || member->client->pid == query->pid))
            return !query->has_comm || comm->id == query->comm;
    return false;
}

/* A communicator leaves the list with its last member. One that stayed would be nobody's to see. */
static bool comm_has_leaked(const struct comm *comm)
{
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        return false;
    return true;
}

/* It lasts until the next call. */
static Ferry__PeersReport *peers_describe(void)
{
    static Ferry__PeersReport peers;
    static struct address_text texts[MOST_DOORS];
    static char *list[MOST_DOORS];
    ferry__peers_report__init(&peers);
    peers.n_addresses = doors_list(texts);
    peers.addresses = list;
    for (size_t at = 0; at < peers.n_addresses; at++)
        list[at] = texts[at].text;
    peers.dialled = traffic.dialled;
    peers.admitted = traffic.admitted;
    peers.open = traffic.open;
    peers.messages = traffic.sent;
    peers.bytes = traffic.sent_bytes;
    peers.n_dropped = DROP_COUNT;
    peers.dropped = traffic.dropped;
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
        if (client == viewer || !client_sees(viewer, client))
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
    client_reply(viewer, NOTICE(REPORT, report, &report));
}

static void status_copy(const struct status_page *page, struct status_page *copy)
{
    for (size_t at = 0; at < sizeof *copy; at += sizeof(uint64_t)) {
        uint64_t word = __atomic_load_n((const uint64_t *)((const char *)page + at), __ATOMIC_RELAXED);
        __builtin_memcpy((char *)copy + at, &word, sizeof word);
    }
}

void outline_start(struct outline *outline, const struct comm *comm, const char *host)
{
    Ferry__CommReport *row = &outline->row;
    ferry__comm_report__init(row);
    row->id = comm->id;
    row->name = comm->name ? comm->name : "";
    row->formed = comm->formed;
    row->ranks = outline->list;
    row->has_size = row->has_rootless = true;
    row->size = comm->ranks;
    row->host = (char *)host;
    row->rootless = comm->petition != NULL;
}

Ferry__RankReport *outline_add(struct outline *outline, uint32_t rank, int pid,
                               Ferry__RankReport__State state)
{
    size_t at = outline->row.n_ranks++;
    Ferry__RankReport *report = outline->list[at] = &outline->ranks[at];
    ferry__rank_report__init(report);
    report->has_rank = true;
    report->rank = rank;
    report->pid = pid;
    report->state = state;
    return report;
}

static void member_describe(const struct member *member, Ferry__RankReport *rank, struct status_page *copy)
{
    status_copy(member->status, copy);
    rank->has_uid = rank->has_device = rank->has_status = rank->has_exchanging = true;
    rank->uid = member->client->account.uid;
    rank->backend = member->backend;
    rank->device = member->device;
    rank->bus_id = member->bus_id;
    rank->status = (ProtobufCBinaryData){sizeof *copy, (uint8_t *)copy};
    rank->exchanging = member->share != NULL;
    if ((rank->has_waited = member->share || !member->comm->formed))
        rank->waited = (uint64_t)(monotonic_ms() - member->since);
    rank->awaits = member->share ? exchange_awaited(member) : member->comm->size;
    rank->has_awaits = rank->awaits < member->comm->size;
}

/* A rank that is stopped cannot come back to a new daemon, and by now its pid may be another's. */
static bool seat_is_stopped(const struct seat *seat)
{
    if (seat->state == FERRY__RANK_REPORT__STATE__GONE || !process_is_stopped(seat->pid))
        return false;
    return seat->member || process_started(seat->pid) == seat->started;
}

void outline_own(struct outline *outline, const struct comm *comm)
{
    outline_start(outline, comm, node.host);
    for (uint32_t at = 0; at < comm->size; at++) {
        const struct seat *seat = &comm->seats[at];
        Ferry__RankReport *rank = outline_add(outline, seat->rank, seat->pid, seat->state);
        rank->departure = seat->departure;
        rank->has_stopped = true;
        rank->stopped = seat_is_stopped(seat);
        if (seat->member)
            member_describe(seat->member, rank, &outline->pages[at]);
    }
}

void report_send_piece(struct client *viewer, Ferry__CommReport *row)
{
    Ferry__Report report = FERRY__REPORT__INIT;
    report.has_more = report.more = true;
    report.n_comms = 1;
    report.comms = &row;
    client_reply(viewer, NOTICE(REPORT, report, &report));
}

static void comm_report(struct client *viewer, const struct comm *comm)
{
    struct outline outline;
    outline_own(&outline, comm);
    report_send_piece(viewer, &outline.row);
    survey_start(viewer, comm, comm->serial + 1);
}

static void comms_report(struct client *viewer, const Ferry__Query *query)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        if (comm->serial >= query->cursor && comm_is_shown(comm, viewer, query))
            break;
    if (comm)
        comm_report(viewer, comm);
    else
        client_reply(viewer, NOTICE(REPORT, report, &(Ferry__Report)FERRY__REPORT__INIT));
}

static bool member_is_shown(const struct member *member, const struct client *viewer,
                            const Ferry__Query *query)
{
    return client_sees(viewer, member->client) && (!query->has_pid || member->client->pid == query->pid) &&
           (!query->has_comm || member->comm->id == query->comm);
}

/* The cursor counts rows through all members. */
static void buffers_report(struct client *viewer, const Ferry__Query *query)
{
    Ferry__BufferReport rows[PAGE_BUFFERS], *list[PAGE_BUFFERS];
    char reasons[PAGE_BUFFERS][LIMIT_REASON_BYTES];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.buffers = list;
    uint64_t first = query->cursor / REGION_TABLE_MAX_ROWS;
    for (const struct member *member = TAILQ_FIRST(&members); member && !report.next;
         member = TAILQ_NEXT(member, link)) {
        if (member->serial < first || !member_is_shown(member, viewer, query))
            continue;
        uint32_t row = member->serial == first ? query->cursor % REGION_TABLE_MAX_ROWS : 0;
        for (; row < member->row_end && !report.next; row++) {
            size_t at = report.n_buffers;
            list[at] = &rows[at];
            if (region_describe(member, row, &rows[at], reasons[at]) && ++report.n_buffers == PAGE_BUFFERS)
                report.next = member->serial * REGION_TABLE_MAX_ROWS + row + 1;
        }
    }
    client_reply(viewer, NOTICE(REPORT, report, &report));
}

static void queues_report(struct client *viewer, const Ferry__Query *query)
{
    const struct member *member;
    TAILQ_FOREACH (member, &members, link)
        if (member->serial >= query->cursor && member_is_shown(member, viewer, query))
            break;
    rma_report_queues(viewer, member);
}

static bool comm_crosses(const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster || cluster->severed)
        return !comm->formed;
    for (uint32_t site = 0; site < cluster->nodes; site++)
        if (site != cluster->node && cluster->sites[site].live)
            return true;
    return false;
}

static Ferry__ActivityReport activity_describe(const struct comm *comm)
{
    Ferry__ActivityReport row = FERRY__ACTIVITY_REPORT__INIT;
    row.comm = comm->id;
    row.name = comm->name ? comm->name : "";
    row.ranks = comm->ranks;
    row.crosses = comm_crosses(comm);
    const struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        struct status_page page;
        status_copy(member->status, &page);
        if (!row.local_ranks++) {
            row.uid = member->client->account.uid;
            row.pid = member->client->pid;
        }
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
    client_reply(viewer, NOTICE(REPORT, report, &report));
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
    client_reply(viewer, NOTICE(REPORT, report, &report));
}

const char *report_serve(struct client *client, const Ferry__Query *query)
{
    if (survey_is_running(client))
        return "a query before the last was answered";
    switch (query->subject) {
    case FERRY__QUERY__SUBJECT__STATUS:
        status_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__COMMS:
        comms_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__BUFFERS:
        buffers_report(client, query);
        return NULL;
    case FERRY__QUERY__SUBJECT__NICS:
        rma_report_nics(client, query->cursor);
        return NULL;
    case FERRY__QUERY__SUBJECT__QUEUES:
        queues_report(client, query);
        return NULL;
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
