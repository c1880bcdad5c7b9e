/* The text in a status page that details its error word: which daemon limit closed a link, or another node's
 * mismatch. It is written before the error word. */
#pragma once

#include <stdbool.h>

#include "ipc/limits.h"
#include "ipc/status_page.h"

enum { STATUS_DETAIL_OFFSET = STATUS_REMOTE_OFFSET - LIMIT_REASON_BYTES };

static_assert(sizeof(struct status_page) <= STATUS_DETAIL_OFFSET, "the detail follows the page's fields");

/* Only the first text is kept. Its first byte is stored last, so a reader sees all of it or nothing. */
static inline void status_detail_write(struct status_page *page, const char *text)
{
    char *detail = (char *)page + STATUS_DETAIL_OFFSET;
    if (!*text || __atomic_load_n(detail, __ATOMIC_RELAXED))
        return;
    for (int at = 1; at < LIMIT_REASON_BYTES - 1 && text[at]; at++)
        detail[at] = text[at];
    __atomic_store_n(detail, *text, __ATOMIC_RELEASE);
}

/* Empty if there is none. */
static inline const char *status_detail(const struct status_page *page)
{
    const char *detail = (const char *)page + STATUS_DETAIL_OFFSET;
    return __atomic_load_n(detail, __ATOMIC_ACQUIRE) ? detail : "";
}
