/* The objects behind the opaque handles of ncclGinPlugin_v13. */
#pragma once

#include "ipc/table.h"
#include "kernels/include/nccl_device/ferry_queue.h"
#include "libclient/comm/comm.h"
#include "libclient/reg/net_registration.h"
#include "nccl_gin.h"

/* One of a ginCtx's contexts: an ordered queue to the daemon. */
struct gin_context {
    struct net_queue *queue; /* NULL if it is free */
    struct ferry_writer writer;
    struct ferry_tickets tickets;
};

/* One rank's side of a registration. */
struct gin_extent {
    uint64_t size;
    uint64_t holds_signals; /* its address is aligned for them */
};

struct gin_region {
    uint32_t key; /* the same on all ranks */
    struct net_registration *net_reg;
    struct gin_extent extents[];
};

/* A collComm. */
struct gin_comm {
    struct ncclComm *comm; /* has joined, but has no arena and no engine */
    struct net_reg_context net_context;
    uint32_t registrations;

    pthread_mutex_t lock; /* guards the regions, and which contexts are free */
    struct table regions; /* by mhandle */
    struct gin_context contexts[LIMIT_RANK_QUEUES];
};

/* A ginCtx. */
struct gin_contexts {
    struct gin_comm *coll;
    ncclNetDeviceHandle_v11_t device_handle;
    int count;
    struct gin_context *contexts[];
};

/* The plugin functions in gin_plugin_ops.c. */

ncclResult_t gin_put(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                     uint64_t dstOff, void *dstMhandle, uint32_t rank, void **request);
ncclResult_t gin_put_signal(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                            uint64_t dstOff, void *dstMhandle, uint32_t rank, uint64_t signalOff,
                            void *signalMhandle, uint64_t signalValue, uint32_t signalOp, void **request);
ncclResult_t gin_get(void *ginCtx, int context, uint64_t remoteOff, void *remoteMhandle, size_t size,
                     uint64_t localOff, void *localMhandle, uint32_t rank, void **request);
ncclResult_t gin_flush(void *ginCtx, int context, void *mhandle, uint32_t rank, void **request);
ncclResult_t gin_test(void *collComm, void *request, int *done);
ncclResult_t gin_query_error(void *ginCtx, bool *hasError);
