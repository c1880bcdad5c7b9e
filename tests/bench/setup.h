/* What communicators and registrations cost. */
#pragma once

/* Gives each library its communicator, and notes what that first one cost. */
void setup_connect(void);
void setup_disconnect(void);

/* The modes `init` and `register`. */
void setup_time_init(void);
void setup_time_registration(void);
