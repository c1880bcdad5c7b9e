/*
 * The syntax of NCCL_ALGO and NCCL_PROTO, as in "Ring,Tree;allreduce:^Tree": lists of names, each for one
 * collective or, if it comes first, for all the others. A list after ^ names what is not allowed.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/status_page.h"

struct name_list {
    bool excludes;
    bool is_specific; /* it was given for this collective */
    uint64_t names;   /* a bit for each, by its index in the caller's table */
};

struct name_filter {
    struct name_list lists[OPERATION_KIND_COUNT];
};

/*
 * `names` ends with NULL. NULL text allows everything. So does text that is not valid, for which this returns
 * false, with the cause in `failure`.
 */
bool name_filter_parse(const char *text, const char *const *names, struct name_filter *filter, char *failure,
                       size_t size);

static inline bool name_list_allows(const struct name_list *list, unsigned index)
{
    return (list->names >> index & 1) != list->excludes;
}
