/* Resolves the selection table for a node, and looks calls up in it. */
#include "libclient/algo/select.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/names.h"
#include "kernels/reduction.h"
#include "libclient/algo/name_filter.h"
#include "libclient/algo/planner.h"
#include "libclient/runtime/error.h"

enum { NO_ALGORITHM = UINT8_MAX, MAX_NAMES = 64 };

/* As in nccl-tests, a size is that of the larger buffer. */
static uint32_t blocks_in_size(uint32_t kind, uint32_t ranks)
{
    return kind == OPERATION_ALL_REDUCE || kind == OPERATION_REDUCE || kind == OPERATION_BROADCAST ? 1
                                                                                                   : ranks;
}

static uint8_t algorithm_find(uint32_t kind, const char *name)
{
    for (uint8_t index = 0; algorithms[index]; index++)
        if ((kind == OPERATION_NONE ? collective_is_tunable(algorithms[index]->kind)
                                    : algorithms[index]->kind == kind) &&
            names_match(name, algorithms[index]->name))
            return index;
    return NO_ALGORITHM;
}

/* False if it supports no call at all among so many ranks. */
static bool algorithm_suits(const struct algorithm *algorithm, uint32_t ranks)
{
    struct signature plain = {
        .count = 1, .kind = (uint8_t)algorithm->kind, .type = ncclFloat32, .op = REDUCE_SUM};
    return !algorithm->supports || algorithm->supports(&plain, ranks);
}

__attribute__((format(printf, 2, 3))) static void note_add(char note[SELECTION_NOTE_BYTES],
                                                           const char *format, ...)
{
    size_t used = strlen(note);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(note + used, SELECTION_NOTE_BYTES - used, format, arguments);
    va_end(arguments);
}

ncclResult_t selection_check_file(const struct tuning_file *file)
{
    for (const struct tuning_row *row = file->rows; row < file->rows + file->count; row++) {
        uint8_t found = algorithm_find(row->collective, row->algorithm);
        const char *collective = row->collective ? operation_name(row->collective) : "Ferry";
        char known[SELECTION_NOTE_BYTES] = "";

        if (found != NO_ALGORITHM && row->collective && row->protocol == TUNING_PROTOCOL_LL &&
            !algorithms[found]->has_ll)
            return error_set(ncclInvalidArgument,
                             "%s:%u: the %s algorithm of %s has no LL protocol; use Simple", file->path,
                             row->line, algorithms[found]->name, collective);
        if (row->protocol == TUNING_PROTOCOL_COPY && row->collective &&
            !collective_only_copies(row->collective))
            return error_set(ncclInvalidArgument,
                             "%s:%u: the copy engines cannot reduce, so %s has no Copy protocol", file->path,
                             row->line, collective);
        if (found != NO_ALGORITHM || !row->algorithm[0])
            continue;
        for (uint8_t index = 0; algorithms[index]; index++)
            if (algorithm_find(row->collective, algorithms[index]->name) == index)
                note_add(known, "%s, ", algorithms[index]->name);
        return error_set(ncclInvalidArgument, "%s:%u: %s has no algorithm \"%s\"; use %sor *", file->path,
                         row->line, collective, row->algorithm, known);
    }
    return ncclSuccess;
}

/* Rows. */

/*
 * Fills in what `range` still lacks from the rows that hold `size`, and ends it where that could change.
 * Returns the line of the row that gave the algorithm, or 0.
 */
static unsigned rows_apply(const struct tuning_row *rows, size_t count, const struct selection_key *key,
                           uint32_t kind, uint64_t size, struct selection_range *range)
{
    unsigned line = 0;

    for (const struct tuning_row *row = rows; row < rows + count; row++) {
        if ((row->collective && row->collective != kind) || !(row->links >> key->links & 1) ||
            key->ranks < row->ranks.first || key->ranks > row->ranks.last || size > row->sizes.last ||
            fnmatch(row->arch, key->arch, 0) != 0)
            continue;
        range->last = MIN(range->last, size < row->sizes.first ? row->sizes.first - 1 : row->sizes.last);
        if (size < row->sizes.first)
            continue;
        uint8_t named = algorithm_find(kind, row->algorithm);
        if (range->algorithm == NO_ALGORITHM && named != NO_ALGORITHM &&
            algorithm_suits(algorithms[named], key->ranks)) {
            range->algorithm = named;
            line = row->line;
        }
        range->protocol = range->protocol ? range->protocol : (uint8_t)row->protocol;
        range->channels = range->channels ? range->channels : (uint16_t)row->channels;
    }
    return line;
}

