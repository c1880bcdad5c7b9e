/* What ranks ask of the daemon, but for the network. */
#include "tests/fuzz/ranks.h"

#include <unistd.h>

#include "daemon/base/daemon.h"
#include "ipc/address.h"
#include "ipc/region_table.h"
#include "ipc/status_page.h"

enum { ROWS = 4, SERIALS = 4, FIRST_SERIAL = 100, CROWD_COMM = 9 };

struct rank fake_ranks[MOST_FAKE_RANKS], bystander;
size_t fake_rank_count;
const uint8_t fake_rank_secret[PROTOCOL_SECRET_BYTES] = "known to the script";

static const uint8_t bystander_secret[PROTOCOL_SECRET_BYTES] = "but no script is told this one";
static const struct address root_address = {.family = 4, .port = 1, .ip = {127, 0, 0, 1}};

#define OPTIONS MESSAGE(NetOptions, net_options, .connect_timeout = 30000, .peer_timeout = 10000)

void fake_rank_add(unsigned process, uint64_t comm, uint64_t root, uint32_t rank, uint32_t ranks)
{
    fake_ranks[fake_rank_count] =
        (struct rank){&processes[process], comm, root, rank, ranks, .member = fake_rank_count + 1};
    fake_rank_count++;
}

struct rank *fake_rank_pick(void)
{
    return &fake_ranks[script_below((unsigned)fake_rank_count)];
}

uint64_t failure_pick(uint32_t ranks)
{
    enum failure_cause cause = FAILURE_PEER_ABORTED + script_below(8);
    return FAILURE_WORD(cause, script_below(ranks));
}

void fake_ranks_each(void (*act)(struct rank *rank))
{
    bool paused = script_pause(true);
    for (size_t at = 0; at < fake_rank_count; at++) {
        act(&fake_ranks[at]);
        world_settle();
    }
    script_pause(paused);
}

static void join_send(struct rank *rank, Ferry__LocalGroup *local_group, Ferry__Leave *leave)
{
    if (!rank->status)
        rank->status = memfd_make(STATUS_PAGE_BYTES);
    Ferry__Join *join =
        MESSAGE(Join, join, .member_id = rank->member, .node = rank->root, .comm = rank->comm,
                .secret = rank == &bystander ? BYTES(bystander_secret) : BYTES(fake_rank_secret),
                .rank = rank->rank, .ranks = rank->ranks, .name = "name", .backend = "host",
                .local_group = local_group, .allgathers = rank->round, .leave = leave, .options = OPTIONS,
                .has_root = true, .root = BYTES(root_address));
    request_send(rank->process, REQUEST(JOIN, join, join), leave ? -1 : rank->status);
}

void rank_join(struct rank *rank)
{
    join_send(rank, NULL, NULL);
}

void rank_open(struct rank *rank)
{
    int table = memfd_make(REGION_TABLE_BYTES(rank->ranks));
    request_send(rank->process, REQUEST(ENABLE_IMPORTS, enable_imports, rank->member), table);
    close(table);
}

static void rank_share(struct rank *rank)
{
    Ferry__AllgatherInput *share = MESSAGE(AllgatherInput, allgather_input, .member_id = rank->member,
                                           .round = rank->round++, .data = BYTES(rank->rank));
    request_send(rank->process, REQUEST(ALLGATHER, allgather, share),
                 rank->status && rank->rank % 2 ? rank->status : -1);
}

void ranks_start(void)
{
    fake_rank_count = 0;
    bystander = (struct rank){&processes[PROCESSES], 1, node.identity, 0, 1, .member = 1};
    script_pause(true);
    rank_join(&bystander);
    script_pause(false);
    world_settle();
}

static void rank_end(struct rank *rank)
{
    rank_unequip(rank);
    if (rank->status)
        close(rank->status);
}

static void bystander_check(void)
{
    struct status_page page;
    uint64_t notifications = reached.notifications;
    CHECK(bystander.process->end.open);
    reached.notifications = 0;
    script_start(NULL, 0);
    rank_share(&bystander);
    for (size_t at = 0; at < PROCESSES; at++)
        processes[at].mood = MOOD_DEAF;
    world_settle();
    CHECK(reached.notifications >> FERRY__NOTIFICATION__BODY_ALLGATHER_DONE & 1);
    reached.notifications = notifications;
    CHECK(pread(bystander.status, &page, sizeof page, 0) == sizeof page && !page.error && !page.departed);
    rank_check_memory(&bystander, true);
}

void ranks_end(void)
{
    bystander_check();
    rank_end(&bystander);
    for (size_t at = 0; at < fake_rank_count; at++)
        rank_end(&fake_ranks[at]);
    for (size_t at = 0; at < COUNT(processes); at++) {
        process_drop(&processes[at]);
        processes[at].mood = MOOD_HONEST;
    }
}

/* Steps. */

void fake_rank_invite(void)
{
    const struct rank *rank = fake_rank_pick();
    Ferry__CreateId *invite = MESSAGE(CreateId, create_id, .comm = rank->comm,
                                      .secret = BYTES(fake_rank_secret), .options = OPTIONS);
    request_send(rank->process, REQUEST(CREATE_ID, create_id, invite), -1);
}

