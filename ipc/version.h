/* The version of this release. */
#pragma once

#define FERRY_VERSION "0.1.0"

/* The release of NCCL whose API it offers, as in nccl.h. */
#define FERRY_NCCL_VERSION "2.30.7"
