/* For tests that need a GPU back end, with or without the hardware. */
#pragma once

#include <stdbool.h>

/*
 * Opens the sandbox. Unless FERRY_BACKEND names hip or cuda, it then has the jobs that follow run on the
 * HIP shim, or skips the test if that was not built. Fit to be a suite's `.init`.
 */
void gpu_require(void);

/* Whether the jobs that follow run on emulated GPUs, with or without the HIP shim. */
bool gpu_is_emulated(void);

/* The HIP shim's handle for dlsym(), or NULL if gpu_require() has not loaded it. */
void *gpu_hip_shim(void);
