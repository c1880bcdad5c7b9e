/* Test data as a pure function of a key, so that any rank can work out what any other holds.
 * It repeats with a prime period, which no cut of a message is a multiple of but by chance. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { PATTERN_PERIOD = 509 };

enum data {
    DATA_ORDINARY, /* floats of either sign around 1, whose sums and products round; any integers */
    DATA_ANY_BITS,
    DATA_SPECIAL, /* zeros, infinities, NaN, and the ends of each range */
    DATA_HUGE,    /* near the greatest value, mostly positive */
    DATA_TINY,    /* subnormals and their neighbours */
    DATA_KINDS,
};

/* A new key from an old one and a number. */
uint64_t pattern_key(uint64_t key, uint64_t number);

uint64_t pattern_element(unsigned type, enum data data, uint64_t key, size_t index);

/* Given the first period of `count` elements, or all of fewer, writes the rest. */
void pattern_repeat(unsigned type, size_t count, void *elements);
