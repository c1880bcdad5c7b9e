/* The mode `idle`: what Ferry's daemons cost while the communicators do nothing. */
#pragma once

void idle_time(void);
