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
    for (size_t at = 0; guarded && at < fake_rank_count; at++)
        rank_check_memory(&fake_ranks[at], false);
    ranks_end();
    peers_end();
    world_end();
    return 0;
}

/* Three communicators, of which one has its root on another node. Its second byte says how far they start. */
int fuzz_client(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,
        process_hello,
        process_hang_up,
        process_exit,
        process_turn,
        process_repeat,
        fake_rank_invite,
        fake_rank_join,
        fake_rank_rejoin,
        fake_rank_leave,
        fake_rank_crowd,
        fake_rank_share,
        fake_rank_receive,
        fake_ranks_share,
        fake_rank_open,
        fake_rank_query,
        fake_rank_segment,
        fake_rank_release,
        fake_rank_add_region,
        fake_rank_remove_region,
        fake_rank_answer,
        fake_rank_scribble,
        fake_rank_equip,
        fake_rank_probe,
        fake_rank_network_open,
        fake_rank_network_change,
        fake_rank_queue_open,
        fake_rank_key_add,
        fake_rank_post,
        fake_rank_order,
        nodes_refuse,
        nodes_turn,
        fake_rank_fence,
    };
    target_start(data, size);
    for (uint32_t rank = 0; rank < 3; rank++)
        fake_rank_add(rank > 0, 2, node.identity, rank, 3);
    fake_rank_add(2, 3, node.identity, 0, 2);
    fake_rank_add(3, 3, node.identity, 1, 2);
    unsigned stage = script_below(3);
    if (stage >= 1)
        fake_ranks_each(rank_join);
    if (stage >= 2)
        fake_ranks_each(rank_open);
    fake_rank_add(0, NODES_COMM, identity_of(1), 0, 2);
    world_play(steps, COUNT(steps));
    return target_end(false);
}

static void fake_ranks_join(void)
{
    fake_ranks_each(rank_join);
}

static void fake_ranks_equip(void)
{
    fake_ranks_each(rank_equip);
}

/* Bytes 2 to 6 choose the nodes, the daemon's place, the root, the transport, and how far the job starts. */
int fuzz_peer(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,
        nodes_turn,
        nodes_refuse,
        node_call,
        node_hang_up,
        node_babble,
        node_arrive,
        node_rank_table,
        node_fail,
        node_share,
        node_depart,
        node_connect,
        node_lookup,
        node_export,
        node_invalidate,
        node_release,
        node_gone,
        node_bounce_request,
        node_bounce_result,
        node_hello,
        node_frame,
        nodes_form,
        fake_ranks_join,
        fake_ranks_equip,
        fake_ranks_share,
        fake_rank_invite,
        fake_rank_join,
        fake_rank_leave,
        fake_rank_query,
        fake_rank_post,
        fake_rank_post_many,
        fake_rank_network_change,
        fake_rank_key_restore,
        fake_rank_queue_restore,
        process_hang_up,
        process_turn,
        fake_rank_rejoin,
        fake_rank_fence,
        node_error_cause,
        fake_rank_scribble,
        node_table_source,
        node_table_fetch,
    };
    target_start(data, size);
    nodes.count = 2 + script_below(MOST_NODES - 1);
    nodes.own = script_below(nodes.count);
    uint64_t root = identity_of(script_below(nodes.count));
    unsigned transport = script_below(6);
    tcp_stripes = transport % 3;
    pinning = transport >= 3;
    for (uint32_t rank_info = 0; rank_info < NODE_RANKS; rank_info++)
        fake_rank_add(rank_info, NODES_COMM, root, nodes.own * NODE_RANKS + rank_info,
                      nodes.count * NODE_RANKS);
    unsigned stage = script_below(5);
    if (stage >= 1)
        fake_ranks_join();
    if (stage >= 2)
        nodes_form();
    if (stage >= 3)
        fake_ranks_equip();
    if (stage >= 4)
        node_link((nodes.own + 1) % nodes.count);
    world_play(steps, COUNT(steps));
    return target_end(true);
}

/* Three ranks on one node. The bystander has the same keys. */
int fuzz_queue(const uint8_t *data, size_t size)
{
    static void (*const steps[])(void) = {
        time_pass,       fake_rank_post,           fake_rank_post_many,   fake_rank_index,
        fake_rank_order, fake_rank_network_change, fake_rank_key_restore, fake_rank_queue_restore,
        process_turn,    process_hang_up,          fake_rank_leave,       fake_rank_equip,
        fake_rank_query,
    };
    target_start(data, size);
    for (uint32_t rank = 0; rank < 3; rank++)
        fake_rank_add(rank, 2, node.identity, rank, 3);
    fake_ranks_join();
    rank_equip(&bystander);
    rank_equip(&fake_ranks[0]);
    rank_equip(&fake_ranks[1]);
    world_settle();
    world_play(steps, COUNT(steps));
    return target_end(true);
}
