/* Job images keep their client for months. These frames are an older one's, byte for byte, and never change.
 */
#include "tests/daemon/wire.h"

#include <sys/socket.h>
#include <sys/un.h>

TestSuite(upgrade, .timeout = TEST_SECONDS, .init = sandbox_open);

#define SEND(socket, frame, fd)                                                                              \
    CHECK_EQ(frame_send_packed(socket, (const uint8_t *)(frame), sizeof(frame) - 1, &(int){fd}, (fd) >= 0), 0)

/* Version 1. Member 1 is the only rank of its communicator. */
static const char hello[] = "\x0a\x14\x08\x01\x10\x01\x1a\x05"
                            "0.1.0"
                            "\x21\x07\0\0\0\0\0\0\0";
static const char share[] = "\x32\x0a\x08\x01\x10\x00\x1a\x02hi\x20\x00";
static const char received[] = "\x38\x01";
static const char add[] =
    "\x5a\x26\x0a\x08\x08\x01\x10\x00\x18\x00\x20\x01\x12\x13\x08\x00\x10\x80\x20\x18\x40\x20\x00"
    "\x2a\x06malloc\x30\x00\x1a\x05plain";
static const char leave[] = "\x2a\x04\x08\x01\x10\x00";

static void join_send(int socket, uint64_t node)
{
    char join[] = "\x22\x48\x08\x01\x11NODENODE\x19\x09\0\0\0\0\0\0\0\x22\x20ssssssssssssssssssssssssssssssss"
                  "\x28\x00\x30\x01\x3a\x00\x42\x04host\x48\x01\x52\x00\x60\x00";
    int page = memfd_marked(4096, 1);
    memcpy(strchr(join, 'N'), &node, sizeof node);
    SEND(socket, join, page);
    CHECK(!close(page));
}

Test(upgrade, a_client_of_version_1_is_served_and_sent_nothing_newer)
{
    daemon_start(NULL);
    int socket = wire_open();
    SEND(socket, hello, -1);
    const Ferry__Welcome *welcome = wire_expect(socket, FERRY__NOTICE__BODY_WELCOME)->welcome;
    CHECK_EQ(welcome->version, 1);
    join_send(socket, welcome->node);
    CHECK_EQ(wire_expect(socket, FERRY__NOTICE__BODY_JOINED)->joined->roster->n_peers, 1);

    SEND(socket, add, -1);
    SEND(socket, share, -1);
    ProtobufCBinaryData data = wire_expect(socket, FERRY__NOTICE__BODY_SHARED)->shared->data;
    CHECK(data.len == 2 && !memcmp(data.data, "hi", 2));
    SEND(socket, received, -1);
    CHECK_EQ(wire_expect(socket, FERRY__NOTICE__BODY_EXCHANGED)->exchanged, 1);
    CHECK_EQ(status_number("buffers"), 1);

    SEND(socket, leave, -1);
    CHECK_EQ(wire_expect(socket, FERRY__NOTICE__BODY_LEFT)->left, 1);
    CHECK_EQ(status_number("ranks"), 0);
}

static void id_make(struct rank *rank)
{
    (void)rank;
    ncclUniqueId id;
    CHECK_FAILS(unique_id_make(&id), ncclSystemError, "(Ferry 9.9) chose protocol version 99");
    CHECK_CONTAINS(ncclGetLastError(NULL), "this library (Ferry " FERRY_VERSION ") speaks 1 to");
}

/* The test stands in for a daemon of a later release. */
Test(upgrade, the_library_names_both_releases_when_it_cannot_be_served)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/ferryd.sock", sandbox_dir());
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(listener >= 0 && !bind(listener, (struct sockaddr *)&address, sizeof address) &&
          !listen(listener, 1));
    struct job *job = job_start(&(struct job_options){.ranks = 1, .body = id_make});
    Ferry__Welcome welcome = FERRY__WELCOME__INIT;
    welcome.version = 99;
    welcome.release = "9.9";
    welcome.host = "";
    CHECK_EQ(frame_send(accept(listener, NULL, NULL), &NOTICE(WELCOME, welcome, &welcome)->base, NULL, 0), 0);
    job_finish(job);
}