/* Only the first default row that holds a size counts, whatever it leaves open. */
static struct selection_range default_range(const struct selection_key *key, uint32_t kind, uint64_t size)
{
    struct selection_range range = {.last = UINT64_MAX, .algorithm = NO_ALGORITHM};

    for (size_t index = 0; index < default_row_count && range.algorithm == NO_ALGORITHM; index++)
        rows_apply(&default_rows[index], 1, key, kind, size, &range);
    return range;
}

/* NCCL_ALGO and NCCL_PROTO. */

struct selection_filters {
    const char *names[MAX_NAMES]; /* Ferry's algorithms, then those that only NCCL has */
    unsigned own_names;
    struct name_filter algorithms, protocols;
};

enum { NAME_LL, NAME_SIMPLE };

static unsigned name_index(const struct selection_filters *filters, const char *name)
{
    unsigned index = 0;
    while (filters->names[index] && strcmp(filters->names[index], name) != 0)
        index++;
    return index;
}

static void filters_parse(const struct selection_overrides *overrides, struct selection_filters *filters,
                          struct selection_notes *notes)
{
    static const char *const nccl_only[] = {"Tree", "CollNet",  "CollNetChain", "CollNetDirect",
                                            "NVLS", "NVLSTree", "PAT"};
    static const char *const protocols[] = {[NAME_LL] = "LL", [NAME_SIMPLE] = "Simple", "LL128", NULL};
    char failure[SELECTION_NOTE_BYTES / 2];

    *filters = (struct selection_filters){0};
    for (const struct algorithm *const *algorithm = algorithms; *algorithm; algorithm++)
        if (name_index(filters, (*algorithm)->name) == filters->own_names)
            filters->names[filters->own_names++] = (*algorithm)->name;
    memcpy((void *)(filters->names + filters->own_names), (const void *)nccl_only, sizeof nccl_only);

    if (!name_filter_parse(overrides->algorithms, filters->names, &filters->algorithms, failure,
                           sizeof failure))
        note_add(notes->algorithms, "NCCL_ALGO=%.100s is ignored: %s", overrides->algorithms, failure);
    if (!name_filter_parse(overrides->protocols, protocols, &filters->protocols, failure, sizeof failure))
        note_add(notes->protocols, "NCCL_PROTO=%.100s is ignored: %s", overrides->protocols, failure);
}

/* The table's choice stands in for an algorithm that only NCCL has. So "Ring,Tree" forces no ring. */
static bool list_names_nccl_only(const struct selection_filters *filters, uint32_t kind)
{
    const struct name_list *list = &filters->algorithms.lists[kind];
    return !list->excludes && list->names >> filters->own_names;
}

static bool filters_allow(const struct selection_filters *filters, const struct algorithm *algorithm)
{
    return name_list_allows(&filters->algorithms.lists[algorithm->kind],
                            name_index(filters, algorithm->name));
}

/* In bytes moved. */
static double cost_at(const struct algorithm *algorithm, uint32_t ranks, uint64_t size)
{
    const double exchange_bytes = 256 << 10;
    struct algorithm_cost cost = algorithm->cost(&(struct team){.size = ranks});
    double block =
        (double)size / (algorithm->cut == BLOCKS_OF_COUNT ? blocks_in_size(algorithm->kind, ranks) : ranks);

    return cost.exchanges * exchange_bytes + cost.moved * block;
}

