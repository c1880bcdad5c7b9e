/* What other nodes say on the control channels. */
#include "ipc/status_page.h"
#include "tests/fuzz/nodes.h"

struct node_info {
    Ferry__NodeInfo node_info;
    Ferry__RankInfo rank_infos[NODE_RANKS], *list[NODE_RANKS];
};

static Ferry__NodeInfo *node_info_describe(uint32_t index, struct node_info *node_info)
{
    static const struct address address = {.family = 4, .port = 1, .ip = {127, 0, 0, 1}};
    node_info->node_info =
        *MESSAGE(NodeInfo, node_info, .identity = identity_of(index), .host = "there",
                 .has_alternates = index == 2, .alternates = BYTES(address), .address = BYTES(address),
                 .n_ranks = NODE_RANKS, .ranks = node_info->list);
    for (uint32_t at = 0; at < NODE_RANKS; at++) {
        node_info->list[at] = &node_info->rank_infos[at];
        node_info->rank_infos[at] =
            *MESSAGE(RankInfo, rank_info, .rank = index * NODE_RANKS + at, .process = 1 + at, .pid = 1);
    }
    return &node_info->node_info;
}

/* What the daemon sends must be what it would accept. */
void peer_msgs_hear(struct peer *peer)
{
    for (ProtobufCBinaryData message; peer_receive(peer, &message);) {
        Ferry__PeerMsg *peer_msg = peer_msg_parse(&ferry__peer_msg__descriptor, message.data, message.len);
        CHECK(peer_msg && message.len <= LIMIT_FRAME_BYTES);
        reached.peer_msgs |= (uint64_t)1 << peer_msg->body_case % 64;
        peer_msg_free(peer_msg);
    }
}

void remote_query_serve(struct peer *peer)
{
    static const struct status_page page;
    Ferry__RankReport *rank =
        MESSAGE(RankReport, rank_report, .state = FERRY__RANK_REPORT__STATE__PRESENT, .has_status = true,
                .status = BYTES(page), .has_rank = true, .rank = peer->node * NODE_RANKS);
    Ferry__CommReport *report =
        MESSAGE(CommReport, comm_report, .id = NODES_COMM, .n_ranks = 1, .ranks = &rank);
    peer_send(peer, &PEER_MSG(REPORT, report, report)->base);
}

static void arrival_send(uint32_t index, uint32_t rank_info)
{
    struct node_info node_info;
    Ferry__RankJoined *arrival = MESSAGE(RankJoined, rank_joined, .ranks = nodes.count * NODE_RANKS,
                                         .node = node_info_describe(index, &node_info));
    node_info.node_info.ranks += rank_info;
    node_info.node_info.n_ranks = 1;
    peer_send(peer_find(FERRY__PEER_HELLO__PURPOSE__JOIN, index, 0),
              &PEER_MSG(RANK_JOINED, rank_joined, arrival)->base);
}

static void rank_table_send(uint32_t index, uint32_t first, uint32_t end)
{
    struct node_info node_infos[MOST_NODES];
    Ferry__NodeInfo *list[MOST_NODES];
    uint8_t salt[PROTOCOL_SECRET_BYTES];
    secret_random(salt);
    for (uint32_t at = first; at < end; at++)
        list[at] = node_info_describe(at, &node_infos[at]);
    Ferry__RankTable *rank_table =
        MESSAGE(RankTable, rank_table, .n_nodes = end - first, .nodes = list + first,
                .has_salt = end == nodes.count, .salt = BYTES(salt));
    struct peer *parent = peer_find(FERRY__PEER_HELLO__PURPOSE__TABLE, index, 0);
    peer_send(parent ? parent : peer_find(FERRY__PEER_HELLO__PURPOSE__JOIN, index, 0),
              &PEER_MSG(RANK_TABLE, rank_table, rank_table)->base);
}

void nodes_form(void)
{
    bool paused = script_pause(true), rooted = fake_ranks[0].root == identity_of(nodes.own);
    for (uint32_t index = 0; index < nodes.count; index++) {
        if (rooted && index != nodes.own) {
            peer_call(FERRY__PEER_HELLO__PURPOSE__JOIN, index, 0);
            world_settle();
            for (uint32_t rank_info = 0; rank_info < NODE_RANKS; rank_info++)
                arrival_send(index, rank_info);
        } else if (!rooted) {
            rank_table_send(index, 0, nodes.count);
        }
    }
    world_settle();
    for (uint32_t index = 1; nodes.own == 0 && index < nodes.count; index++)
        peer_call(FERRY__PEER_HELLO__PURPOSE__CONTROL, index, 0);
    world_settle();
    script_pause(paused);
}

/* Steps. */

void node_arrive(void)
{
    uint32_t index = node_pick();
    arrival_send(index, script_below(NODE_RANKS));
}

void node_rank_table(void)
{
    uint32_t index = node_pick(), first = script_below(nodes.count);
    rank_table_send(index, first, nodes.count - script_below(nodes.count - first));
}

void node_table_source(void)
{
    struct node_info parent;
    uint8_t salt[PROTOCOL_SECRET_BYTES];
    struct peer *root = peer_find(FERRY__PEER_HELLO__PURPOSE__JOIN, node_pick(), 0);
    secret_random(salt);
    Ferry__TableSource *source =
        MESSAGE(TableSource, table_source, .parent = node_info_describe(node_pick(), &parent),
                .node = nodes.own, .depth = 2, .salt = BYTES(salt));
    peer_send(root, &PEER_MSG(TABLE_SOURCE, table_source, source)->base);
}

void node_table_fetch(void)
{
    peer_call(FERRY__PEER_HELLO__PURPOSE__TABLE, node_pick(), 0);
}

void node_fail(void)
{
    struct peer *peer = peer_find(FERRY__PEER_HELLO__PURPOSE__JOIN, node_pick(), 0);
    peer_send(peer, &PEER_MSG(REFUSAL, refusal, MESSAGE(Refusal, refusal, .text = "no"))->base);
}

void node_share(void)
{
    struct peer *peer = peer_find(FERRY__PEER_HELLO__PURPOSE__CONTROL, node_pick(), 0);
    Ferry__AllgatherPart parts[MOST_NODES * NODE_RANKS], *list[COUNT(parts)];
    for (uint32_t rank = 0; rank < COUNT(parts); rank++) {
        list[rank] = &parts[rank];
        parts[rank] = *MESSAGE(AllgatherPart, allgather_part, .rank = rank, .data = BYTES(nodes.count));
    }
    Ferry__AllgatherParts *message = MESSAGE(AllgatherParts, allgather_parts, .round = script_below(4),
                                             .n_parts = nodes.count * NODE_RANKS, .parts = list);
    peer_send(peer, &PEER_MSG(PARTS, parts, message)->base);
}

void node_depart(void)
{
    struct peer *peer = peer_find(FERRY__PEER_HELLO__PURPOSE__CONTROL, node_pick(), 0);
    uint32_t rank = script_below(nodes.count * NODE_RANKS), cause = FAILURE_PEER_ABORTED + script_below(5);
    Ferry__FailureUpdate *departures =
        MESSAGE(FailureUpdate, failure_update, .n_ranks = 1, .ranks = &rank, .n_causes = 1, .causes = &cause);
    departures->has_last_completable_seq = departures->has_seq_error = rank % 2 == 1;
    departures->seq_error = FAILURE_WORD(cause, rank);
    peer_send(peer, &PEER_MSG(FAILURE_UPDATE, failure_update, departures)->base);
}
