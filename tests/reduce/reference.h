/* The arithmetic of kernels/reduction.h, one element at a time. Elements travel as their bits. */
#pragma once

#include "kernels/cpu/reduce.h"

bool element_is_float(enum element_type type);
uint64_t element_read(enum element_type type, const void *buffer, size_t index);
void element_write(enum element_type type, uint64_t bits, size_t index, void *buffer);

/* For the float types. */
double element_decode(enum element_type type, uint64_t bits);
uint64_t element_encode(enum element_type type, double value);

/* The same bits, or both NaN. */
bool element_same(enum element_type type, uint64_t a, uint64_t b);

uint64_t reference_reduce(const struct reduce_job *job, size_t index);
