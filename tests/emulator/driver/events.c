/* The driver's events, on which ROCr sleeps until a signal changes. */
#include <errno.h>
#include <pthread.h>
#include <sys/param.h>
#include <time.h>

#include "tests/emulator/driver/driver.h"

/* Events have no age here, so a waiter can miss one that another has taken. It then looks again this soon. */
enum { LONGEST_WAIT_MILLISECONDS = 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct event {
    bool exists, set, auto_reset;
} events[KFD_SIGNAL_EVENT_LIMIT];

int event_create(struct kfd_ioctl_create_event_args *args)
{
    uint32_t id = 1;
    pthread_mutex_lock(&lock);
    while (id < LENGTH(events) && events[id].exists)
        id++;
    if (id < LENGTH(events))
        events[id] = (struct event){.exists = true, .auto_reset = args->auto_reset};
    pthread_mutex_unlock(&lock);
    args->event_id = args->event_trigger_data = args->event_slot_index = id;
    args->event_page_offset = (uint64_t)2 << 62;
    return id < LENGTH(events) ? 0 : ENOSPC;
}

int event_destroy(uint32_t id)
{
    if (id >= LENGTH(events))
        return EINVAL;
    pthread_mutex_lock(&lock);
    events[id] = (struct event){0};
    pthread_mutex_unlock(&lock);
    return 0;
}

int event_set(uint32_t id, bool set)
{
    if (id >= LENGTH(events))
        return EINVAL;
    pthread_mutex_lock(&lock);
    events[id].set = set;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&changed);
    return 0;
}

static bool events_take(const struct kfd_event_data *list, uint32_t count)
{
    bool any = false;
    for (uint32_t index = 0; index < count; index++) {
        struct event *event = &events[list[index].event_id % LENGTH(events)];
        any |= event->set;
        event->set &= !event->auto_reset;
    }
    return any;
}

int events_wait(struct kfd_ioctl_wait_events_args *args)
{
    uint64_t end = MIN(args->timeout, LONGEST_WAIT_MILLISECONDS) * (uint64_t)1000000;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    end += (uint64_t)now.tv_nsec;
    struct timespec deadline = {now.tv_sec + (time_t)(end / 1000000000), (long)(end % 1000000000)};

    pthread_mutex_lock(&lock);
    while (!events_take((const void *)args->events_ptr, args->num_events))
        if (pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) != 0)
            break;
    pthread_mutex_unlock(&lock);
    args->wait_result = KFD_IOC_WAIT_RESULT_COMPLETE;
    return 0;
}
