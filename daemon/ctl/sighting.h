/* Reads what a daemon reports of a rank. Its status page is the client's to write, and may hold anything. */
#pragma once

#include "daemon/ctl/diagnosis.h"
#include "ipc/protocol.h"

/* Zeros where the report has none. Returns whether it has one. */
bool page_read(const Ferry__RankReport *rank, struct status_page *page);

/* A status page counts ranks within its node, unless it says otherwise. */
uint32_t rank_resolve(const Ferry__CommReport *comm, uint32_t rank);

/* The rank of the communicator that an error word names. */
uint32_t error_rank(const Ferry__CommReport *comm, uint64_t word);

/* `host` is that of `comm`, in memory that outlives the sighting. */
struct sighting sighting_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank, const char *host);