void fake_rank_join(void)
{
    rank_join(fake_rank_pick());
}

/* As after a restart of the daemon. */
void fake_rank_rejoin(void)
{
    struct rank *rank = fake_rank_pick();
    Ferry__Peer peers[MOST_FAKE_RANKS], *list[MOST_FAKE_RANKS];
    Ferry__LocalGroup *local_group =
        MESSAGE(LocalGroup, local_group, .key = BYTES(fake_rank_secret), .peers = list);
    for (const struct rank *peer = fake_ranks; peer < fake_ranks + fake_rank_count; peer++) {
        int pid = 1 + (int)(peer->process - processes);
        list[local_group->n_peers] = &peers[local_group->n_peers];
        peers[local_group->n_peers] = *MESSAGE(Peer, peer, .process = (uint64_t)pid, .pid = pid,
                                               .started = pid < 3, .rank = peer->rank);
        local_group->n_peers += peer->comm == rank->comm;
    }
    join_send(rank, local_group, script_dares() ? MESSAGE(Leave, leave, .member_id = rank->member) : NULL);
}

void fake_rank_leave(void)
{
    const struct rank *rank = fake_rank_pick();
    Ferry__Leave *leave = MESSAGE(Leave, leave, .member_id = rank->member, .aborted = script_below(2));
    request_send(rank->process, REQUEST(LEAVE, leave, leave), -1);
}

/* About as many ranks as a node may have. */
void fake_rank_crowd(void)
{
    struct rank rank = {fake_rank_pick()->process, CROWD_COMM, node.identity, .ranks = LIMIT_LOCAL_RANKS};
    rank.ranks += script_below(2);
    bool paused = script_pause(true);
    for (; rank.rank < rank.ranks; rank.rank++) {
        rank.member = MOST_FAKE_RANKS + 1 + rank.rank;
        rank_join(&rank);
    }
    script_pause(paused);
    close(rank.status);
}

void fake_rank_share(void)
{
    rank_share(fake_rank_pick());
}

void fake_ranks_share(void)
{
    fake_ranks_each(rank_share);
}

void fake_rank_receive(void)
{
    const struct rank *rank = fake_rank_pick();
    request_send(rank->process, REQUEST(ALLGATHER_ACK, allgather_ack, rank->member), -1);
}

void fake_rank_open(void)
{
    rank_open(fake_rank_pick());
}

void fake_rank_query(void)
{
    struct process *process = &processes[script_below(PROCESSES)];
    process->subject = script_below(8);
    request_send(process, REQUEST(QUERY, query, MESSAGE(Query, query, .subject = process->subject)), -1);
}

void fake_rank_segment(void)
{
    const struct rank *rank = fake_rank_pick();
    int fd = memfd_make(8192);
    Ferry__Segment *segment = MESSAGE(Segment, segment, .serial = FIRST_SERIAL + script_below(SERIALS),
                                      .size = 8192, .handle = BYTES(rank->member), .has_descriptor = true);
    request_send(rank->process, REQUEST(SEGMENT, segment, segment), fd);
    close(fd);
}

void fake_rank_release(void)
{
    const struct rank *rank = fake_rank_pick();
    request_send(rank->process,
                 REQUEST(RELEASE_SEGMENT, release_segment, FIRST_SERIAL + script_below(SERIALS)), -1);
}

static Ferry__RegionName region_pick(const struct rank *rank)
{
    return *MESSAGE(RegionName, region_name, .member_id = rank->member, .owner = rank->rank,
                    .row = script_below(ROWS), .generation = 1);
}

void fake_rank_add_region(void)
{
    const struct rank *rank = fake_rank_pick();
    Ferry__RegionName name = region_pick(rank);
    uint64_t serials[32];
    uint32_t count = 1 + script_below(COUNT(serials));
    for (uint32_t at = 0; at < count; at++)
        serials[at] = FIRST_SERIAL + (at == 1);
    Ferry__Region *region =
        MESSAGE(Region, region, .name = &name, .n_serials = count, .serials = serials,
                .extent = MESSAGE(Extent, extent, .size = 8192, .kind = "memfd", .segment_count = count));
    request_send(rank->process, REQUEST(ADD_REGION, add_region, region), -1);
}

void fake_rank_remove_region(void)
{
    const struct rank *rank = fake_rank_pick();
    Ferry__RegionName name = region_pick(rank);
    request_send(rank->process, REQUEST(REMOVE_REGION, remove_region, &name), -1);
}

void fake_rank_answer(void)
{
    const struct rank *rank = fake_rank_pick();
    Ferry__RegionName name = region_pick(rank);
    name.owner = script_below(4);
    request_send(rank->process,
                 REQUEST(IMPORT_RESULT, import_result, MESSAGE(ImportResult, import_result, .name = &name)),
                 -1);
}

void fake_rank_scribble(void)
{
    const struct rank *rank = fake_rank_pick();
    off_t at = (off_t)script_below(sizeof(struct status_page) / 4) * 4;
    uint64_t word = script_number();
    CHECK(!rank->status || pwrite(rank->status, &word, sizeof word, at) == sizeof word);
}
