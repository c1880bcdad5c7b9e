/* This rank's mappings of its peers' regions. The daemon's offer holds one, and so may a window. */
#pragma once

#include "libclient/reg/state.h"
#include "libclient/rpc/regions.h"

struct import {
    int owner;
    struct region_id id;
    struct mapping *mapping;
    bool has_slot;
    uint64_t offset; /* of the region in its first segment */
    int64_t shift;   /* this rank's address of any byte minus the owner's */
    uint32_t holds;
    struct import *next; /* among the dropped */
};

/* All of these are called without the lock. */

/* The handlers `import` and `drop` of struct region_handlers. */
void import_open(void *context, const struct region_import *region, struct import_answer *answer);
void import_drop(void *context, int owner, struct region_id id, void *mapping);

/* Between these two, an import can be claimed even if its owner has withdrawn the region since the first. */
void imports_begin_claims(struct registry *registry);
void imports_end_claims(struct registry *registry);

/* Holds an import. NULL if there is none such. */
struct import *import_claim(struct registry *registry, int owner, struct region_id id);

/* Takes NULL. */
void import_release(struct registry *registry, struct import *import);

/* Unmaps them all, whatever holds them. */
void imports_free(struct registry *registry);
