/* Streams and events. Each refers to the last task that it stands for. */
#include <stdlib.h>

#include "tests/standin/work.h"

static struct set streams, events;

static hipStream_t stream_new(bool blocking)
{
    hipStream_t stream = allocate(sizeof(*stream));
    *stream = (struct ihipStream_t){.device = self.device, .blocking = blocking};
    set_add(&streams, stream);
    return stream;
}

hipStream_t stream_resolve(hipStream_t stream)
{
    static hipStream_t legacy[MAX_DEVICES];

    if (stream == hipStreamPerThread || stream == hipStreamLegacy || !stream) {
        hipStream_t *slot = stream == hipStreamPerThread ? &self.streams[self.device] : &legacy[self.device];
        if (!*slot)
            *slot = stream_new(true);
        (*slot)->legacy = stream != hipStreamPerThread;
        return *slot;
    }
    if (!set_has(&streams, stream))
        standin_abort("%p is no stream", (void *)stream);
    return stream;
}

hipEvent_t event_resolve(hipEvent_t event)
{
    if (!set_has(&events, event))
        standin_abort("%p is no event", (void *)event);
    return event;
}

/* The legacy stream and the blocking ones of its device wait for each other. */
void stream_append(hipStream_t stream, struct task *task)
{
    task_follow(task, stream->last);
    for (size_t i = 0; stream->blocking && i < streams.count; i++) {
        hipStream_t other = streams.items[i];
        if (other->blocking && other->device == stream->device && (other->legacy || stream->legacy))
            task_follow(task, other->last);
    }
    task_assign(&stream->last, task);
    task_start(task);
    task_put(task);
}

hipError_t stream_submit(hipStream_t stream, const struct action *action)
{
    if (capture_active(&stream->captured))
        return capture_add(stream, action);
    tasks_await_stall();
    stream_append(stream, task_new(action));
    return kernel_has_trapped() ? hipErrorLaunchFailure : hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags)
{
    BEGIN();
    *stream = stream_new(!(flags & hipStreamNonBlocking));
    counts.streams++;
    return call_end(hipSuccess);
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority)
{
    (void)priority;
    return hipStreamCreateWithFlags(stream, flags);
}

/* This waits for the stream's work, so an event that it recorded counts as complete from then on. */
hipError_t hipStreamDestroy(hipStream_t stream)
{
    BEGIN();
    REQUIRE(stream && stream != hipStreamLegacy && stream != hipStreamPerThread, hipErrorInvalidHandle);
    stream = stream_resolve(stream);
    (void)task_await(stream->last);
    set_remove(&streams, stream);
    set_clear(&stream->captured.nodes);
    task_put(stream->last);
    free(stream);
    counts.streams--;
    return call_end(hipSuccess);
}

static hipError_t stream_may_wait(hipStream_t stream)
{
    if (capture_active(&stream->captured))
        return capture_break(&stream->captured, hipErrorStreamCaptureUnsupported);
    return capture_permits();
}

hipError_t hipStreamSynchronize(hipStream_t stream)
{
    BEGIN();
    stream = stream_resolve(stream);
    STEP(stream_may_wait(stream));
    if (stream->legacy)
        stream_append(stream, task_new(&(struct action){0}));
    return call_end(task_await(stream->last));
}

hipError_t hipStreamQuery(hipStream_t stream)
{
    BEGIN();
    stream = stream_resolve(stream);
    STEP(stream_may_wait(stream));
    return call_end(task_query(stream->last));
}

hipError_t hipDeviceSynchronize(void)
{
    BEGIN();
    STEP(capture_permits());
    struct task *all = task_new(&(struct action){0});
    for (size_t i = 0; i < streams.count; i++)
        if (((hipStream_t)streams.items[i])->device == self.device)
            task_follow(all, ((hipStream_t)streams.items[i])->last);
    task_start(all);
    hipError_t code = task_await(all);
    task_put(all);
    return call_end(code);
}

/* HIP takes an event for captured if the stream that recorded it, however long ago, is capturing now. */
static bool event_seems_captured(hipEvent_t event)
{
    return set_has(&streams, event->stream) && capture_active(&event->stream->captured);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags)
{
    BEGIN();
    stream = stream_resolve(stream);
    REQUIRE(!flags, hipErrorInvalidValue);
    if (capture_active(&event_resolve(event)->captured) || capture_active(&stream->captured))
        return call_end(capture_wait(stream, event));
    REQUIRE(!event_seems_captured(event), hipErrorStreamCaptureIsolation);
    REQUIRE(!event->stream || set_has(&streams, event->stream), hipSuccess);
    struct task *task = task_new(&(struct action){0});
    task_follow(task, event->last);
    stream_append(stream, task);
    return call_end(hipSuccess);
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags)
{
    BEGIN();
    *event = allocate(sizeof(**event));
    **event = (struct ihipEvent_t){.device = self.device, .timed = !(flags & hipEventDisableTiming)};
    set_add(&events, *event);
    counts.events++;
    return call_end(hipSuccess);
}

hipError_t hipEventDestroy(hipEvent_t event)
{
    BEGIN();
    set_remove(&events, event_resolve(event));
    set_clear(&event->captured.nodes);
    task_put(event->last);
    free(event);
    counts.events--;
    return call_end(hipSuccess);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream)
{
    BEGIN();
    stream = stream_resolve(stream);
    REQUIRE(event_resolve(event)->device == stream->device, hipErrorInvalidHandle);
    capture_record(event, stream);
    event->stream = stream;
    if (!capture_active(&stream->captured)) {
        stream_append(stream, task_new(&(struct action){0}));
        task_assign(&event->last, stream->last);
    }
    return call_end(hipSuccess);
}

static hipError_t event_may_wait(hipEvent_t event)
{
    if (event_resolve(event)->stream && !set_has(&streams, event->stream))
        standin_abort("HIP would read the destroyed stream that recorded event %p", (void *)event);
    if (event_seems_captured(event))
        return capture_break(&event->stream->captured, hipErrorCapturedEvent);
    return capture_permits();
}

hipError_t hipEventQuery(hipEvent_t event)
{
    BEGIN();
    STEP(event_may_wait(event));
    return call_end(task_done(event->last) ? task_await(NULL) : hipErrorNotReady);
}

hipError_t hipEventSynchronize(hipEvent_t event)
{
    BEGIN();
    STEP(event_may_wait(event));
    return call_end(task_await(event->last));
}

hipError_t hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t stop)
{
    BEGIN();
    REQUIRE(event_resolve(start)->timed && event_resolve(stop)->timed && start->last && stop->last,
            hipErrorInvalidHandle);
    REQUIRE(start->last->done && stop->last->done, hipErrorNotReady);
    *ms = (float)(stop->last->done_at - start->last->done_at);
    return call_end(hipSuccess);
}
