/*
 * Chooses how a call runs within a node. All ranks must get the same answer.
 *
 * At init, the rows of a tuning file, the default rows, NCCL_ALGO and NCCL_PROTO are resolved for the node
 * into a *selection*: for each collective, a few ranges of sizes with a choice each.
 */
#pragma once

#include "libclient/algo/algorithm.h"
#include "libclient/algo/tuning_file.h"

enum { SELECTION_MAX_RANGES = 256, SELECTION_NOTE_BYTES = 512 };

struct planner;

struct selection_range {
    uint64_t last;      /* size; the range before it gives the first */
    uint8_t algorithm;  /* an index into algorithms[] */
    uint8_t substitute; /* the default one, for calls that `algorithm` does not support */
    uint8_t protocol;   /* enum tuning_protocol */
    uint16_t channels;  /* at most; 0 for all */
};

struct selection {
    struct selection_key key;
    uint16_t starts[OPERATION_KIND_COUNT], count; /* in `ranges`. A collective's last ends at UINT64_MAX. */
    uint16_t filtered; /* a bit for each collective for which NCCL_ALGO or NCCL_PROTO has a list */
    struct selection_range ranges[SELECTION_MAX_RANGES];
};

/* Each may be NULL or false. */
struct selection_overrides {
    const struct tuning_file *file;
    const char *algorithms, *protocols; /* NCCL_ALGO and NCCL_PROTO */
    bool has_ll_limit;                  /* FERRY_PACKET_BYTES, which then replaces the rows' protocols */
};

/* What the user should be told once. Each is empty, or a sentence. */
struct selection_notes {
    char algorithms[SELECTION_NOTE_BYTES],
        protocols[SELECTION_NOTE_BYTES]; /* where the setting has no effect */
    char order[SELECTION_NOTE_BYTES];    /* that an override changes the order of summation */
    bool demands_choice; /* a setting asks for a certain algorithm, or does not allow Simple */
};

/* Fails, with ncclInvalidArgument, only for something in the file. */
ncclResult_t selection_resolve(const struct selection_key *key, const struct selection_overrides *overrides,
                               struct selection *selection, struct selection_notes *notes);

/* For ranks that share a GPU, or have none. */
void selection_default(bool is_gpu, uint32_t ranks, struct selection *selection);

/* Checks the names of the algorithms in all of a file's rows. */
ncclResult_t selection_check_file(const struct tuning_file *file);

/* Equal on ranks that make the same choices. */
uint64_t selection_hash(const struct selection *selection);

/* Logs the ranges as the rows of a tuning file. */
void selection_log(const struct selection *selection);

struct choice {
    const struct algorithm *algorithm;
    bool ll;               /* if the algorithm has that protocol, and the data fit the LL buffers */
    bool copies;           /* on the copy engines, if the communicator can use them */
    uint32_t max_channels; /* 0 for as many as the communicator has */
};

/* For a collective of several ranks, or a transfer between two. */
struct choice select_choice(const struct planner *planner, const struct signature *signature);

/* A work's `selected` counts the algorithms of its collective from 1, above a bit for LL. */
enum { SELECTED_FIRST = 2 };

/* What such a `selected` stands for. Its algorithm is NULL past the last. */
struct choice select_for_call(uint32_t kind, uint8_t selected);

/* Ranks the algorithms where the table does not. */
double select_cost(const struct algorithm *algorithm, uint32_t ranks, const struct signature *signature);

/* default_rows.c */
extern const struct tuning_row default_rows[];
extern const size_t default_row_count;
