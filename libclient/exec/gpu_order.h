/*
 * Keeps one communicator's launches in call order across streams and graphs, through one event. An eager
 * launch waits for it and records it. A graph does each once.
 */
#pragma once

#include "libclient/runtime/gpu.h"

struct gpu_order {
    struct device *device;
    void *event;
    struct ordered_graph *graphs; /* the newest first */
    /* Called on a thread of the runtime when a graph is destroyed. */
    void (*on_graph_destroyed)(void);
};

ncclResult_t gpu_order_open(struct gpu_order *order, struct device *device, void (*on_graph_destroyed)(void));
void gpu_order_close(struct gpu_order *order);

/* Call these two around each launch, with the device current and deferred frees held off. An eager launch
 * records `event` itself. */
ncclResult_t gpu_order_before(struct gpu_order *order, void *stream, const struct gpu_capture *capture);
ncclResult_t gpu_order_after(struct gpu_order *order, void *stream, const struct gpu_capture *capture);

/* Any thread may ask whether the latest launch has ended. */
bool gpu_order_idle(const struct gpu_order *order);

/* Whether a graph with one of its launches still exists. Must not race with a launch. */
bool gpu_order_has_graphs(struct gpu_order *order);
