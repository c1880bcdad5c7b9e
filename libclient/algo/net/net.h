/* The algorithms for a communicator that spans nodes. */
#pragma once

#include "libclient/algo/algorithm.h"

extern const struct algorithm net_all_reduce, net_all_reduce_bias, net_reduce, net_broadcast;
extern const struct algorithm net_reduce_scatter, net_all_gather, net_all_to_all;
extern const struct algorithm net_broadcast_ahead, net_reduce_ahead;
