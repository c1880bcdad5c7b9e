/* Work on the devices: tasks that wait for each other, the streams and events that order them, and graphs. */
#pragma once

#include "tests/standin/state.h"

enum action_kind { ACTION_NONE, ACTION_KERNEL, ACTION_COPY, ACTION_FILL, ACTION_RECORD, ACTION_WAIT };

enum { ARGUMENT_MOST_BYTES = 4096 };

/* What a task or a graph's node does. Only nodes record or wait for events. */
struct action {
    enum action_kind kind;
    const struct emulated_kernel *kernel;
    int device;
    uint32_t blocks, threads, dynamic_bytes;
    void *argument; /* a task or a node has its own copy */
    void *to;
    const void *from;
    size_t size;
    unsigned char byte;
    hipEvent_t event;
};

struct action action_copy(const struct action *action);

/* tasks.c */

struct task {
    struct action action;
    unsigned references, blockers, parts;
    struct set followers;
    bool done;
    double done_at;     /* milliseconds */
    struct set objects; /* user objects that it keeps alive */
};

/* The caller has one reference, and the task does not run before task_start(). */
struct task *task_new(const struct action *action);
/* These three take NULL for a task that has ended. */
void task_follow(struct task *task, struct task *leader);
void task_put(struct task *task);
bool task_done(const struct task *task);
void task_start(struct task *task);
/* Makes a slot refer to another task. */
void task_assign(struct task **slot, struct task *task);

/* These two let go of the lock meanwhile. The second gives up after a moment. */
hipError_t task_await(struct task *task);
hipError_t task_query(struct task *task);
/* Waits for all work of the process. If `stalling`, other threads cannot launch meanwhile. */
hipError_t tasks_drain(bool stalling);
void tasks_await_stall(void);

/* Calls a function on a thread of the runtime, without the lock. */
void callback_post(void (*function)(void *context), void *context);

/* streams.c */

/* A stream's or an event's place in a capture. */
struct capture_place {
    uint64_t id;
    struct set nodes;
};

struct ihipStream_t {
    int device;
    bool blocking, legacy;
    hipStream_t parent; /* whose event it last waited for, in its capture */
    struct task *last;
    struct capture_place captured;
};

struct ihipEvent_t {
    int device;
    bool timed;
    hipStream_t stream; /* of its last hipEventRecord(), which may have been destroyed */
    struct task *last;
    struct capture_place captured;
};

/* These abort if the handle has been destroyed. The first gives the stream that a special handle means. */
hipStream_t stream_resolve(hipStream_t stream);
hipEvent_t event_resolve(hipEvent_t event);

/* Runs the action in the stream's order, or captures it. */
hipError_t stream_submit(hipStream_t stream, const struct action *action);
/* Starts a task as the stream's last, and takes the caller's reference. */
void stream_append(hipStream_t stream, struct task *task);

/* capture.c */

bool capture_active(const struct capture_place *place);
/* Invalidates the place's capture, and returns `code`. */
hipError_t capture_break(const struct capture_place *place, hipError_t code);
/* For a call that captures forbid, unless this thread is in the relaxed mode. */
hipError_t capture_permits(void);
hipError_t capture_add(hipStream_t stream, const struct action *action);
void capture_record(hipEvent_t event, hipStream_t stream);
hipError_t capture_wait(hipStream_t stream, hipEvent_t event);

/* graphs.c */

struct hipGraphNode {
    hipGraph_t graph;
    struct action action;
    struct set leaders;
    size_t index;
};

struct ihipGraph {
    struct set nodes, objects;
};

hipGraph_t graph_new(void);
void graph_free(hipGraph_t graph);
hipGraphNode_t graph_add(hipGraph_t graph, const struct action *action, const hipGraphNode_t *leaders,
                         size_t count);
void objects_release(struct set *objects);
