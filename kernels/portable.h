/* Lets one header serve C11 on the host and C++ in CUDA and HIP device code. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define PORTABLE static inline __attribute__((device, always_inline))
#else
#define PORTABLE static inline
#endif
