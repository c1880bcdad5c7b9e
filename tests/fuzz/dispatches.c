/* What other nodes say on the control channels. */
#include "ipc/status_page.h"
#include "tests/fuzz/nodes.h"

struct site {
    Ferry__Site site;
    Ferry__Seat seats[NODE_RANKS], *list[NODE_RANKS];
};

static Ferry__Site *site_describe(uint32_t index, struct site *site)
{
    static const struct address address = {.family = 4, .port = 1, .ip = {127, 0, 0, 1}};
    site->site = *MESSAGE(Site, site, .identity = identity_of(index), .host = "there",
                          .address = BYTES(address), .n_seats = NODE_RANKS, .seats = site->list);
    for (uint32_t at = 0; at < NODE_RANKS; at++) {
        site->list[at] = &site->seats[at];
        site->seats[at] = *MESSAGE(Seat, seat, .rank = index * NODE_RANKS + at, .process = 1 + at, .pid = 1);
    }
    return &site->site;
}

/* What the daemon sends must be what it would accept. */
void dispatches_hear(struct peer *peer)
{
    for (ProtobufCBinaryData message; peer_receive(peer, &message);) {
        Ferry__Dispatch *dispatch = wire_parse(&ferry__dispatch__descriptor, message.data, message.len);
        CHECK(dispatch && message.len <= LIMIT_FRAME_BYTES);
        reached.dispatches |= (uint64_t)1 << dispatch->body_case % 64;
        wire_free(dispatch);
    }
}

void survey_serve(struct peer *peer)
{
    static const struct status_page page;
    Ferry__RankReport *rank =
        MESSAGE(RankReport, rank_report, .state = FERRY__RANK_REPORT__STATE__PRESENT, .has_status = true,
                .status = BYTES(page), .has_rank = true, .rank = peer->node * NODE_RANKS);
    Ferry__CommReport *report =
        MESSAGE(CommReport, comm_report, .id = NODES_COMM, .n_ranks = 1, .ranks = &rank);
    peer_send(peer, &DISPATCH(REPORT, report, report)->base);
}

static void arrival_send(uint32_t index, uint32_t seat)
{
    struct site site;
    Ferry__Arrival *arrival =
        MESSAGE(Arrival, arrival, .ranks = nodes.count * NODE_RANKS, .site = site_describe(index, &site));
    site.site.seats += seat;
    site.site.n_seats = 1;
    peer_send(peer_find(FERRY__GREETING__PURPOSE__MEET, index, 0),
              &DISPATCH(ARRIVAL, arrival, arrival)->base);
}

static void roll_send(uint32_t index, uint32_t first, uint32_t end)
{
    struct site sites[MOST_NODES];
    Ferry__Site *list[MOST_NODES];
    uint8_t salt[PROTOCOL_SECRET_BYTES];
    secret_draw(salt);
    for (uint32_t at = first; at < end; at++)
        list[at] = site_describe(at, &sites[at]);
    Ferry__Roll *roll = MESSAGE(Roll, roll, .n_sites = end - first, .sites = list + first,
                                .has_salt = end == nodes.count, .salt = BYTES(salt));
    peer_send(peer_find(FERRY__GREETING__PURPOSE__MEET, index, 0), &DISPATCH(ROLL, roll, roll)->base);
}

void nodes_form(void)
{
    bool paused = script_pause(true), rooted = players[0].root == identity_of(nodes.own);
    for (uint32_t index = 0; index < nodes.count; index++) {
        if (rooted && index != nodes.own) {
            peer_call(FERRY__GREETING__PURPOSE__MEET, index, 0);
            world_settle();
            for (uint32_t seat = 0; seat < NODE_RANKS; seat++)
                arrival_send(index, seat);
        } else if (!rooted) {
            roll_send(index, 0, nodes.count);
        }
    }
    world_settle();
    for (uint32_t index = 1; nodes.own == 0 && index < nodes.count; index++)
        peer_call(FERRY__GREETING__PURPOSE__TIE, index, 0);
    world_settle();
    script_pause(paused);
}

/* Steps. */

void node_arrive(void)
{
    uint32_t index = node_pick();
    arrival_send(index, script_below(NODE_RANKS));
}

void node_roll(void)
{
    uint32_t index = node_pick(), first = script_below(nodes.count);
    roll_send(index, first, nodes.count - script_below(nodes.count - first));
}

void node_fail(void)
{
    struct peer *peer = peer_find(FERRY__GREETING__PURPOSE__MEET, node_pick(), 0);
    peer_send(peer, &DISPATCH(REFUSAL, refusal, MESSAGE(Refusal, refusal, .text = "no"))->base);
}

void node_share(void)
{
    struct peer *peer = peer_find(FERRY__GREETING__PURPOSE__TIE, node_pick(), 0);
    Ferry__Part parts[MOST_NODES * NODE_RANKS], *list[COUNT(parts)];
    for (uint32_t rank = 0; rank < COUNT(parts); rank++) {
        list[rank] = &parts[rank];
        parts[rank] = *MESSAGE(Part, part, .rank = rank, .data = BYTES(nodes.count));
    }
    Ferry__Parts *message =
        MESSAGE(Parts, parts, .round = script_below(4), .n_parts = nodes.count * NODE_RANKS, .parts = list);
    peer_send(peer, &DISPATCH(PARTS, parts, message)->base);
}

void node_depart(void)
{
    struct peer *peer = peer_find(FERRY__GREETING__PURPOSE__TIE, node_pick(), 0);
    uint32_t rank = script_below(nodes.count * NODE_RANKS), cause = FAILURE_PEER_ABORTED + script_below(5);
    Ferry__Departures *departures =
        MESSAGE(Departures, departures, .n_ranks = 1, .ranks = &rank, .n_causes = 1, .causes = &cause);
    departures->has_horizon = departures->has_horizon_word = rank % 2 == 1;
    departures->horizon_word = FAILURE_WORD(cause, rank);
    peer_send(peer, &DISPATCH(DEPARTURES, departures, departures)->base);
}
