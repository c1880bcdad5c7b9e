/* Registered regions: asks the owner's local peers to import each, and returns their results to the owner. */
#pragma once

#include "daemon/core/comm.h"

const char *regions_serve_enable(struct client *client, uint64_t member_id, struct frame_fds *fds);
const char *regions_serve_add(struct client *client, const Ferry__Region *message);
const char *regions_serve_remove(struct client *client, const Ferry__RegionName *name);
const char *regions_serve_import_result(struct client *client, const Ferry__ImportResult *result);

/* Frees the rank's regions and cancels its pending imports. regions_note_departure() then tells its peers. */
void regions_forget(struct local_rank *local_rank);
void regions_note_departure(struct comm *comm, uint32_t index);

/* Returns false if the row is empty. The report points into the region, or into `reason`. */
bool region_describe(const struct local_rank *local_rank, uint32_t row, Ferry__BufferReport *report,
                     char reason[LIMIT_REASON_BYTES]);
