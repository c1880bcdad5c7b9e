/* The arithmetic that kernels/reduction.h states, one element at a time, sharing no code with the library.
 * Elements travel as their bits. Types and operators are numbered as in nccl.h. */
#pragma once

#include <nccl.h>
#include <stdbool.h>

enum { REFERENCE_PREMUL_SUM = ncclNumOps };

struct element_format {
    const char *name;
    unsigned bytes;
    unsigned mantissa; /* bits; 0 for an integer */
    int bias;
    uint64_t largest; /* the greatest finite value */
    uint64_t nan;
    bool has_infinity; /* which then follows `largest` */
};

const struct element_format *element_format(unsigned type);
/* Makes the fp8 types mean their fnuz encodings, in this process. */
void element_use_fnuz(void);

bool element_is_float(unsigned type);
uint64_t element_sign(unsigned type);
uint64_t element_read(unsigned type, const void *buffer, size_t index);
void element_write(unsigned type, uint64_t bits, size_t index, void *buffer);

/* For the float types. */
double element_decode(unsigned type, uint64_t bits);
uint64_t element_encode(unsigned type, double value);

/* The same bits, or both NaN. */
bool element_same(unsigned type, uint64_t a, uint64_t b);

/* Only a pre-multiplied sum reads `scalars`. */
uint64_t reference_reduce(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                          const uint64_t *scalars);

/*
 * Where a float result may lie if its terms are combined in any balanced order, with each partial result
 * rounded to the type. It may be anything, NaN too, if some order overflows or a term is not finite.
 */
struct bounds {
    long double low, high;
    bool any;
};

struct bounds reference_bound(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                              const uint64_t *scalars);
/* The same once `addend` has been added to the result. */
struct bounds bounds_add(unsigned type, struct bounds bounds, uint64_t addend);
bool bounds_hold(unsigned type, struct bounds bounds, uint64_t bits);
