/*
 * The rows of a selection table, and their text form, which docs/guide/tuning.md describes:
 *
 *   ferry-tuning 1
 *   # arch  links   ranks  collective  sizes  algorithm  protocol  channels
 *   sm_90   switch  4-8    allreduce   0-64K  oneshot    LL        *
 */
#pragma once

#include "ipc/status_page.h"
#include "libclient/topo/links.h"
#include "nccl.h"

#define TUNING_FILE_MAGIC "ferry-tuning"
#define TUNING_FILE_COLUMNS "arch links ranks collective sizes algorithm protocol channels"

enum { TUNING_FILE_VERSION = 1, TUNING_FILE_MAX_BYTES = 1 << 20, TUNING_NAME_BYTES = 32 };
enum { TUNING_ANY_LINKS = (1 << LINK_KINDS) - 1 };

enum tuning_protocol {
    TUNING_PROTOCOL_ANY,
    TUNING_PROTOCOL_LL,
    TUNING_PROTOCOL_SIMPLE,
    TUNING_PROTOCOL_COPY, /* the copy engines, where they can be used, and otherwise Simple */
    TUNING_PROTOCOLS,
};

extern const char *const tuning_protocol_names[TUNING_PROTOCOLS];

/* Both ends are included. */
struct tuning_range {
    uint64_t first, last;
};

struct tuning_row {
    unsigned line;

    /* The calls that it applies to. */
    char arch[TUNING_NAME_BYTES]; /* a pattern, as for fnmatch(), in lower case */
    uint32_t links;               /* a bit for each link_kind; a file names one or all */
    struct tuning_range ranks;    /* on the node */
    uint32_t collective;          /* an operation_kind, or OPERATION_NONE for any */
    struct tuning_range sizes;    /* of the larger buffer */

    /* What it chooses. Each that is empty or 0 is left to a later row. */
    char algorithm[TUNING_NAME_BYTES]; /* in lower case, and not checked */
    enum tuning_protocol protocol;
    uint32_t channels;
};

/* What the rows are matched against. */
struct selection_key {
    char arch[TUNING_NAME_BYTES];
    enum link_kind links;
    uint32_t ranks;
};

struct tuning_file {
    const char *path; /* the caller's, for messages */
    struct tuning_row *rows;
    size_t count;
};

/* These give ncclInvalidArgument with the line and the cause. `text` is overwritten. */
ncclResult_t tuning_file_read(const char *path, struct tuning_file *file);
ncclResult_t tuning_file_parse(const char *path, char *text, struct tuning_file *file);

void tuning_file_clear(struct tuning_file *file);

/* Writes a row as a line that parses to it, without the line's end. */
void tuning_row_format(const struct tuning_row *row, char *text, size_t size);

/* The others have one algorithm, or run as sends and receives. */
static inline bool collective_is_tunable(uint32_t kind)
{
    return kind == OPERATION_ALL_REDUCE || (kind >= OPERATION_REDUCE && kind <= OPERATION_ALL_TO_ALL);
}

static inline bool collective_only_copies(uint32_t kind)
{
    return kind >= OPERATION_ALL_GATHER && kind <= OPERATION_ALL_TO_ALL;
}

/* Ignores case, and the _ or - that may join the words of `typed`. */
bool names_match(const char *typed, const char *known);

/* By a name such as "AllReduce" or "all_reduce". OPERATION_NONE if there is none. */
uint32_t collective_find(const char *name);
