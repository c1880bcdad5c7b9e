/*
 * An import is this rank's mapping of a peer's region. It has one reference until the daemon drops it, and
 * one for each user of a window. These functions are called without the registry's lock.
 */
#pragma once

#include "ipc/frame.h"
#include "ipc/protocol.h"
#include "libclient/reg/registry.h"

struct import {
    uint32_t owner; /* a local rank */
    struct region_id id;
    struct mapping *mapping;
    bool holds_suballocation;
    uint64_t start; /* of the region, within its first segment */
    int64_t offset; /* this rank's address of any byte minus the owner's */
    uint64_t epoch; /* of the connection over which it was last requested */
    uint32_t references;
    bool dropped;
    struct import *next; /* in the registry's `dropped` */
};

/* For the service thread. A request comes in pieces: after the last, this maps the region and replies. */
void import_receive(struct registry *registry, const Ferry__Import *request, struct frame_fds *fds);
void import_discard_received(struct registry *registry);
void import_drop(struct registry *registry, const Ferry__RegionName *name);
void imports_drop_stale(struct registry *registry, const Ferry__PruneImports *prune);

/* While drops are paused, import_find_and_ref() still finds a region that its owner has removed since. */
void imports_pause_drops(struct registry *registry);
void imports_resume_drops(struct registry *registry);

/* Returns NULL if there is no such import. */
struct import *import_find_and_ref(struct registry *registry, uint32_t owner, struct region_id id);

/* Takes NULL. */
void import_unref(struct registry *registry, struct import *import);

/* Unmaps them all, whatever references they have. */
void imports_free(struct registry *registry);
