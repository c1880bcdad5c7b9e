/*
 * A stream's wait cannot poll the error word, so a thread does that for it. The thread finds out when such a
 * wait cannot end, shows long ones to the daemon, and releases them after a failure. It makes no driver call.
 */
#pragma once

#include "kernels/flag_page.h"
#include "kernels/wait_status.h"
#include "nccl.h"

/* Its owner sets the first four. */
struct stream_watch {
    struct status_page *status;
    struct rank_flags *flags; /* the flag page, as the host addresses it */
    uint32_t rank, ranks;

    bool is_listed, has_spoiled;
    _Atomic bool must_fault; /* a failed wait has not been acknowledged within FERRY_ERROR_GRACE */
    struct wait_status shown;
    int64_t polled, failed_since; /* in milliseconds */
    struct stream_watch *next;
};

/* Call it before enqueueing a wait. Once it has succeeded, it costs one load. */
ncclResult_t stream_watch_add(struct stream_watch *watch);

/* The thread does not use it on return. It need not have been added. */
void stream_watch_remove(struct stream_watch *watch);

/* Makes the thread look now. */
void stream_watch_wake(void);
