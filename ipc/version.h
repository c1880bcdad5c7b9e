/* The version of this release. */
#pragma once

#define FERRY_VERSION "0.2.0"

/* Of the messages and shared layouts between a client and its daemon. It is part of the socket's name. */
#define PROTOCOL_VERSION 3

#define VERSION_QUOTE(number) #number
#define VERSION_SUFFIX(number) ".v" VERSION_QUOTE(number)
#define PROTOCOL_SUFFIX VERSION_SUFFIX(PROTOCOL_VERSION)

/* The release of NCCL whose API it offers, as in nccl.h. */
#define FERRY_NCCL_VERSION "2.32.7"
