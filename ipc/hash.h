/* Hashing that is not cryptographic. Names and ids derive from it, so its results must never change. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Folds `word` into `hash` with the finalizer of SplitMix64. */
static inline uint64_t hash_word(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) + 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
    return hash ^ hash >> 31;
}

static inline uint64_t hash_bytes(uint64_t hash, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = hash_word(hash, ((const unsigned char *)data)[i]);
    return hash;
}
