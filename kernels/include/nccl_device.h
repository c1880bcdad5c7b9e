/* Communication from inside an application's own CUDA or HIP kernels: the source interface of NCCL 2.32. */
#ifndef NCCL_DEVICE_H_
#define NCCL_DEVICE_H_

#include "nccl_device/barrier.h"

#endif
