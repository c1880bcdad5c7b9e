/* A healthy job, with two ranks on node 0 and one on node 1, that runs beside a faulty one. */
#pragma once

#include "tests/cluster/nodes.h"

/* A suite's `.init`. */
void guards_open(void);

/* Runs the faulty job. Once that has gone, both daemons must be the same, and hold no more than before. */
void bystander_beside(const struct job_options *faulty);

/*
 * For a faulty rank. The bystander makes communicators and a window, and checks collectives within a node and
 * across both. ferryctl must answer, and no daemon may have grown by much.
 */
void bystander_check(void);

pid_t bystander_daemon(int node);

/* Fails if a daemon's resident memory has grown by more than `most` bytes. */
void growth_check(pid_t daemon, struct process_usage before, size_t most);
