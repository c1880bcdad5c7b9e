/*
 * A *member* is one rank of a communicator as its node's daemon knows it. This is Ferry's counterpart of
 * NCCL's bootstrap: joining the other ranks, all-gathering set-up data, and leaving.
 *
 * A *local rank* counts within the node. Regions, the status page's `departed` and member_allgather_local()
 * use local ranks; everything else uses ranks of the communicator.
 *
 * The daemon marks departed ranks of other nodes in STATUS_REMOTE_DEPARTURES. If a daemon is lost or times
 * out, the error word is set first, to FAILURE_DAEMON_LOST or FAILURE_UNREACHABLE with a rank of that node.
 * The unreachable ranks are then marked as dead.
 *
 * All calls are thread-safe, and the first that needs the daemon finds or starts it. A forked child may only
 * free its parent's members, which has no effect outside the child.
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
    int node; /* nodes are numbered from 0 in the order of their lowest ranks, alike on all ranks */
    int local_rank;
};

/* One rank's contribution to an all-gather: at most LIMIT_ALLGATHER_ITEM_BYTES and LIMIT_FRAME_FDS. */
struct allgather_item {
    const void *data; /* aligned as by malloc() in a result */
    size_t size;
    const int *fds;
    size_t fd_count;
};

/* All ranks' items. Ranks of one process share the object, so each descriptor is open only once. */
struct allgather;

/* Makes the id of a new communicator. The daemon then runs for as long as this process does. If this process
 * dies before all ranks have joined, the join fails. */
ncclResult_t unique_id_make(ncclUniqueId *id);

/* Makes an id for use within this process, for which the daemon opens no listening port. */
ncclResult_t unique_id_make_local(ncclUniqueId *id);

/* Makes an id from the value of NCCL_COMM_ID. Every rank gets the same one. */
ncclResult_t unique_id_make_fixed(const char *setting, ncclUniqueId *id);

/* Makes a member and its status page, without the daemon. */
ncclResult_t member_new(struct member **member);

/* Makes member_join() call `check` periodically, and fail with its error. `check` must not block, and may
 * call nothing in this folder except member_peer(). */
void member_watch(struct member *member, ncclResult_t (*check)(void *context), void *context);

/* Until member_warning_stop(), print once which ranks a join or an all-gather is still waiting for after 10
 * s. `call` must stay valid. member_join() enables the warning by itself. */
void member_warning_start(struct member *member, const char *call);
void member_warning_stop(struct member *member);

/* Sets the child rank of member_child_id()'s leader, for that warning. The default is 0. */
void member_set_leader(struct member *member, int rank);

/* Adds an unused id of this communicator, as ncclCommInitRankScalable() has. The join releases it, and fails
 * if the process that made it dies. Call this at most twice, before member_join(). */
void member_add_spare_id(struct member *member, const ncclUniqueId *id);

/* Returns once all `nranks` have joined. Call it once; after a failure, only free the member. */
ncclResult_t member_join(struct member *member, const ncclUniqueId *id, int rank, int nranks,
                         const struct member_info *info);

/*
 * An all-gather through the daemon, matched by call order. The caller keeps its own descriptors, and items
 * from other nodes arrive without any. Fails with ncclRemoteError if a rank has departed. Across nodes an
 * item may have at most limit_allgather_item_bytes().
 */
ncclResult_t member_allgather(struct member *member, const struct allgather_item *own,
                              struct allgather **all);

/* The same among this node's ranks, in the same call order. Its result is indexed by local rank. */
ncclResult_t member_allgather_local(struct member *member, const struct allgather_item *own,
                                    struct allgather **all);

/*
 * Set up liveness.c, which detects a local peer's exit without the daemon. The first gives descriptors to
 * send in an all-gather; the member keeps them, and *count is untouched if there are none. The second takes
 * the result of that all-gather.
 */
enum { LIVENESS_FDS = 2 };
ncclResult_t member_liveness_fds(const struct member *member, int fds[LIVENESS_FDS], size_t *count);
ncclResult_t member_monitor_local_peers(struct member *member, const struct allgather *all);

/* Tells local peers that this rank will run no more operations. They treat it as having left. */
void member_finish(struct member *member);

/* Whether all local peers have finished, failed or departed. Ranks of this process are ignored, since the
 * calling thread may be the one that drives them. */
bool member_local_peers_finished(const struct member *member);

/* The item's data and descriptors are valid until allgather_free(). Use dup() to keep a descriptor. */
const struct allgather_item *allgather_item(const struct allgather *all, int rank);
void allgather_free(struct allgather *all);

/* Makes the member's current and future joins and all-gathers fail with ncclInvalidUsage. Peers are not told
 * until member_free(), which may be called only after the cancelled call has returned. */
void member_cancel(struct member *member);

/* Leaves the communicator, and tells peers if it was aborted. Only an abort waits, and briefly. */
void member_free(struct member *member, bool aborted);

/* The status page, from member_new() on: a shared mapping of STATUS_PAGE_BYTES. */
struct status_page *member_status(const struct member *member);

/* Takes ownership of the status page. The caller munmap()s it after member_free(). */
struct status_page *member_take_status(struct member *member);

/* The rest need a successful join. What they return lasts as long as the member. */

const struct member_peer *member_peer(const struct member *member, int rank);
int member_nodes(const struct member *member);
bool member_has_allgathered(const struct member *member);

/* The communicator's id as ferryctl prints it: 16 hex digits, the same on all ranks, and no secret. */
const char *member_comm_id(const struct member *member);

/* Derives a child communicator's id, without any message. All ranks of `parent` get the same id for the same
 * arguments. `leader` is a parent rank that will join the child; its node's daemon is the bootstrap root. */
void member_child_id(const struct member *parent, uint64_t serial, int colour, int leader, ncclUniqueId *id);
