/*
 * Sends each segment to a daemon once, however many regions, network keys and communicators use it. Every
 * function needs the session's lock.
 */
#pragma once

#include "libclient/memory/segment_export.h"
#include "libclient/rpc/member.h"

/* Runs with no lock held. `out` arrives with no descriptor or handle. The caller closes the descriptor. */
typedef ncclResult_t segment_exporter(void *context, size_t index, struct segment_export *out);

/* Takes a reference to every segment, or to none. Dropping the last has the daemon release a segment. */
ncclResult_t exports_ref(const struct segment_info *segments, size_t count);
void exports_unref(const struct segment_info *segments, size_t count);

/*
 * Exports those referenced segments that the daemon lacks, and returns with a connection to a daemon that has
 * been sent them all. Releases the lock meanwhile. `keep` keeps the descriptors open, for exports_announce().
 */
ncclResult_t exports_send(const struct member *member, const struct segment_info *segments, size_t count,
                          segment_exporter *exporter, void *context, bool keep);

/* Sends a new daemon segments that were exported with `keep`. */
bool exports_announce(const struct member *member, const struct segment_info *segments, size_t count);
