/* When the daemon exits: a private one after being idle for a while, and a system one only when told to. */
#pragma once

#include <stdbool.h>

void lifetime_start(void);

/* Takes (true) or drops (false) a reference that keeps the daemon running. Each client has one. */
void lifetime_hold(bool held);
bool lifetime_is_held(void);

/* The same, for data of departed ranks that other nodes do not have yet. */
void lifetime_hold_delivery(bool held);
bool lifetime_is_delivering(void);

/* Exits as soon as nothing holds the daemon. */
void lifetime_exit_when_idle(void);

/* Delays the next idle exit by at least this long. It does not delay lifetime_exit_when_idle(). */
void lifetime_extend(int milliseconds);
