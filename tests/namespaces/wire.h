/* Two nodes in network namespaces of their own, which a veth pair joins and which end with their processes.
 */
#pragma once

#include "tests/support/job.h"

#define IP(...) tool_run((const char *const[]){"ip", __VA_ARGS__, NULL})

/* Skips the test unless it may make them. */
void wire_require(void);

/* Collective over a job of two ranks. Each gets `lo`, and `wire` to the other with that address and prefix.
 */
void wire_make(struct rank *rank, const char *address);

/* Collective too: one more pair between them. */
void wire_add(struct rank *rank, const char *name, const char *address);

/* Returns once the interface is up. */
void wire_raise(const char *name);

void tool_run(const char *const argv[]);
