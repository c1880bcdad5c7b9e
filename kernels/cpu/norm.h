/* The arithmetic of kernels/norm.h on a CPU. */
#pragma once

#include "kernels/norm.h"

void cpu_norm(const struct norm *norm);
