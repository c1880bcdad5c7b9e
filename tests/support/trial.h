/* Runs cases against the library and checks every byte: outputs start as poison and must match the reference,
 * inputs must stay as they were, and so must the guard bytes around each buffer.
 *
 * The ranks of a communicator open the same trials in the same order, also those that they take no part in.
 * Buffers that a call does not use are sometimes NULL, and otherwise must stay untouched. */
#pragma once

#include "tests/support/case.h"
#include "tests/support/context.h"

/* The whole of a case, with its replays. */
void case_check(struct context *context, const struct test_case *test);

/* Enqueues all before it waits for any, in one group if `grouped`. With `replays`, they form one graph; each
 * case's own `replays` is ignored. */
struct batch {
    const struct test_case *tests;
    size_t count;
    bool grouped;
    unsigned replays;
};

void batch_check(struct context *context, struct batch batch);

/* The steps of the above, for tests that do something in between. */

struct trial;

/* Allocates and fills the buffers. */
struct trial *trial_open(struct context *context, const struct test_case *test);
/* Gives the buffers new data and new poison. */
void trial_reload(struct trial *trial);
/* Makes the call, on any stream. Inside a group or a capture too. */
ncclResult_t trial_call(struct trial *trial, void *stream);
/* The same on the context's stream, where it must succeed. */
void trial_enqueue(struct trial *trial);
/* Waits for the context's stream, and compares. */
void trial_verify(struct trial *trial);
void trial_close(struct trial *trial);
/* Verifies and closes. */
void trial_finish(struct trial *trial);

/* What the call is given for that side, and its length in bytes. */
void *trial_buffer(const struct trial *trial, enum side side);
size_t trial_bytes(const struct trial *trial, enum side side);