double select_cost(const struct algorithm *algorithm, uint32_t ranks, const struct signature *signature)
{
    return cost_at(algorithm, ranks, signature_bytes(signature) * blocks_in_size(signature->kind, ranks));
}

/* The allowed algorithm that costs least at `size`, if possible one that keeps the order of sums. */
static uint8_t cheapest_allowed(const struct selection_filters *filters, uint32_t kind, uint32_t ranks,
                                uint64_t size)
{
    uint8_t best = NO_ALGORITHM;
    double least_cost = 0;

    for (uint8_t index = 0; algorithms[index]; index++) {
        const struct algorithm *algorithm = algorithms[index];
        if (algorithm->kind != kind || !algorithm_suits(algorithm, ranks) ||
            !filters_allow(filters, algorithm))
            continue;
        double total = cost_at(algorithm, ranks, size);
        if (best == NO_ALGORITHM || algorithm->reorders < algorithms[best]->reorders ||
            (algorithm->reorders == algorithms[best]->reorders && total < least_cost)) {
            best = index;
            least_cost = total;
        }
    }
    return best;
}

/* Returns whether it changed the algorithm. `usual` is the default one. */
static bool filters_apply(const struct selection_filters *filters, uint32_t kind, uint32_t ranks,
                          uint8_t usual, struct selection_range *range)
{
    const struct name_list *protocols = &filters->protocols.lists[kind];

    if (name_list_allows(protocols, NAME_LL) != name_list_allows(protocols, NAME_SIMPLE))
        range->protocol = name_list_allows(protocols, NAME_LL) ? TUNING_PROTOCOL_LL : TUNING_PROTOCOL_SIMPLE;
    if (list_names_nccl_only(filters, kind) || filters_allow(filters, algorithms[range->algorithm]))
        return false;
    uint8_t allowed = filters_allow(filters, algorithms[usual])
                          ? usual
                          : cheapest_allowed(filters, kind, ranks, range->last);
    if (allowed != NO_ALGORITHM)
        range->algorithm = allowed;
    return allowed != NO_ALGORITHM;
}

/* NCCL's own lists for all collectives do not reach these three, so one that fails to is no news. */
static bool list_is_meant_for(const struct name_list *list, uint32_t kind)
{
    return list->is_specific ||
           (kind != OPERATION_GATHER && kind != OPERATION_SCATTER && kind != OPERATION_ALL_TO_ALL);
}

static void filters_note(const struct selection_filters *filters, const struct selection_overrides *overrides,
                         uint32_t ranks, struct selection_notes *notes)
{
    char lacking[SELECTION_NOTE_BYTES] = "", without_protocol[SELECTION_NOTE_BYTES] = "";
    bool only_ll = false;

    for (uint32_t kind = 0; kind < OPERATION_KIND_COUNT; kind++) {
        const struct name_list *protocols = &filters->protocols.lists[kind];
        if (!collective_is_tunable(kind))
            continue;
        notes->demands_choice |=
            !filters->algorithms.lists[kind].excludes || !name_list_allows(protocols, NAME_SIMPLE);
        if (list_is_meant_for(&filters->algorithms.lists[kind], kind) &&
            (list_names_nccl_only(filters, kind) ||
             cheapest_allowed(filters, kind, ranks, 0) == NO_ALGORITHM))
            note_add(lacking, "%s%s", *lacking ? ", " : "", operation_name(kind));
        if (name_list_allows(protocols, NAME_SIMPLE) || !list_is_meant_for(protocols, kind))
            continue;
        if (name_list_allows(protocols, NAME_LL))
            only_ll = true;
        else
            note_add(without_protocol, "%s%s", *without_protocol ? ", " : "", operation_name(kind));
    }
    if (*lacking)
        note_add(notes->algorithms,
                 "NCCL_ALGO=%.100s asks for what Ferry lacks for %s, so it makes its own choice there",
                 overrides->algorithms, lacking);
    if (*without_protocol)
        note_add(notes->protocols,
                 "NCCL_PROTO=%.100s allows neither LL nor Simple for %s, so Ferry makes its own choice there",
                 overrides->protocols, without_protocol);
    else if (only_ll)
        note_add(notes->protocols,
                 "NCCL_PROTO=%.100s holds only for calls that fit the LL buffers; larger ones use Simple",
                 overrides->protocols);
}

