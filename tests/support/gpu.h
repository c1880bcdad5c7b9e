/* For tests that need a GPU back end, with or without the hardware. */
#pragma once

/*
 * Opens the sandbox. Unless FERRY_BACKEND names hip or cuda, it then has the jobs that follow run on the
 * stand-in for HIP, or skips the test if that was not built. Fit to be a suite's `.init`.
 */
void gpu_require(void);

/* The stand-in's handle for dlsym(), or NULL on a real GPU. */
void *gpu_standin(void);
