/* What is derived from a communicator's secrets. All of it is HMAC-SHA256, each use under its own label. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/protocol.h"

/* The values are part of the protocol. */
enum label { LABEL_ALIAS = 1, LABEL_KEY, LABEL_CALLER, LABEL_ANSWERER };

enum { PROOF_MOST_BYTES = 1024 };

/* Digests at most PROOF_MOST_BYTES. */
void proof_make(const uint8_t *secret, enum label label, const void *data, size_t size,
                uint8_t digest[static PROTOCOL_SECRET_BYTES]);

/* A communicator's name on the network. It tells nothing of the secret, and nobody can take it without that.
 */
uint64_t alias_of(uint64_t id, const uint8_t *secret);

/* A secret that takes both a public one and a text to know. */
void secret_derive(const uint8_t *public, const char *text, uint8_t secret[static PROTOCOL_SECRET_BYTES]);

void secret_draw(uint8_t secret[static PROTOCOL_SECRET_BYTES]);

/* Compares in constant time. */
bool secrets_equal(const uint8_t *one, const uint8_t *other);