static bool list_restricts(const struct name_list *list)
{
    return !list->excludes || list->names;
}

/* The selection. */

static bool ranges_choose_alike(const struct selection_range *one, const struct selection_range *other)
{
    return one->algorithm == other->algorithm && one->substitute == other->substitute &&
           one->protocol == other->protocol && one->channels == other->channels;
}

static struct selection_range range_resolve(const struct selection_key *key,
                                            const struct selection_overrides *overrides,
                                            const struct selection_filters *filters, uint32_t kind,
                                            uint64_t size, struct selection_notes *notes)
{
    struct selection_range usual = default_range(key, kind, size),
                           range = {usual.last, .algorithm = NO_ALGORITHM};
    const struct tuning_file *file = overrides->file;
    unsigned line = file ? rows_apply(file->rows, file->count, key, kind, size, &range) : 0;

    range.algorithm = range.algorithm == NO_ALGORITHM ? usual.algorithm : range.algorithm;
    range.protocol = overrides->has_ll_limit && range.protocol != TUNING_PROTOCOL_COPY ? TUNING_PROTOCOL_ANY
                     : range.protocol                                                  ? range.protocol
                                                                                       : usual.protocol;
    range.channels = range.channels ? range.channels : usual.channels;
    bool filtered = filters_apply(filters, kind, key->ranks, usual.algorithm, &range);
    const struct algorithm *algorithm = algorithms[range.algorithm];
    range.substitute = algorithm->supports ? usual.algorithm : range.algorithm;
    if (range.protocol == TUNING_PROTOCOL_COPY ? !collective_only_copies(kind)
                                               : !algorithm->has_ll && !algorithm->supports)
        range.protocol = TUNING_PROTOCOL_SIMPLE;

    /* Two operands give the same sum in either order. */
    if (algorithm->reorders && key->ranks > 2 && !notes->order[0]) {
        if (filtered || !file)
            note_add(notes->order, "NCCL_ALGO");
        else
            note_add(notes->order, "%.200s:%u", file->path, line);
        note_add(notes->order,
                 " selects the %s algorithm for %s, which does not add in rank order, so the last bits of a "
                 "result may "
                 "depend on its size and position. Narrow floats and scaled sums keep the default algorithm",
                 algorithm->name, operation_name(kind));
    }
    return range;
}

ncclResult_t selection_resolve(const struct selection_key *key, const struct selection_overrides *overrides,
                               struct selection *selection, struct selection_notes *notes)
{
    struct selection made = {.key = *key};
    struct selection_filters filters;

    *notes = (struct selection_notes){0};
    if (overrides->file)
        TRY(selection_check_file(overrides->file));
    filters_parse(overrides, &filters, notes);
    filters_note(&filters, overrides, key->ranks, notes);
    for (uint32_t kind = 0; kind < OPERATION_KIND_COUNT; kind++) {
        made.starts[kind] = made.count;
        if (list_restricts(&filters.algorithms.lists[kind]) || list_restricts(&filters.protocols.lists[kind]))
            made.filtered |= 1u << kind;
        for (uint64_t size = 0; collective_is_tunable(kind);) {
            struct selection_range range = range_resolve(key, overrides, &filters, kind, size, notes);
            if (size > 0 && ranges_choose_alike(&range, &made.ranges[made.count - 1]))
                made.count--;
            if (made.count == SELECTION_MAX_RANGES)
                return error_set(ncclInvalidArgument,
                                 "%s divides this node's calls into more than %d ranges of sizes",
                                 overrides->file ? overrides->file->path : "the table", SELECTION_MAX_RANGES);
            made.ranges[made.count++] = range;
            if (range.last == UINT64_MAX)
                break;
            size = range.last + 1;
        }
    }
    *selection = made;
    return ncclSuccess;
}

