/* The daemon's use of libcrypto. */
#include "daemon/base/secret.h"

#include <assert.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <string.h>
#include <sys/random.h>

#include "daemon/base/daemon.h"

void secret_hmac(const uint8_t *secret, enum label label, const void *data, size_t size,
                 uint8_t digest[static PROTOCOL_SECRET_BYTES])
{
    uint8_t text[1 + HMAC_MAX_BYTES] = {(uint8_t)label};
    assert(size <= HMAC_MAX_BYTES);
    memcpy(text + 1, data, size);
    must(HMAC(EVP_sha256(), secret, PROTOCOL_SECRET_BYTES, text, 1 + size, digest, NULL));
}

uint64_t comm_alias(uint64_t id, const uint8_t *secret)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    uint64_t alias;
    secret_hmac(secret, LABEL_ALIAS, &id, sizeof id, digest);
    memcpy(&alias, digest, sizeof alias);
    return alias;
}

void secret_derive(const uint8_t *public, const char *text, uint8_t secret[static PROTOCOL_SECRET_BYTES])
{
    must(HMAC(EVP_sha256(), text, (int)strlen(text), public, PROTOCOL_SECRET_BYTES, secret, NULL));
}

void secret_random(uint8_t secret[static PROTOCOL_SECRET_BYTES])
{
    must(getrandom(secret, PROTOCOL_SECRET_BYTES, 0) == PROTOCOL_SECRET_BYTES);
}

bool secrets_equal(const uint8_t *one, const uint8_t *other)
{
    return CRYPTO_memcmp(one, other, PROTOCOL_SECRET_BYTES) == 0;
}
