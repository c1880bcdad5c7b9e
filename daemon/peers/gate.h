/* Decides whether a caller is expected, and who gets its connection. */
#pragma once

#include "daemon/peers/wire.h"

/* Returns the secret that the caller must know, and sets this end's patience. Else NULL, with why. */
const uint8_t *gate_ask(const Ferry__Greeting *greeting, int *patience_ms, Ferry__Challenge__Rebuff *rebuff);

/* A caller has been turned away because it speaks another version. */
void gate_note_other_version(const Ferry__Greeting *greeting);

/* Takes over the socket of a caller that has proven itself. */
void gate_admit(const Ferry__Greeting *greeting, int socket);