void selection_default(bool is_gpu, uint32_t ranks, struct selection *selection)
{
    struct selection_key key = {.links = LINK_MEMORY, .ranks = ranks};
    struct selection_notes notes;

    snprintf(key.arch, sizeof key.arch, is_gpu ? "gpu" : "cpu");
    (void)selection_resolve(&key, &(struct selection_overrides){0}, selection, &notes);
}

uint64_t selection_hash(const struct selection *selection)
{
    uint64_t hash = 0;

    for (const struct selection_range *range = selection->ranges;
         range < selection->ranges + selection->count; range++) {
        const char *name = algorithms[range->algorithm]->name,
                   *substitute = algorithms[range->substitute]->name;
        hash = hash_bytes(hash_bytes(hash, name, strlen(name) + 1), substitute, strlen(substitute) + 1);
        hash = hash_word(hash_word(hash, range->last), (uint64_t)range->protocol << 16 | range->channels);
    }
    return hash;
}

void selection_log(const struct selection *selection)
{
    const struct selection_key *key = &selection->key;
    struct tuning_row row = {.links = 1u << key->links, .ranks = {key->ranks, key->ranks}};
    char text[256];

    snprintf(row.arch, sizeof row.arch, "%s", key->arch);
    for (const struct selection_range *range = selection->ranges;
         log_enabled(LOG_TUNING) && range < selection->ranges + selection->count; range++) {
        row.collective = algorithms[range->algorithm]->kind;
        row.sizes = (struct tuning_range){row.sizes.last == UINT64_MAX ? 0 : row.sizes.last, range->last};
        snprintf(row.algorithm, sizeof row.algorithm, "%s", algorithms[range->algorithm]->name);
        row.protocol = algorithms[range->algorithm]->has_ll || range->protocol == TUNING_PROTOCOL_COPY
                           ? range->protocol
                           : TUNING_PROTOCOL_SIMPLE;
        row.channels = range->channels;
        tuning_row_format(&row, text, sizeof text);
        log_info(LOG_TUNING, "%s", text);
    }
}

struct choice select_choice(const struct planner *planner, const struct signature *signature)
{
    uint32_t kind = signature->kind, ranks = planner->layout.ranks;
    uint64_t bytes = signature_bytes(signature);
    struct choice choice = {.algorithm =
                                kind == OPERATION_ALL_REDUCE_BIAS ? &all_reduce_bias : &send_receive};
    enum tuning_protocol protocol = TUNING_PROTOCOL_ANY;

    if (collective_is_tunable(kind)) {
        const struct selection_range *range = &planner->selection.ranges[planner->selection.starts[kind]];
        while (bytes * blocks_in_size(kind, ranks) > range->last)
            range++;
        choice = (struct choice){algorithms[range->algorithm], .max_channels = range->channels};
        protocol = range->protocol;
        if (choice.algorithm->supports && !choice.algorithm->supports(signature, ranks))
            choice.algorithm = algorithms[range->substitute];
    }
    /* Programs may rely on the other ranks running ahead of the root, which they can only with one shot. */
    if (kind == OPERATION_REDUCE && bytes <= planner->tuning.root_ahead_bytes)
        choice.algorithm = &reduce_oneshot;

    uint64_t to_each_peer = choice.algorithm->cut == BLOCKS_SLICES ? 2 * bytes / ranks : bytes;
    choice.ll = protocol ? protocol == TUNING_PROTOCOL_LL : to_each_peer <= planner->tuning.ll_message_bytes;
    choice.copies = protocol == TUNING_PROTOCOL_COPY;
    return choice;
}

struct choice select_for_call(uint32_t kind, uint8_t selected)
{
    const struct algorithm *const *algorithm = algorithms;

    for (uint32_t skipped = 0; *algorithm; algorithm++)
        if ((*algorithm)->kind == kind && ++skipped == selected >> 1)
            break;
    return (struct choice){*algorithm, .ll = selected & 1};
}
