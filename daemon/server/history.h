/* Keeps what is known of each job in a file, for `ferryctl history` and `ferryctl trace`. */
#pragma once

#include "daemon/core/comm.h"
#include "ipc/location.h"
#include "proto/history.pb-c.h"

/* history.c. They do nothing until history_start(). */

void history_start(const struct location *location);

/* Whether a job has ended, and that is not on the disk yet. */
bool history_is_ending(void);

/* Writes what has changed, and waits briefly for the disk. */
void history_stop(void);

void history_note_hello(struct client *client, const Ferry__Hello *hello);
void history_forget(struct client *client);

void history_note_join(struct local_rank *local_rank, uint32_t ranks);

/* Call it while the rank still has its slot and its status page. */
void history_note_departure(struct local_rank *local_rank);

/* history_comm.c: the stored form of one user's ranks of a communicator, on this node. */

struct kept_comm {
    TAILQ_ENTRY(kept_comm) link;
    struct kept_job *job;
    struct comm *comm; /* NULL once its last rank has left */
    uint32_t present;
    bool has_departure; /* from then on, the links stay as they were */
    Ferry__HistoryComm stored;
};

struct kept_comm *kept_comm_new(struct comm *comm);
void kept_comm_free(struct kept_comm *kept);

void kept_comm_add(struct kept_comm *kept, const struct local_rank *local_rank, uint32_t ranks);
bool kept_comm_has(const struct kept_comm *kept, const struct local_rank *local_rank);

/* Notes how the rank left, and its last records. It forgets one that never was a rank of this daemon's. */
void kept_comm_remove(struct kept_comm *kept, struct local_rank *local_rank, uint32_t most_records);

/* Looks for a stall or a failure. Returns whether either has begun, ended or found another culprit. */
bool kept_comm_diagnose(struct kept_comm *kept);

/* Reads the connected ranks' waits and records, for a write; kept_comm_trim() frees the records after it. */
void kept_comm_read(struct kept_comm *kept, uint32_t most_records);
void kept_comm_trim(struct kept_comm *kept);

/* history_store.c: the files. A thread writes them in order, so that no disk can hold up the daemon. */

/* Returns false if no history is kept. */
bool history_store_open(const struct location *location);

struct history_file *history_file_new(uid_t uid, uint64_t comm);

/* Replaces the file, or removes it if `history` has no communicator. */
void history_file_write(struct history_file *file, const Ferry__History *history);
bool history_file_is_busy(const struct history_file *file);

/* Releases the lock. The file must not be busy. */
void history_file_close(struct history_file *file);
