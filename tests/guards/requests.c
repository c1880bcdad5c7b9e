/* Builds requests, and reads their replies. */
#include "tests/guards/requests.h"
#include "ipc/transports.h"

#include <sys/socket.h>

void requests_settle(int socket)
{
    Ferry__Leave leave = FERRY__LEAVE__INIT;
    wire_send(socket, REQUEST(LEAVE, leave, &leave), -1);
    wire_expect(socket, FERRY__NOTIFICATION__BODY_LEFT);
}

void packet_send(int socket, const void *bytes, size_t size, int fd, size_t count)
{
    struct cmsghdr *header = calloc(1, CMSG_SPACE(count * sizeof fd));
    *header = (struct cmsghdr){CMSG_LEN(count * sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    for (size_t i = 0; i < count; i++)
        memcpy(CMSG_DATA(header) + i * sizeof fd, &fd, sizeof fd);
    struct msghdr packet = {.msg_iov = &(struct iovec){(void *)bytes, size},
                            .msg_iovlen = 1,
                            .msg_control = header,
                            .msg_controllen = CMSG_SPACE(count * sizeof fd)};
    CHECK_EQ(sendmsg(socket, &packet, MSG_NOSIGNAL), size);
    free(header);
}

Ferry__NetOptions options_of(unsigned port)
{
    Ferry__NetOptions options = FERRY__NET_OPTIONS__INIT;
    options.interfaces = "=lo";
    options.family = 4;
    options.first_port = options.last_port = port;
    options.connect_timeout = options.peer_timeout = TEST_SECONDS * 1000;
    return options;
}

const Ferry__IdCreated *invite_ask(int socket, uint64_t comm, unsigned port)
{
    static uint8_t secret[PROTOCOL_SECRET_BYTES];
    Ferry__NetOptions options = options_of(port);
    Ferry__CreateId invite = FERRY__CREATE_ID__INIT;
    invite.comm = comm;
    invite.secret = (ProtobufCBinaryData){sizeof secret, secret};
    invite.options = &options;
    wire_send(socket, REQUEST(CREATE_ID, create_id, &invite), -1);
    return wire_expect(socket, FERRY__NOTIFICATION__BODY_ID_CREATED)->id_created;
}

void segment_send(int socket, uint64_t serial, uint64_t size, int fd)
{
    Ferry__Segment segment = FERRY__SEGMENT__INIT;
    segment.serial = serial;
    segment.size = size;
    segment.has_descriptor = fd >= 0;
    wire_send(socket, REQUEST(SEGMENT, segment, &segment), fd);
}

const char *call_ask(int socket, Ferry__NetworkCall *call, int fd)
{
    call->member_id = call->member_id ? call->member_id : 1;
    call->call = 1;
    wire_send(socket, REQUEST(NETWORK, network, call), fd);
    const char *failure = wire_expect(socket, FERRY__NOTIFICATION__BODY_NETWORK)->network->failure;
    return failure ? failure : "";
}

int line_ask(int socket, uint64_t member)
{
    int ends[2];
    Ferry__NicOptions requested = FERRY__NIC_OPTIONS__INIT;
    Ferry__NetworkOpen open = FERRY__NETWORK_OPEN__INIT;
    open.transports = 1 << TRANSPORT_TCP;
    open.options = &requested;
    Ferry__NetworkCall *call = NETWORK_CALL(OPEN, open, &open);
    call->member_id = member;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    const char *refusal = call_ask(socket, call, ends[1]);
    CHECKF(!*refusal && !close(ends[1]), "%s", refusal);
    return ends[0];
}

Ferry__KeyAdd key_of(uint32_t key, uint64_t serial, uint64_t segment_size, size_t count)
{
    static uint64_t serials[LIMIT_REGION_SEGMENTS + 1];
    Ferry__KeyAdd add = FERRY__KEY_ADD__INIT;
    add.key = key;
    add.size = segment_size * count;
    add.serials = serials;
    while (add.n_serials < count)
        serials[add.n_serials++] = serial;
    return add;
}

int queue_memfd(void)
{
    return memfd_marked(QUEUE_BYTES, QUEUE_VERSION);
}

const char *queue_ask(int socket, uint64_t member, uint32_t number, int fd)
{
    Ferry__QueueOpen open = FERRY__QUEUE_OPEN__INIT;
    open.number = number;
    Ferry__NetworkCall *call = NETWORK_CALL(QUEUE_OPEN, queue_open, &open);
    call->member_id = member;
    return call_ask(socket, call, fd);
}
