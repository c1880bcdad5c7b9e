/* Sends requests and checks notifications. */
#include "tests/daemon/wire.h"

#include "ipc/location.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>

int wire_open(void)
{
    char fault[LOCATION_ERROR_BYTES];
    struct location location;
    sandbox_open();
    CHECKF(!location_find_private(&location, fault), "%s", fault);
    int socket = location_connect(&location, fault);
    CHECKF(socket >= 0 && !fcntl(socket, F_SETFL, 0), "%s", fault);
    return socket;
}

int wire_hello(uint64_t *node)
{
    int socket = wire_open();
    Ferry__Hello hello = hello_of(1);
    wire_send(socket, REQUEST(HELLO, hello, &hello), -1);
    const Ferry__Welcome *welcome = wire_expect(socket, FERRY__NOTIFICATION__BODY_WELCOME)->welcome;
    if (node)
        *node = welcome->node;
    return socket;
}

void wire_send(int socket, const Ferry__Request *request, int fd)
{
    CHECK_EQ(frame_send(socket, &request->base, &fd, fd >= 0), 0);
}

static int wire_receive(int socket, const Ferry__Notification **notification)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    static ProtobufCMessage *message;
    static struct frame_fds fds;
    if (message)
        frame_free(message, &fds);
    message = NULL;
    CHECKF(poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, SOON * 1000) == 1,
           "the daemon is silent");
    int result = frame_receive(socket, &ferry__notification__descriptor, buffer, &message, &fds);
    *notification = (const Ferry__Notification *)message;
    return result;
}

const Ferry__Notification *wire_next(int socket)
{
    const Ferry__Notification *notification;
    do {
        int result = wire_receive(socket, &notification);
        CHECKF(result == 0, "no notice came: %s", strerror(-result));
    } while (notification->body_case == FERRY__NOTIFICATION__BODY_WARNING); /* as of a silent node */
    return notification;
}

const Ferry__Notification *wire_expect(int socket, Ferry__Notification__BodyCase kind)
{
    const Ferry__Notification *notification = wire_next(socket);
    CHECKF(notification->body_case == kind, "notice %d came in place of %d: %s", notification->body_case,
           kind,
           notification->body_case == FERRY__NOTIFICATION__BODY_REFUSAL ? notification->refusal->text : "");
    return notification;
}

void wire_expect_end(int socket, const char *text)
{
    const Ferry__Notification *notification = wire_expect(socket, FERRY__NOTIFICATION__BODY_REFUSAL);
    CHECK_EQ(notification->refusal->member_id, 0);
    CHECK_CONTAINS(notification->refusal->text, text);
    CHECK_EQ(wire_receive(socket, &notification), -EPIPE);
    CHECK(!close(socket));
}

Ferry__Join wire_join(uint64_t node)
{
    static uint8_t secret[PROTOCOL_SECRET_BYTES];
    static uint64_t comms;
    Ferry__Join join = FERRY__JOIN__INIT;
    join.member_id = join.ranks = 1;
    join.node = node;
    join.comm = ++comms;
    join.secret = (ProtobufCBinaryData){sizeof(secret), secret};
    join.name = join.backend = join.bus_id = "";
    return join;
}

int wire_joined(void)
{
    uint64_t node;
    int socket = wire_hello(&node), page = memfd_marked(STATUS_PAGE_BYTES, 0);
    Ferry__Join join = wire_join(node);
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    wire_expect(socket, FERRY__NOTIFICATION__BODY_JOINED);
    CHECK(!close(page));
    return socket;
}
