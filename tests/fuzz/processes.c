/* Connections to the daemon: what goes out on them, and how what comes back is answered. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/server/server.h"
#include "tests/fuzz/fakes.h"
#include "tests/fuzz/ranks.h"

enum { MOST_FDS = LIMIT_FRAME_FDS + 2 };

struct process processes[PROCESSES + 1];

static ProtobufCBinaryData latest[PROCESSES + 1];

static int memfd_seal(size_t size, unsigned flags, int seals)
{
    int fd = memfd_create("fuzz", MFD_ALLOW_SEALING | flags);
    if (fd < 0 && flags)
        return memfd_seal(size, 0, seals);
    CHECK(fd >= 0 && ftruncate(fd, (off_t)size) == 0 && fcntl(fd, F_ADD_SEALS, seals) == 0);
    return fd;
}

int memfd_make(size_t size)
{
    return memfd_seal(size, 0, F_SEAL_SHRINK | F_SEAL_GROW);
}

static int descriptor_make(int proper)
{
    static const int seals[] = {F_SEAL_SHRINK, 0, F_SEAL_GROW | F_SEAL_SEAL, F_SEAL_SHRINK | F_SEAL_WRITE};
    unsigned kind = script_below(10);
    int pair[2];
    if (kind < COUNT(seals))
        return memfd_seal(script_number() % (8 << 20), 0, seals[kind]);
    if (kind == 4)
        return memfd_seal(1 << 30, MFD_HUGETLB, F_SEAL_SHRINK);
    if (kind >= 8)
        return proper < 0 ? eventfd(0, 0) : dup(proper);
    CHECK((kind == 5 ? pipe(pair) : socketpair(AF_UNIX, kind == 6 ? SOCK_STREAM : SOCK_SEQPACKET, 0, pair)) ==
          0);
    close(pair[1]);
    return pair[0];
}

/* Unlike frame_send(), it keeps to no limit. */
static void packet_send(int socket, ProtobufCBinaryData data, const int *fds, size_t count)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MOST_FDS * sizeof(int))];
    } control = {.bytes = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(control.bytes + CMSG_LEN(0), fds, count * sizeof(int));
    sendmsg(socket,
            &(struct msghdr){.msg_iov = &(struct iovec){data.data, data.len},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0},
            0);
}

static void request_write(struct process *process, Ferry__Request *request, int fd)
{
    ProtobufCBinaryData data = latest[process - processes] = script_pack(&request->base);
    if (script_byte() < 0xe0) {
        packet_send(process->end.fd, data, &fd, fd >= 0);
        return;
    }
    int fds[MOST_FDS] = {0};
    size_t count = (1 + script_below(2 * MOST_FDS)) % (MOST_FDS + 1);
    for (size_t at = 0; at < count; at++)
        fds[at] = at ? dup(fds[0]) : descriptor_make(fd);
    packet_send(process->end.fd, data, fds, count);
    while (count)
        close(fds[--count]);
}

static void notification_answer(struct process *process, const Ferry__Notification *notification,
                                size_t fd_count)
{
    if (fd_count)
        request_write(process, REQUEST(FD_ACK, fd_ack, (uint32_t)fd_count), -1);
    if (notification->body_case == FERRY__NOTIFICATION__BODY_REPORT && notification->report->next) {
        Ferry__Query *query =
            MESSAGE(Query, query, .subject = process->subject, .cursor = notification->report->next);
        request_write(process, REQUEST(QUERY, query, query), -1);
    }
    if (notification->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION)
        request_write(
            process,
            REQUEST(IMPORT_RESULT, import_result,
                    MESSAGE(ImportResult, import_result, .name = notification->import_region->name)),
            -1);
    for (size_t at = 0; notification->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL &&
                        at < notification->allgather_local->n_rank_ids;
         at++)
        request_write(process,
                      REQUEST(ALLGATHER_ACK, allgather_ack, notification->allgather_local->rank_ids[at]), -1);
}

static void on_notification(struct end *end)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    struct process *process = CONTAINER_OF(end, struct process, end);
    ProtobufCMessage *message;
    struct frame_fds fds;
    int result;
    while ((result = frame_receive(end->fd, &ferry__notification__descriptor, buffer, &message, &fds)) == 0) {
        const Ferry__Notification *notification = (const Ferry__Notification *)message;
        reached.notifications |= (uint64_t)1 << notification->body_case % 64;
        if (process->mood != MOOD_SILENT)
            notification_answer(process, notification, fds.count);
        frame_free(message, &fds);
    }
    CHECK(result == -EAGAIN || result == -EPIPE);
    if (result == -EPIPE)
        process_drop(process);
}

static void process_connect(struct process *process)
{
    static const uid_t uids[PROCESSES + 1] = {1000, 1001, 0, 1000, 1002};
    int pair[2], number = (int)(process - processes);
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, pair) == 0);
    setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &(int){LIMIT_FRAME_BYTES}, sizeof(int));
    fakes.caller = (struct ucred){.pid = 1 + number, .uid = uids[number]};
    fakes.pidfd = -1;
    client_open(pair[0], &request_handlers);
    process->pidfd = fakes.pidfd;
    end_open(&process->end, pair[1], &process->mood, on_notification);
}

static void hello_write(struct process *process)
{
    Ferry__Hello hello = hello_of(1 + (uint64_t)(process - processes));
    request_write(process, REQUEST(HELLO, hello, &hello), -1);
}

void request_send(struct process *process, Ferry__Request *request, int fd)
{
    if (!process->end.open) {
        bool paused = script_pause(true);
        process_connect(process);
        hello_write(process);
        script_pause(paused);
    }
    request_write(process, request, fd);
}

void process_drop(struct process *process)
{
    if (process->end.open && process->pidfd >= 0)
        close(process->pidfd);
    end_close(&process->end);
    latest[process - processes] = (ProtobufCBinaryData){0};
}

/* Steps. */

static struct process *process_pick(void)
{
    return &processes[script_below(PROCESSES)];
}

void process_hello(void)
{
    struct process *process = process_pick();
    if (!process->end.open)
        process_connect(process);
    hello_write(process);
}

void process_hang_up(void)
{
    process_drop(process_pick());
}

/* A child of it still has the socket. */
void process_exit(void)
{
    const struct process *process = process_pick();
    if (process->end.open)
        eventfd_write(process->pidfd, 1);
}

void process_turn(void)
{
    struct process *process = process_pick();
    process->mood = script_below(MOOD_COUNT);
}

void process_repeat(void)
{
    const struct process *process = process_pick();
    for (unsigned count = script_byte(); process->end.open && count; count--)
        packet_send(process->end.fd, latest[process - processes], &(int){-1}, 0);
}
