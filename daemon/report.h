/* Answers ferryctl. A user sees their own jobs, and root sees all. */
#pragma once

#include "daemon/comm.h"

const char *report_serve(struct client *client, const Ferry__Query *query);

/* One node's ranks of a communicator. It points into itself. */
struct outline {
    Ferry__CommReport row;
    Ferry__RankReport ranks[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
    struct status_page pages[LIMIT_LOCAL_RANKS];
};

void outline_start(struct outline *outline, const struct comm *comm, const char *host);
Ferry__RankReport *outline_add(struct outline *outline, uint32_t rank, int pid,
                               Ferry__RankReport__State state);

/* Starts it, and adds this node's. */
void outline_own(struct outline *outline, const struct comm *comm);

/* Sends a report that more will follow. */
void report_send_piece(struct client *viewer, Ferry__CommReport *row);
