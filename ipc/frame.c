/* Sends and receives frames. */
#include "ipc/frame.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(LIMIT_FRAME_FDS * sizeof(int))];
};

int frame_send_packed(int socket, const void *data, size_t size, const int *fds, size_t fd_count)
{
    if (size > LIMIT_FRAME_BYTES || fd_count > LIMIT_FRAME_FDS)
        return -EMSGSIZE;
    union control control;
    struct msghdr packet = {.msg_iov = &(struct iovec){(void *)data, size}, .msg_iovlen = 1};
    if (fd_count) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(control.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
        packet.msg_control = &control;
        packet.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &packet, MSG_NOSIGNAL)) < 0 ? -errno : 0;
}

int frame_send(int socket, const ProtobufCMessage *message, const int *fds, size_t fd_count)
{
    uint8_t small[1024];
    size_t size = protobuf_c_message_get_packed_size(message);
    uint8_t *data = size <= sizeof small ? small : malloc(size);
    if (!data)
        return -ENOMEM;
    int result = frame_send_packed(socket, data, protobuf_c_message_pack(message, data), fds, fd_count);
    if (data != small)
        free(data);
    return result;
}

static void fds_collect(struct msghdr *packet, struct frame_fds *fds)
{
    *fds = (struct frame_fds){.lost = packet->msg_flags & MSG_CTRUNC};
    const struct cmsghdr *header = CMSG_FIRSTHDR(packet);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        fds->count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(fds->list, CMSG_DATA(header), fds->count * sizeof(int));
    }
}

static int frame_read(int socket, int flags, const ProtobufCMessageDescriptor *type, uint8_t *buffer,
                      ProtobufCMessage **message, struct frame_fds *fds)
{
    *fds = (struct frame_fds){0};
    union control control;
    struct msghdr packet = {.msg_iov = &(struct iovec){buffer, LIMIT_FRAME_BYTES},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket, &packet, flags | MSG_CMSG_CLOEXEC));
    /* A peer that closed with input unread causes one ECONNRESET, ahead of the frames that it had sent. */
    if (size < 0 && errno == ECONNRESET)
        size = TEMP_FAILURE_RETRY(recvmsg(socket, &packet, flags | MSG_CMSG_CLOEXEC));
    if (size < 0)
        return -errno;

    fds_collect(&packet, fds);
    int result = size == 0 ? -EPIPE : packet.msg_flags & MSG_TRUNC ? -EMSGSIZE : 0;
    if (!result && !(*message = protobuf_c_message_unpack(type, NULL, (size_t)size, buffer)))
        result = -EBADMSG;
    return result;
}

int frame_receive(int socket, const ProtobufCMessageDescriptor *type, uint8_t *buffer,
                  ProtobufCMessage **message, struct frame_fds *fds)
{
    int result = frame_read(socket, 0, type, buffer, message, fds);
    if (result)
        frame_fds_close(fds);
    return result;
}

int frame_peek(int socket, const ProtobufCMessageDescriptor *type, uint8_t *buffer,
               ProtobufCMessage **message, struct frame_fds *fds)
{
    return frame_read(socket, MSG_PEEK, type, buffer, message, fds);
}

void frame_skip(int socket)
{
    if (recv(socket, NULL, 0, MSG_DONTWAIT) < 0 && errno == ECONNRESET)
        recv(socket, NULL, 0, MSG_DONTWAIT);
}

int frame_take(struct frame_fds *fds, size_t index)
{
    if (index >= fds->count)
        return -1;
    int fd = fds->list[index];
    fds->list[index] = -1;
    return fd;
}

void frame_fds_close(struct frame_fds *fds)
{
    for (size_t i = 0; i < fds->count; i++)
        if (fds->list[i] >= 0)
            close(fds->list[i]);
    fds->count = 0;
}

void frame_free(ProtobufCMessage *message, struct frame_fds *fds)
{
    protobuf_c_message_free_unpacked(message, NULL);
    frame_fds_close(fds);
}
