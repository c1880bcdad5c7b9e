/* Orders launches with an event, and with edges inside a graph. */
#include "libclient/exec/gpu_order.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "libclient/memory/deferred_free.h"
#include "libclient/runtime/error.h"

struct ordered_graph {
    struct ordered_graph *next;
    uint64_t capture_id;
    struct gpu_graph_order nodes;
    void (*notify)(void);
    atomic_bool destroyed;
};

ncclResult_t gpu_order_open(struct gpu_order *order, struct device *device, void (*on_graph_destroyed)(void))
{
    *order = (struct gpu_order){.device = device, .on_graph_destroyed = on_graph_destroyed};
    return gpu_event_new(device, &order->event);
}

void gpu_order_close(struct gpu_order *order)
{
    gpu_event_free(order->device, order->event);
}

bool gpu_order_idle(const struct gpu_order *order)
{
    return !order->event || gpu_event_done(order->device, order->event);
}

bool gpu_order_has_graphs(struct gpu_order *order)
{
    for (struct ordered_graph **link = &order->graphs; *link;) {
        struct ordered_graph *graph = *link;
        if (graph->destroyed) {
            *link = graph->next;
            free(graph);
        } else {
            link = &graph->next;
        }
    }
    return order->graphs != NULL;
}

static void graph_end(void *context)
{
    struct ordered_graph *graph = context;
    void (*notify)(void) = graph->notify;

    graph->destroyed = true;
    deferred_free_graph_remove();
    notify();
}

static struct ordered_graph *graph_find(const struct gpu_order *order, const struct gpu_capture *capture)
{
    struct ordered_graph *graph = order->graphs;

    while (graph && graph->capture_id != capture->id)
        graph = graph->next;
    return graph;
}

static ncclResult_t graph_add(struct gpu_order *order, const struct gpu_capture *capture)
{
    struct gpu_graph_order nodes;

    TRY(gpu_graph_order_init(&nodes, order->device, capture->graph, order->event));
    gpu_order_has_graphs(order);

    struct ordered_graph *graph = malloc(sizeof(*graph));
    if (!graph)
        return error_from_errno("cannot keep track of a graph");
    *graph = (struct ordered_graph){order->graphs, capture->id, nodes, order->on_graph_destroyed, false};
    deferred_free_graph_add();
    ncclResult_t result = gpu_graph_watch(capture->graph, graph_end, graph);
    if (result == ncclSuccess) {
        order->graphs = graph;
    } else {
        deferred_free_graph_remove();
        free(graph);
    }
    return result;
}

ncclResult_t gpu_order_before(struct gpu_order *order, void *stream, const struct gpu_capture *capture)
{
    if (!capture->active)
        return gpu_event_wait(order->event, stream);
    if (!graph_find(order, capture))
        TRY(graph_add(order, capture));
    return gpu_capture_wait(&graph_find(order, capture)->nodes, stream);
}

ncclResult_t gpu_order_after(struct gpu_order *order, void *stream, const struct gpu_capture *capture)
{
    return capture->active ? gpu_capture_record(&graph_find(order, capture)->nodes, stream) : ncclSuccess;
}
