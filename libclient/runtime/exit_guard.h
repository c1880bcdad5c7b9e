/*
 * exit() destroys a GPU runtime's state while other threads still run. So from then on the library's own
 * threads make no call of the runtime. They do go on serving the daemon, for destructors that end a
 * communicator.
 */
#pragma once

#include <stdbool.h>

/* Once the runtime has started, so that our handler runs before the runtime's own. */
void exit_guard_install(void);

/* The first call of each thread of the library that no call of the application waits for. */
void exit_guard_adopt_thread(void);

/* Around calls of the runtime; they nest. After false, which leaves its cause in cause.h, do not leave. */
bool exit_guard_enter(void);
void exit_guard_leave(void);
