/* The part of the binding to HIP that deals with stream capture. */
#include <stdlib.h>

#include "libclient/runtime/hip.h"

struct capture_info {
    hipStreamCaptureStatus status;
    unsigned long long id;
    hipGraph_t graph;
    const hipGraphNode_t *tail;
    size_t tail_count;
};

/* The legacy stream never captures, and some versions refuse to be asked about it. */
static bool capture_read(void *stream, struct capture_info *info)
{
    *info = (struct capture_info){.status = hipStreamCaptureStatusNone};
    return !stream || stream == (void *)1 ||
           CALL(hipStreamGetCaptureInfo_v2, stream, &info->status, &info->id, &info->graph, &info->tail,
                &info->tail_count);
}

static hipGraphNode_t capture_last(const struct capture_info *info)
{
    return info->tail_count ? info->tail[0] : NULL;
}

/* What is captured next follows the node, and with hipStreamSetCaptureDependencies nothing else. */
static bool capture_follow(void *stream, hipGraphNode_t node, unsigned how)
{
    return CALL(hipStreamUpdateCaptureDependencies, stream, &node, 1, how);
}

bool hip_capture_query(void *stream, struct gpu_capture *capture, bool *invalidated)
{
    struct capture_info info;
    bool done = capture_read(stream, &info);
    *capture = (struct gpu_capture){info.status == hipStreamCaptureStatusActive, info.id, info.graph};
    *invalidated = info.status == hipStreamCaptureStatusInvalidated;
    return done;
}

/*
 * Events do badly in HIP 6's captures. Two forked streams that wait for each other make the end of the
 * capture recurse for ever, and an event that is recorded before any node keeps the nodes of an earlier
 * graph.
 */
bool hip_stream_follow(void *stream, void *leader, void *event)
{
    struct capture_info own, lead;
    hipGraphNode_t first;
    if (!capture_read(stream, &own) || !capture_read(leader, &lead))
        return false;
    if (own.graph && own.graph == lead.graph)
        return !lead.tail_count ||
               CALL(hipStreamUpdateCaptureDependencies, stream, (hipGraphNode_t *)lead.tail, lead.tail_count,
                    hipStreamAddCaptureDependencies);
    if (lead.graph && !lead.tail_count &&
        !(CALL(hipGraphAddEmptyNode, &first, lead.graph, NULL, 0) &&
          capture_follow(leader, first, hipStreamAddCaptureDependencies)))
        return false;
    return CALL(hipEventRecord, event, leader) && CALL(hipStreamWaitEvent, stream, event, 0);
}

/*
 * HIP prepares a graph's packets in advance only if the graph is one chain, and launches any other several
 * times more slowly. So the events are in the chain:
 *
 *     ... -> wait -> first launch -> ... -> latest launch -> record -> empty kernel -> ...
 *
 * The record has to move when another launch is captured. By then the application's nodes, streams and events
 * may refer to the node that ended the stream, so that node is an empty kernel. It takes over the work of the
 * launch before it, which nothing refers to and which is removed with the record.
 */

/* The caller frees the list. */
static bool dependencies_list(hipGraphNode_t node, hipGraphNode_t **list, size_t *count)
{
    *list = NULL;
    if (!CALL(hipGraphNodeGetDependencies, node, NULL, count))
        return false;
    if (!(*list = (hipGraphNode_t *)calloc(*count + 1, sizeof(hipGraphNode_t))))
        return cause_from_errno("calloc");
    return !*count || CALL(hipGraphNodeGetDependencies, node, *list, count);
}

static bool launch_move(const struct gpu_graph_order *order)
{
    hipGraphNode_t launch = order->launch, last = order->last, *dependencies = NULL;
    hipKernelNodeParams parameters;
    size_t count = 0;

    bool moved = CALL(hipGraphKernelNodeGetParams, launch, &parameters) &&
                 dependencies_list(launch, &dependencies, &count);
    for (size_t index = 0; moved && index < count; index++)
        moved = CALL(hipGraphAddDependencies, order->graph, &dependencies[index], &last, 1);
    free((void *)dependencies);
    return moved && CALL(hipGraphKernelNodeSetParams, last, &parameters) && CALL(hipGraphDestroyNode, launch);
}

/* Only a kernel can move. Any other node stays, with the empty kernel behind it. */
static bool record_remove(struct gpu_graph_order *order)
{
    hipGraphNode_t record = order->record, launch = order->launch, last = order->last;
    hipGraphNodeType type;

    order->record = NULL;
    return CALL(hipGraphNodeGetType, launch, &type) &&
           (type == hipGraphNodeTypeKernel
                ? launch_move(order)
                : CALL(hipGraphAddDependencies, order->graph, &launch, &last, 1)) &&
           CALL(hipGraphDestroyNode, record);
}

/* Whether `node` is `earlier`, or follows it through nodes that have one dependency each. */
static bool chain_leads_back(hipGraphNode_t node, hipGraphNode_t earlier)
{
    size_t count = 1;
    while (node != earlier)
        if (!CALL(hipGraphNodeGetDependencies, node, NULL, &count) || count != 1 ||
            !CALL(hipGraphNodeGetDependencies, node, &node, &count))
            return false;
    return true;
}

bool hip_capture_wait(struct gpu_graph_order *order, void *stream)
{
    struct capture_info info;
    hipGraphNode_t wait;

    if (!capture_read(stream, &info))
        return false;
    if (!order->last) {
        if (!CALL(hipGraphAddEventWaitNode, &wait, order->graph, info.tail, info.tail_count, order->event))
            return false;
        order->last = wait;
        return capture_follow(stream, wait, hipStreamSetCaptureDependencies);
    }
    for (size_t index = 0; index < info.tail_count; index++)
        if (chain_leads_back(info.tail[index], order->last))
            return true;
    return capture_follow(stream, order->last, hipStreamAddCaptureDependencies);
}

bool hip_capture_record(struct gpu_graph_order *order, void *stream)
{
    struct capture_info info;
    hipGraphNode_t record;

    if ((order->record && !record_remove(order)) || !capture_read(stream, &info))
        return false;
    hipGraphNode_t launch = capture_last(&info);
    if (!CALL(hipGraphAddEventRecordNode, &record, order->graph, info.tail, info.tail_count, order->event) ||
        !capture_follow(stream, record, hipStreamSetCaptureDependencies) ||
        !hip_calls.launch(&order->empty, 1, 1, NULL, stream, NULL) || !capture_read(stream, &info))
        return false;
    order->launch = launch;
    order->record = record;
    order->last = capture_last(&info);
    return true;
}
