/* Answers ferryctl's queries. A user sees their own jobs, and root sees all. */
#pragma once

#include "daemon/core/comm.h"
#include "daemon/peer/message.h"
#include "daemon/recorder/recorder.h"

const char *report_serve(struct client *client, const Ferry__Query *query);

/* The report on one node's ranks of a communicator. It points into itself, so it must not be copied. */
struct node_report {
    Ferry__CommReport row;
    Ferry__RankReport ranks[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
    struct status_page pages[LIMIT_LOCAL_RANKS];
    uint64_t chains[LIMIT_LOCAL_RANKS][LIMIT_STALL_CHAIN];
};

void node_report_start(struct node_report *node_report, const struct comm *comm, const char *host);
Ferry__RankReport *node_report_add(struct node_report *node_report, uint32_t rank, int pid,
                                   Ferry__RankReport__State state);

/* Fills in the report with this node's ranks. */
void node_report_local(struct node_report *node_report, const struct comm *comm);

/* Emits all of this node's pieces for a query with that purpose, of which its ranks are the last. */
void node_report_emit(const struct comm *comm, Ferry__PeerHello__Purpose purpose, uint32_t age_ms,
                      piece_function *emit, void *context);

/* Sends a client a report with `more` set. */
void report_send_piece(void *viewer, Ferry__CommReport *row);

/* remote_query.c: asks a communicator's other nodes about their ranks. */

/* Sends the viewer this node's report, what is known of other nodes' ranks, their replies, and then the end
 * of the page. */
void remote_query_start(struct client *viewer, const struct comm *comm, const Ferry__Query *query);
bool remote_query_is_running(const struct client *viewer);
void remote_query_forget(struct client *viewer);

/* Replies on an accepted socket. A forming communicator's root also reports the nodes that have joined. */
void remote_query_answer(const struct comm *comm, const Ferry__PeerHello *hello, int socket);
