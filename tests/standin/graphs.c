/* Graphs, their instances and their user objects. Nodes with no path between them run at the same time. */
#include <stdlib.h>

#include "tests/standin/work.h"

struct hipUserObject {
    hipHostFn_t destroy;
    void *context;
    unsigned references;
};

struct hipGraphExec {
    hipGraph_t graph; /* a copy, in which every node comes after its leaders */
    struct task *last;
};

static void object_release(hipUserObject_t object, unsigned count)
{
    object->references -= count;
    if (object->references)
        return;
    callback_post(object->destroy, object->context);
    free(object);
    counts.user_objects--;
}

void objects_release(struct set *objects)
{
    for (size_t i = 0; i < objects->count; i++)
        object_release(objects->items[i], 1);
    set_clear(objects);
}

static void objects_share(struct set *to, const struct set *from)
{
    for (size_t i = 0; i < from->count; i++)
        ((hipUserObject_t)from->items[i])->references += set_add(to, from->items[i]);
}

hipError_t hipUserObjectCreate(hipUserObject_t *object_out, void *ptr, hipHostFn_t destroy,
                               unsigned initialRefcount, unsigned flags)
{
    BEGIN();
    REQUIRE(destroy && initialRefcount && flags == hipUserObjectNoDestructorSync, hipErrorInvalidValue);
    *object_out = allocate(sizeof(**object_out));
    **object_out = (struct hipUserObject){destroy, ptr, initialRefcount};
    counts.user_objects++;
    return call_end(hipSuccess);
}

hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned count)
{
    BEGIN();
    REQUIRE(count && count <= object->references, hipErrorInvalidValue);
    object_release(object, count);
    return call_end(hipSuccess);
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count, unsigned flags)
{
    BEGIN();
    REQUIRE(graph && count, hipErrorInvalidValue);
    object->references += set_add(&graph->objects, object);
    if (flags == hipGraphUserObjectMove)
        object_release(object, count);
    return call_end(hipSuccess);
}

hipGraph_t graph_new(void)
{
    counts.graphs++;
    return allocate(sizeof(struct ihipGraph));
}

void graph_free(hipGraph_t graph)
{
    for (size_t i = 0; i < graph->nodes.count; i++) {
        hipGraphNode_t node = graph->nodes.items[i];
        set_clear(&node->leaders);
        free(node->action.argument);
        free(node);
    }
    set_clear(&graph->nodes);
    objects_release(&graph->objects);
    free(graph);
    counts.graphs--;
}

hipGraphNode_t graph_add(hipGraph_t graph, const struct action *action, const hipGraphNode_t *leaders,
                         size_t count)
{
    hipGraphNode_t node = allocate(sizeof(*node));

    *node = (struct hipGraphNode){.graph = graph, .action = action_copy(action), .index = graph->nodes.count};
    for (size_t i = 0; i < count; i++)
        set_add(&node->leaders, leaders[i]);
    set_add(&graph->nodes, node);
    return node;
}

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t *pGraphNode, hipGraph_t graph,
                                      const hipGraphNode_t *pDependencies, size_t numDependencies,
                                      hipEvent_t event)
{
    BEGIN();
    struct action record = {.kind = ACTION_RECORD, .event = event_resolve(event)};
    *pGraphNode = graph_add(graph, &record, pDependencies, numDependencies);
    return call_end(hipSuccess);
}

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t *pGraphNode, hipGraph_t graph,
                                    const hipGraphNode_t *pDependencies, size_t numDependencies,
                                    hipEvent_t event)
{
    BEGIN();
    struct action wait = {.kind = ACTION_WAIT, .event = event_resolve(event)};
    *pGraphNode = graph_add(graph, &wait, pDependencies, numDependencies);
    return call_end(hipSuccess);
}

hipError_t hipGraphAddEmptyNode(hipGraphNode_t *pGraphNode, hipGraph_t graph,
                                const hipGraphNode_t *pDependencies, size_t numDependencies)
{
    BEGIN();
    *pGraphNode = graph_add(graph, &(struct action){0}, pDependencies, numDependencies);
    return call_end(hipSuccess);
}

static bool edge_fits(hipGraph_t graph, hipGraphNode_t from, hipGraphNode_t to)
{
    return from && to && from != to && from->graph == graph && to->graph == graph;
}

hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t *from, const hipGraphNode_t *to,
                                   size_t numDependencies)
{
    BEGIN();
    for (size_t i = 0; i < numDependencies; i++)
        REQUIRE(edge_fits(graph, from[i], to[i]) && set_add(&to[i]->leaders, from[i]), hipErrorInvalidValue);
    return call_end(hipSuccess);
}

hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t *from, const hipGraphNode_t *to,
                                      size_t numDependencies)
{
    BEGIN();
    for (size_t i = 0; i < numDependencies; i++)
        REQUIRE(edge_fits(graph, from[i], to[i]) && set_remove(&to[i]->leaders, from[i]),
                hipErrorInvalidValue);
    return call_end(hipSuccess);
}

hipError_t hipGraphDestroy(hipGraph_t graph)
{
    BEGIN();
    graph_free(graph);
    return call_end(hipSuccess);
}

/* Copies a node once its leaders have been. `copies` is indexed as the original's nodes are. */
static void node_copy(hipGraph_t sorted, hipGraphNode_t node, hipGraphNode_t *copies)
{
    for (size_t i = 0; i < node->leaders.count; i++)
        if (!copies[((hipGraphNode_t)node->leaders.items[i])->index])
            return;
    copies[node->index] = graph_add(sorted, &node->action, NULL, 0);
    for (size_t i = 0; i < node->leaders.count; i++)
        set_add(&copies[node->index]->leaders, copies[((hipGraphNode_t)node->leaders.items[i])->index]);
}

/* Leaves out the nodes of a cycle. */
static hipGraph_t graph_sort(hipGraph_t graph)
{
    hipGraphNode_t *copies = (hipGraphNode_t *)allocate((graph->nodes.count + 1) * sizeof(hipGraphNode_t));
    hipGraph_t sorted = graph_new();

    for (size_t before = SIZE_MAX; before != sorted->nodes.count;) {
        before = sorted->nodes.count;
        for (size_t i = 0; i < graph->nodes.count; i++)
            if (!copies[i])
                node_copy(sorted, graph->nodes.items[i], copies);
    }
    free((void *)copies);
    return sorted;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *pGraphExec, hipGraph_t graph,
                                        unsigned long long flags)
{
    BEGIN();
    (void)flags;
    hipGraph_t sorted = graph_sort(graph);
    if (sorted->nodes.count != graph->nodes.count)
        standin_abort("a graph has a cycle");
    objects_share(&sorted->objects, &graph->objects);
    *pGraphExec = allocate(sizeof(**pGraphExec));
    (*pGraphExec)->graph = sorted;
    return call_end(hipSuccess);
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graphExec)
{
    BEGIN();
    graph_free(graphExec->graph);
    task_put(graphExec->last);
    free(graphExec);
    return call_end(hipSuccess);
}

/* Makes a task for each node, between `start` and `end`. Events count as they stand at the launch. */
static void graph_unfold(hipGraph_t graph, struct task *start, struct task *end)
{
    struct task **tasks = (struct task **)allocate((graph->nodes.count + 1) * sizeof(struct task *));

    for (size_t i = 0; i < graph->nodes.count; i++) {
        hipGraphNode_t node = graph->nodes.items[i];
        tasks[i] = task_new(&node->action);
        task_follow(tasks[i], start);
        for (size_t j = 0; j < node->leaders.count; j++)
            task_follow(tasks[i], tasks[((hipGraphNode_t)node->leaders.items[j])->index]);
        if (node->action.kind == ACTION_WAIT)
            task_follow(tasks[i], event_resolve(node->action.event)->last);
        else if (node->action.kind == ACTION_RECORD)
            task_assign(&event_resolve(node->action.event)->last, tasks[i]);
        task_follow(end, tasks[i]);
        task_start(tasks[i]);
        task_put(tasks[i]);
    }
    free((void *)tasks);
}

hipError_t hipGraphLaunch(hipGraphExec_t graphExec, hipStream_t stream)
{
    BEGIN();
    stream = stream_resolve(stream);
    REQUIRE(!capture_active(&stream->captured), hipErrorStreamCaptureUnsupported);
    tasks_await_stall();

    struct task *start = task_new(&(struct action){0}), *end = task_new(&(struct action){0});
    task_follow(start, graphExec->last);
    graph_unfold(graphExec->graph, start, end);
    objects_share(&end->objects, &graphExec->graph->objects);
    task_assign(&graphExec->last, end);
    stream_append(stream, start);
    stream_append(stream, end);
    return call_end(hipSuccess);
}
