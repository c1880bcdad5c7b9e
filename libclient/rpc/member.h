/*
 * One rank's membership of a communicator, as its node's daemon knows it: meeting the other ranks, exchanging
 * set-up data with them, and leaving.
 *
 * A *local rank* counts within the node. Regions, the status page's `departed` and member_exchange_local()
 * use local ranks, and all else the communicator's.
 *
 * When a rank of another node is gone, the daemon marks it in STATUS_REMOTE_DEPARTURES. When another node's
 * daemon is lost or silent, or this node's is lost, the error word is set first, to FAILURE_DAEMON_LOST or
 * FAILURE_UNREACHABLE with a rank of that node, and the ranks cut off are then marked as having died.
 *
 * Any thread may make any call, and the first that needs the daemon finds or starts it. In a forked child,
 * the parent's members can only be freed, which then has no effect outside the child.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"
#include "ipc/status_page.h"
#include "nccl.h"

struct member;

/* What ferryctl shows of a rank. Any text may be NULL, and is cut at LIMIT_NAME_BYTES. */
struct member_info {
    const char *backend;
    int device; /* the ordinal, or -1 */
    const char *bus_id;
    const char *name; /* of the communicator */
};

struct member_peer {
    int pid;          /* as the daemon sees it: for messages only */
    uint64_t process; /* random, and equal exactly for ranks of one process */
    const char *host;
    int node;       /* nodes are numbered from 0 in the order of their lowest ranks, alike on all ranks */
    int local_rank; /* how many lower ranks its node has */
};

/* One rank's part in an exchange: at most LIMIT_SHARE_BYTES and LIMIT_FRAME_FDS. */
struct exchange_item {
    const void *data; /* aligned as by malloc() in a result */
    size_t size;
    const int *fds;
    size_t fd_count;
};

/* Every rank's share. Ranks of one process get the same object, so that it holds each descriptor once. */
struct exchange;

/*
 * Makes the id of a new communicator. The daemon then stays for as long as this process lives, and the join
 * fails if the process dies first.
 */
ncclResult_t unique_id_make(ncclUniqueId *id);

/* One that stays in this process, so that the daemon need not listen. */
ncclResult_t unique_id_make_local(ncclUniqueId *id);

/* One that every rank can make, from the value of NCCL_COMM_ID. */
ncclResult_t unique_id_make_fixed(const char *setting, ncclUniqueId *id);

/* Makes a member and its status page, without the daemon. */
ncclResult_t member_new(struct member **member);

/*
 * Has the member's join call `check` every few milliseconds, and fail when that does, having reported why. It
 * must neither wait nor call this layer, but for member_peer().
 */
void member_watch(struct member *member, ncclResult_t (*check)(void *context), void *context);

/*
 * Until member_warning_stop(), the member's join and exchanges print who they are waiting for once 10 s have
 * passed, and only once. `call` must last. A join does so even without this.
 */
void member_warning_start(struct member *member, const char *call);
void member_warning_stop(struct member *member);

/* For that warning: the rank, in this child, of member_child_id()'s leader. It is 0 otherwise. */
void member_set_leader(struct member *member, int rank);

/*
 * Before the join, and at most twice: another id that was made for this communicator, and that no rank will
 * join with. The join fails if its maker dies, and uses it up.
 */
void member_add_spare_id(struct member *member, const ncclUniqueId *id);

/* Returns once all `nranks` have joined. Call it once; after a failure, only free the member. */
ncclResult_t member_join(struct member *member, const ncclUniqueId *id, int rank, int nranks,
                         const struct member_info *info);

/*
 * An all-gather through the daemon, matched by call order. The caller keeps its own descriptors. Fails with
 * ncclRemoteError if a rank is gone. Shares of other nodes come without descriptors. Every node gets every
 * share, so keep them small: across nodes, one may have LIMIT_EXCHANGE_BYTES / nranks bytes at most.
 */
ncclResult_t member_exchange(struct member *member, const struct exchange_item *own, struct exchange **all);

/* The same among this node's ranks, in the same call order. Its result is indexed by local rank. */
ncclResult_t member_exchange_local(struct member *member, const struct exchange_item *own,
                                   struct exchange **all);

/*
 * With these two, a rank learns that another of its node is gone even if the daemon cannot say so. The first
 * gives descriptors, which stay the member's, for its share of an exchange; it sets *count only if it needs
 * any. The second takes the result of that exchange.
 */
enum { LIVENESS_FDS = 2 };
ncclResult_t member_liveness_fds(const struct member *member, int fds[LIVENESS_FDS], size_t *count);
ncclResult_t member_monitor_local_peers(struct member *member, const struct exchange *all);

/* Shows the node's other ranks that this one runs no more operations. To them it has then left. */
void member_finish(struct member *member);

/* Whether the node's ranks have all finished, failed or gone. Those of this process do not count, since the
 * caller's thread may be the one that drives them. If it has several, one rank of each other process will do.
 */
bool member_local_peers_finished(const struct member *member);

/* Its data and descriptors last until exchange_free(), which closes them: dup() any that must live longer. */
const struct exchange_item *exchange_item(const struct exchange *all, int rank);
void exchange_free(struct exchange *all);

/*
 * Makes the member's join or exchange, now or later, fail at once with ncclInvalidUsage. Peers learn nothing
 * until member_free(), which must wait until that call has returned.
 */
void member_cancel(struct member *member);

/* Leaves, telling peers whether by an abort. Only an abort waits, and briefly, for the daemon. */
void member_free(struct member *member, bool aborted);

/* The status page, from member_new() on: a shared mapping of STATUS_PAGE_BYTES. */
struct status_page *member_status(const struct member *member);

/* The same page, which member_free() will now leave mapped. The caller munmap()s it, after member_free(). */
struct status_page *member_take_status(struct member *member);

/* The rest need a successful join. What they return lasts as long as the member. */

const struct member_peer *member_peer(const struct member *member, int rank);
int member_nodes(const struct member *member);
bool member_has_exchanged(const struct member *member);

/* The communicator's id as ferryctl prints it: 16 hex digits, the same on all ranks, and no secret. */
const char *member_comm_id(const struct member *member);

/*
 * The id that all ranks of `parent` get for the same arguments. `leader` is a rank of the parent that will
 * join the child, whose ranks meet at its node. Sends no message.
 */
void member_child_id(const struct member *parent, uint64_t serial, int colour, int leader, ncclUniqueId *id);
