/* Stream capture, with its modes, its forks and joins, and the mistakes that invalidate it. */
#include <stdlib.h>

#include "tests/standin/work.h"

struct capture {
    LIST_ENTRY(capture) link;
    uint64_t id;
    hipGraph_t graph;
    hipStream_t origin;
    hipStreamCaptureMode mode;
    const struct thread *thread;
    bool invalidated;
    struct set unjoined; /* nodes that streams have added */
};

static LIST_HEAD(, capture) captures;

static struct capture *capture_of(const struct capture_place *place)
{
    struct capture *capture = LIST_FIRST(&captures);
    while (capture && capture->id != place->id)
        capture = LIST_NEXT(capture, link);
    return capture;
}

bool capture_active(const struct capture_place *place)
{
    return capture_of(place) != NULL;
}

hipError_t capture_break(const struct capture_place *place, hipError_t code)
{
    capture_of(place)->invalidated = true;
    return code;
}

hipError_t capture_permits(void)
{
    hipError_t code = hipSuccess;

    for (struct capture *capture = LIST_FIRST(&captures); capture; capture = LIST_NEXT(capture, link)) {
        bool own = capture->thread == &self && capture->mode != hipStreamCaptureModeRelaxed &&
                   self.capture_mode != hipStreamCaptureModeRelaxed;
        if (own || (capture->mode == hipStreamCaptureModeGlobal && self.capture_mode == capture->mode)) {
            capture->invalidated = true;
            code = hipErrorStreamCaptureUnsupported;
        }
    }
    return code;
}

static void place_merge(struct capture_place *place, const struct capture_place *other)
{
    if (place->id != other->id)
        set_clear(&place->nodes);
    place->id = other->id;
    for (size_t i = 0; i < other->nodes.count; i++)
        set_add(&place->nodes, other->nodes.items[i]);
}

hipError_t capture_add(hipStream_t stream, const struct action *action)
{
    struct capture *capture = capture_of(&stream->captured);
    struct set *tail = &stream->captured.nodes;

    if (capture->invalidated)
        return hipErrorStreamCaptureInvalidated;
    hipGraphNode_t node = graph_add(capture->graph, action, (hipGraphNode_t *)tail->items, tail->count);
    set_clear(tail);
    set_add(tail, node);
    set_add(&capture->unjoined, node);
    return hipSuccess;
}

void capture_record(hipEvent_t event, hipStream_t stream)
{
    if (machine.version < HIP_VERSION_OF(7, 0) && capture_active(&stream->captured) &&
        !stream->captured.nodes.count && event->captured.nodes.count)
        standin_abort("HIP 6 would leave event %p with the nodes of its earlier record", (void *)event);
    set_clear(&event->captured.nodes);
    place_merge(&event->captured, &stream->captured);
}

/* As CUDA does, and HIP need not, this refuses to tie a capture to work outside it. */
hipError_t capture_wait(hipStream_t stream, hipEvent_t event)
{
    if (!capture_active(&event->captured))
        return event->last ? capture_break(&stream->captured, hipErrorStreamCaptureIsolation) : hipSuccess;
    if (stream->legacy)
        return capture_break(&event->captured, hipErrorStreamCaptureUnsupported);
    if (capture_active(&stream->captured) && stream->captured.id != event->captured.id)
        return capture_break(&stream->captured, hipErrorStreamCaptureMerge);
    if (stream != capture_of(&event->captured)->origin) {
        if (machine.version < HIP_VERSION_OF(7, 0) && capture_active(&stream->captured) &&
            event->stream->parent == stream)
            standin_abort("HIP 6 cannot end a capture in which two forked streams wait for each other");
        stream->parent = event->stream;
    }
    place_merge(&stream->captured, &event->captured);
    return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode)
{
    BEGIN();
    hipStreamCaptureMode previous = self.capture_mode;
    self.capture_mode = *mode;
    *mode = previous;
    return call_end(hipSuccess);
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode)
{
    static uint64_t begun;

    BEGIN();
    stream = stream_resolve(stream);
    REQUIRE(!stream->legacy, hipErrorStreamCaptureUnsupported);
    REQUIRE(!capture_active(&stream->captured), hipErrorIllegalState);
    struct capture *capture = allocate(sizeof(*capture));
    *capture = (struct capture){
        .id = ++begun, .graph = graph_new(), .origin = stream, .mode = mode, .thread = &self};
    LIST_INSERT_HEAD(&captures, capture, link);
    stream->parent = NULL;
    place_merge(&stream->captured, &(struct capture_place){.id = capture->id});
    return call_end(hipSuccess);
}

/* Whatever a stream has added must lead to the origin's tail. */
static bool capture_is_joined(struct capture *capture)
{
    struct capture_place reached = {0};

    place_merge(&reached, &capture->origin->captured);
    for (size_t i = 0; i < reached.nodes.count; i++) {
        hipGraphNode_t node = reached.nodes.items[i];
        set_remove(&capture->unjoined, node);
        place_merge(&reached, &(struct capture_place){reached.id, node->leaders});
    }
    set_clear(&reached.nodes);
    return capture->unjoined.count == 0;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *pGraph)
{
    BEGIN();
    stream = stream_resolve(stream);
    struct capture *capture = capture_of(&stream->captured);
    REQUIRE(capture, hipErrorIllegalState);
    REQUIRE(capture->origin == stream, hipErrorStreamCaptureUnmatched);

    hipError_t code = capture_is_joined(capture) ? hipSuccess : hipErrorStreamCaptureUnjoined;
    if (capture->invalidated)
        code = hipErrorStreamCaptureInvalidated;
    *pGraph = code == hipSuccess ? capture->graph : NULL;
    if (code != hipSuccess)
        graph_free(capture->graph);
    LIST_REMOVE(capture, link);
    set_clear(&capture->unjoined);
    free(capture);
    return call_end(code);
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *captureStatus_out,
                                      unsigned long long *id_out, hipGraph_t *graph_out,
                                      const hipGraphNode_t **dependencies_out, size_t *numDependencies_out)
{
    BEGIN();
    stream = stream_resolve(stream);
    const struct capture *capture = capture_of(&stream->captured);
    REQUIRE(!dependencies_out == !numDependencies_out, hipErrorInvalidValue);
    if (!capture || capture->invalidated) {
        *captureStatus_out = capture ? hipStreamCaptureStatusInvalidated : hipStreamCaptureStatusNone;
        return call_end(hipSuccess);
    }
    *captureStatus_out = hipStreamCaptureStatusActive;
    if (id_out)
        *id_out = capture->id;
    if (graph_out)
        *graph_out = capture->graph;
    if (dependencies_out) {
        *dependencies_out = (hipGraphNode_t *)stream->captured.nodes.items;
        *numDependencies_out = stream->captured.nodes.count;
    }
    return call_end(hipSuccess);
}

hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t *dependencies,
                                              size_t numDependencies, unsigned flags)
{
    BEGIN();
    stream = stream_resolve(stream);
    const struct capture *capture = capture_of(&stream->captured);
    REQUIRE(capture, hipErrorIllegalState);
    for (size_t i = 0; i < numDependencies; i++)
        REQUIRE(set_has(&capture->graph->nodes, dependencies[i]), hipErrorInvalidValue);
    if (flags == hipStreamSetCaptureDependencies)
        set_clear(&stream->captured.nodes);
    for (size_t i = 0; i < numDependencies; i++)
        set_add(&stream->captured.nodes, dependencies[i]);
    return call_end(hipSuccess);
}
