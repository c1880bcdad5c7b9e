/* What the tests of the checker share. Each test runs in a process of its own. */
#pragma once

#include "tests/schedule/checker.h"
#include "tests/schedule/choices.h"
#include "tests/schedule/tunings.h"

extern struct setup setup;
extern struct random chance;

/* A suite's `init` and `fini`. */
void runs_open(void);
void runs_close(void);

/* These start a new communicator. `setup` may be changed until its first run. */
void node_use(struct tuning tuning, uint32_t ranks);
void nodes_use(const struct rank_map *rank_map, struct tuning tuning, struct network_tuning network);

/* Runs a group after those before it. Now and then, and after a failure, the communicator starts afresh. */
struct outcome run(const struct call *calls, uint32_t count);

/* The same, and the checker must find no fault. */
struct outcome pass(const struct call *calls, uint32_t count);

struct call draw(uint8_t kind, uint64_t bytes);

/* One of bytes, in buffers that are apart and not registered. */
struct call call_plain(uint8_t kind, uint64_t bytes, uint32_t root);

/* Makes `ranks` differ from the others in one field of the call. */
void mismatch_draw(struct call *call, uint64_t ranks, uint64_t most_bytes);
