/*
 * exit() destroys a GPU runtime's state while other threads still run. So from then on the library's own
 * threads make no call of the runtime. They do go on serving the daemon, for destructors that end a
 * communicator.
 */
#pragma once

#include <stdbool.h>

/* Call it after the runtime has started, so that our exit handler runs before the runtime's. */
void exit_guard_install(void);

/* Each background thread of the library calls this first. */
void exit_guard_adopt_thread(void);

/* Put these around runtime calls; they nest. If entering fails, it sets the cause (cause.h): do not leave. */
bool exit_guard_enter(void);
void exit_guard_leave(void);
