/* Parses NCCL_ALGO and NCCL_PROTO. */
#include "libclient/algo/name_filter.h"

#include <stdio.h>
#include <string.h>

#include "ipc/limits.h"
#include "libclient/algo/tuning_file.h"

#define BLANKS " \t"

static void filter_fill(struct name_filter *filter, struct name_list list)
{
    for (int kind = 0; kind < OPERATION_KIND_COUNT; kind++)
        filter->lists[kind] = list;
}

static bool list_parse(char *text, const char *const *names, struct name_list *list, char *failure,
                       size_t size)
{
    text += strspn(text, BLANKS);
    *list = (struct name_list){.excludes = *text == '^'};
    text += list->excludes;
    for (const char *word; (word = strsep(&text, "," BLANKS));) {
        unsigned index = 0;
        if (!*word)
            continue;
        while (names[index] && !names_match(word, names[index]))
            index++;
        if (!names[index]) {
            size_t used = (size_t)snprintf(failure, size, "\"%.32s\" is none of", word);
            for (index = 0; names[index] && used < size; index++)
                used +=
                    (size_t)snprintf(failure + used, size - used, "%s %s", index ? "," : "", names[index]);
            return false;
        }
        list->names |= 1ull << index;
    }
    if (!list->names)
        snprintf(failure, size, "it has an empty list");
    return list->names;
}

static bool entry_parse(char *entry, bool is_first, const char *const *names, struct name_filter *filter,
                        char *failure, size_t size)
{
    char *colon = strchr(entry, ':');
    struct name_list list;

    if (!list_parse(colon ? colon + 1 : entry, names, &list, failure, size))
        return false;
    if (!colon) {
        filter_fill(filter, list);
        if (!is_first)
            snprintf(failure, size, "each list but the first needs a collective, as in allreduce:%s",
                     names[0]);
        return is_first;
    }
    while (colon > entry && strchr(BLANKS, colon[-1]))
        colon--;
    *colon = '\0';
    uint32_t kind = collective_find(entry);
    if (kind == OPERATION_NONE) {
        snprintf(failure, size, "\"%.32s\" is not a collective, such as allreduce", entry);
        return false;
    }
    list.is_specific = true;
    filter->lists[kind] = list;
    return true;
}

bool name_filter_parse(const char *text, const char *const *names, struct name_filter *filter, char *failure,
                       size_t size)
{
    char copy[LIMIT_SETTING_BYTES], *rest = copy;
    bool is_first = true, valid = (size_t)snprintf(copy, sizeof copy, "%s", text ? text : "") < sizeof copy;

    if (!valid)
        snprintf(failure, size, "it is longer than %zu bytes", sizeof copy - 1);
    filter_fill(filter, (struct name_list){.excludes = true});
    for (char *entry; valid && (entry = strsep(&rest, ";"));) {
        entry += strspn(entry, BLANKS);
        if (!*entry)
            continue;
        valid = entry_parse(entry, is_first, names, filter, failure, size);
        is_first = false;
    }
    if (!valid)
        filter_fill(filter, (struct name_list){.excludes = true});
    return valid;
}
