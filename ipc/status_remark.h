/*
 * Why a rank's link was closed: a limit of the daemon, or the details of another node's mismatch. It is a
 * text in the rank's status page, written before the error word.
 */
#pragma once

#include <stdbool.h>

#include "ipc/limits.h"
#include "ipc/status_page.h"

enum { STATUS_REMARK_OFFSET = STATUS_PAGE_BYTES / 2 - LIMIT_REASON_BYTES };

static_assert(sizeof(struct status_page) <= STATUS_FAILED_OFFSET &&
                  STATUS_FAILED_OFFSET + LIMIT_RANKS / 8 <= STATUS_REMARK_OFFSET,
              "the remark follows the page's fields and the failed ranks");

/* The first one stays. Its first byte is stored last, so a reader gets all of it or nothing. */
static inline void status_remark_write(struct status_page *page, const char *text)
{
    char *remark = (char *)page + STATUS_REMARK_OFFSET;
    if (!*text || __atomic_load_n(remark, __ATOMIC_RELAXED))
        return;
    for (int at = 1; at < LIMIT_REASON_BYTES - 1 && text[at]; at++)
        remark[at] = text[at];
    __atomic_store_n(remark, *text, __ATOMIC_RELEASE);
}

/* Empty if there is none. */
static inline const char *status_remark(const struct status_page *page)
{
    const char *remark = (const char *)page + STATUS_REMARK_OFFSET;
    return __atomic_load_n(remark, __ATOMIC_ACQUIRE) ? remark : "";
}
