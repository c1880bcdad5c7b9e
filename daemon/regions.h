/* Registered regions: offering each to its owner's peers, and bringing their answers back. */
#pragma once

#include "daemon/comm.h"

const char *regions_serve_open(struct client *client, uint64_t number, struct frame_fds *fds);
const char *regions_serve_add(struct client *client, const Ferry__Region *message);
const char *regions_serve_remove(struct client *client, const Ferry__RegionName *name);
const char *regions_serve_answer(struct client *client, const Ferry__Link *answer);

/* Frees the member's regions and withdraws the offers to it. Its peers learn of that by the next call. */
void regions_forget(struct member *member);
void regions_note_departure(struct comm *comm, uint32_t rank);

/* Returns whether the row has a region. The report's text is the region's, or is put in `reason`. */
bool region_describe(const struct member *member, uint32_t row, Ferry__BufferReport *report,
                     char reason[LIMIT_REASON_BYTES]);
