/* This node's identity, and helpers for all of ferryd. The control plane runs in one libevent loop. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"

#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))

extern struct node {
    struct event_base *events;
    uint64_t identity;
    char host[LIMIT_NAME_BYTES];
    bool system;   /* serves all users, and stays when idle */
    uint16_t port; /* where a system daemon listens for other daemons */
    int64_t started;
} node;

/* Ends the daemon unless an allocation succeeded. Its clients then start another and rebuild its state. */
void must(bool allocated);

/* Zeroed memory. */
void *must_alloc(size_t size);

/* A copy of `text`, cut to take at most `size` bytes. */
char *must_copy(const char *text, size_t size);

__attribute__((format(printf, 1, 2))) char *must_format(const char *format, ...);

/* Replaces all but printable ASCII, in text that is for a terminal. */
void text_make_printable(char *text);

struct event *must_event(int fd, short what, event_callback_fn callback, void *argument);
void event_arm(struct event *event, int milliseconds);

/* Arms a one-shot timer unless it is pending, creating it on first use. The callback's argument is the timer.
 */
void timer_ensure(struct event **timer, event_callback_fn callback, int milliseconds);

/* Maps a client's memfd. Fails with EINVAL unless it is large enough and sealed against shrinking. */
void *sealed_map(int fd, size_t size, bool writable);
void *sealed_map_at(int fd, uint64_t offset, size_t size, bool writable);

/* When a process started, in clock ticks since boot, or 0 if it has ended or cannot be seen. */
uint64_t process_started(int pid);

/* Whether a signal or a debugger has stopped the process. False if it is not visible. */
bool process_is_stopped(int pid);
