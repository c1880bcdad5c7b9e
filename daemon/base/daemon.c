/* Allocation, timers, mapping of clients' memory, and /proc queries. */
#include "daemon/base/daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

struct node node;

void must(bool allocated)
{
    if (allocated)
        return;
    fputs("ferryd: out of memory\n", stderr);
    _exit(EXIT_FAILURE);
}

void *must_alloc(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    must(memory);
    return memory;
}

char *must_copy(const char *text, size_t size)
{
    char *copy = strndup(text, size - 1);
    must(copy);
    return copy;
}

char *must_format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    must(vasprintf(&text, format, arguments) >= 0);
    va_end(arguments);
    return text;
}

void text_make_printable(char *text)
{
    for (char *at = text; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
}

struct event *must_event(int fd, short what, event_callback_fn callback, void *argument)
{
    struct event *event = event_new(node.events, fd, what, callback, argument);
    must(event);
    return event;
}

void event_arm(struct event *event, int milliseconds)
{
    must(event_add(event, &(struct timeval){milliseconds / 1000, milliseconds % 1000 * 1000L}) == 0);
}

void timer_ensure(struct event **timer, event_callback_fn callback, int milliseconds)
{
    if (!*timer)
        *timer = must_event(-1, 0, callback, event_self_cbarg());
    if (!event_pending(*timer, EV_TIMEOUT, NULL))
        event_arm(*timer, milliseconds);
}

/* Huge pages are refused, because touching a hole raises SIGBUS when their pool is empty. */
void *sealed_map_at(int fd, uint64_t offset, size_t size, bool writable)
{
    struct stat status;
    struct statfs kind;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) != 0 || (size_t)status.st_size < size ||
        (size_t)status.st_size - size < offset ||
        (fstatfs(fd, &kind) == 0 && kind.f_type == HUGETLBFS_MAGIC)) {
        errno = EINVAL;
        return NULL;
    }
    void *memory = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, (off_t)offset);
    return memory == MAP_FAILED ? NULL : memory;
}

void *sealed_map(int fd, size_t size, bool writable)
{
    return sealed_map_at(fd, 0, size, writable);
}

/* Field `number` of /proc/PID/stat, counted as in proc(5), given the parenthesis that ends field 2. */
static uint64_t stat_field(const char *at, int number)
{
    for (int field = 2; at && field < number; field++)
        at = strchr(at + 1, ' ');
    return at ? strtoull(at, NULL, 10) : 0;
}

enum { STAT_BYTES = 1024 };

/* Returns the parenthesis that ends field 2, or NULL. */
static const char *stat_read(int pid, char text[STAT_BYTES])
{
    snprintf(text, STAT_BYTES, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    ssize_t length = read(fd, text, STAT_BYTES - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    return strrchr(text, ')');
}

uint64_t process_started(int pid)
{
    enum { FIELD_THREADS = 20, FIELD_START = 22 };
    char text[STAT_BYTES];
    const char *name_end = stat_read(pid, text);
    if (!name_end || (strncmp(name_end, ") Z", 3) == 0 && stat_field(name_end, FIELD_THREADS) <= 1))
        return 0;
    return stat_field(name_end, FIELD_START);
}

bool process_is_stopped(int pid)
{
    char text[STAT_BYTES];
    const char *name_end = stat_read(pid, text);
    return name_end && (strncmp(name_end, ") T", 3) == 0 || strncmp(name_end, ") t", 3) == 0);
}
