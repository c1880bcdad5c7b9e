/* What each target sets up, and the steps that its scripts may take. New steps go at the end of a list. */
#include "tests/fuzz/targets.h"

#include "daemon/base/daemon.h"
#include "tests/fuzz/nodes.h"

static void target_start(const uint8_t *data, size_t size)
{
    world_start(data, size);
    peers_start();
    ranks_start();
    tcp_stripes = 0;
    pinning = false;
}

static int target_end(bool guarded)
{
    for (size_t at = 0; guarded && at < player_count; at++)
        rank_check_memory(&players[at], false);
    ranks_end();
    peers_end();
    world_end();
    return 0;
}

/* Three communicators, of which one has its root on another node. Its second byte says how far they start. */
int fuzz_client(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,           process_greet,         process_hang_up,   process_exit,
        process_turn,        process_repeat,        player_invite,     player_join,
        player_rejoin,       player_leave,          player_crowd,      player_share,
        player_receive,      players_share,         player_open,       player_query,
        player_segment,      player_release,        player_add_region, player_remove_region,
        player_answer,       player_scribble,       player_equip,      player_probe,
        player_network_open, player_network_change, player_queue_open, player_key_add,
        player_post,         player_order,          nodes_refuse,      nodes_turn,
        player_fence,
    };
    target_start(data, size);
    for (uint32_t rank = 0; rank < 3; rank++)
        player_add(rank > 0, 2, node.identity, rank, 3);
    player_add(2, 3, node.identity, 0, 2);
    player_add(3, 3, node.identity, 1, 2);
    unsigned stage = script_below(3);
    if (stage >= 1)
        players_each(rank_join);
    if (stage >= 2)
        players_each(rank_open);
    player_add(0, NODES_COMM, identity_of(1), 0, 2);
    world_play(steps, COUNT(steps));
    return target_end(false);
}

static void players_join(void)
{
    players_each(rank_join);
}

static void players_equip(void)
{
    players_each(rank_equip);
}

/* Bytes 2 to 6 choose the nodes, the daemon's place, the root, the transport, and how far the job starts. */
int fuzz_peer(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,          nodes_turn,           nodes_refuse,       node_call,
        node_hang_up,       node_babble,          node_arrive,        node_rank_table,
        node_fail,          node_share,           node_depart,        node_connect,
        node_lookup,        node_export,          node_invalidate,    node_release,
        node_gone,          node_bounce_request,  node_bounce_result, node_hello,
        node_frame,         nodes_form,           players_join,       players_equip,
        players_share,      player_invite,        player_join,        player_leave,
        player_query,       player_post,          player_post_many,   player_network_change,
        player_key_restore, player_queue_restore, process_hang_up,    process_turn,
        player_rejoin,      player_fence,         node_error_cause,   player_scribble,
    };
    target_start(data, size);
    nodes.count = 2 + script_below(MOST_NODES - 1);
    nodes.own = script_below(nodes.count);
    uint64_t root = identity_of(script_below(nodes.count));
    unsigned transport = script_below(6);
    tcp_stripes = transport % 3;
    pinning = transport >= 3;
    for (uint32_t rank_info = 0; rank_info < NODE_RANKS; rank_info++)
        player_add(rank_info, NODES_COMM, root, nodes.own * NODE_RANKS + rank_info, nodes.count * NODE_RANKS);
    unsigned stage = script_below(5);
    if (stage >= 1)
        players_join();
    if (stage >= 2)
        nodes_form();
    if (stage >= 3)
        players_equip();
    if (stage >= 4)
        node_link((nodes.own + 1) % nodes.count);
    world_play(steps, COUNT(steps));
    return target_end(true);
}

/* Three ranks on one node. The bystander has the same keys. */
int fuzz_queue(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,    player_post,           player_post_many,   player_index,
        player_order, player_network_change, player_key_restore, player_queue_restore,
        process_turn, process_hang_up,       player_leave,       player_equip,
        player_query,
    };
    target_start(data, size);
    for (uint32_t rank = 0; rank < 3; rank++)
        player_add(rank, 2, node.identity, rank, 3);
    players_join();
    rank_equip(&bystander);
    rank_equip(&players[0]);
    rank_equip(&players[1]);
    world_settle();
    world_play(steps, COUNT(steps));
    return target_end(true);
}
