/* Values derived from a communicator's secrets. Each is an HMAC-SHA256 under its own label. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/protocol.h"

/* The values are part of the protocol. */
enum label { LABEL_ALIAS = 1, LABEL_KEY, LABEL_CONNECTOR, LABEL_ACCEPTOR };

enum { HMAC_MAX_BYTES = 1024 };

/* `size` is at most HMAC_MAX_BYTES. */
void secret_hmac(const uint8_t *secret, enum label label, const void *data, size_t size,
                 uint8_t digest[static PROTOCOL_SECRET_BYTES]);

/* A communicator's name on the network. It does not reveal the secret, and cannot be computed without it. */
uint64_t comm_alias(uint64_t id, const uint8_t *secret);

/* Derives a secret from a public value and FERRY_COMM_SECRET's text. */
void secret_derive(const uint8_t *public, const char *text, uint8_t secret[static PROTOCOL_SECRET_BYTES]);

void secret_random(uint8_t secret[static PROTOCOL_SECRET_BYTES]);

/* Compares in constant time. */
bool secrets_equal(const uint8_t *one, const uint8_t *other);
