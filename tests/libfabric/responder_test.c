/* What a responder makes of messages that are out of order or malformed. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"
#include "tests/support/check.h"

TestSuite(responder, .timeout = 20);

enum { EXPORT_ID = 7 };

static _Alignas(16) uint64_t words[4];

/* The rest of the daemon. */

void *must_alloc(size_t size)
{
    return calloc(1, size);
}

void fabric_activate(struct fabric_connection *connection, bool active)
{
    connection->active = active;
}

bool fabric_message_send(struct fabric_connection *connection, uint64_t number, size_t size)
{
    (void)connection, (void)number, (void)size;
    return false;
}

static void *words_access(struct net_link *link, uint64_t id, uint64_t offset, uint64_t size, void **hold)
{
    (void)link, (void)hold;
    return id == EXPORT_ID && offset <= sizeof words && size <= sizeof words - offset ? (char *)words + offset
                                                                                      : NULL;
}

static const struct transport_events events = {.access = words_access};
static struct fabric_link state;
static struct net_link net = {.events = &events, .state = &state};
static struct fabric_connection connection = {.link = &net, .responds = true};

/* The message is on the heap and has no spare bytes, so that a sanitizer sees a read past its end. */
static const char *receive(uint64_t number, struct fabric_record record, size_t size)
{
    char *message = memset(malloc(size), 0xff, size);
    memcpy(message, &record, size < sizeof record ? size : sizeof record);
    const char *error = responder_receive(&connection, number, message, size);
    free(message);
    return error ? error : "";
}

static const char *signal_receive(uint64_t number, enum signal_op op, uint64_t value)
{
    struct fabric_record record = {.signal_op = op, .signal_export_id = EXPORT_ID, .signal_value = value};
    return receive(number, record, sizeof record);
}

Test(responder, applies_messages_in_the_order_of_their_numbers)
{
    for (uint64_t number = FABRIC_WINDOW - 1; number > 0; number--)
        CHECK(!*signal_receive(number, number == 5 ? SIGNAL_SET : SIGNAL_ADD, number));
    CHECK(!words[0] && !connection.applied && !connection.active);
    CHECK_CONTAINS(signal_receive(3, SIGNAL_ADD, 1), "twice");
    CHECK_CONTAINS(signal_receive(FABRIC_WINDOW, SIGNAL_ADD, 1), "outside its window");
    CHECK(!*signal_receive(0, SIGNAL_ADD, 1000));
    CHECK_EQ(words[0], (5 + FABRIC_WINDOW - 1) * (FABRIC_WINDOW - 5) / 2);
    CHECK(connection.applied == FABRIC_WINDOW && connection.active && !state.held_bytes);
    CHECK_CONTAINS(signal_receive(0, SIGNAL_ADD, 1), "twice");
}

Test(responder, holds_a_bounded_amount)
{
    state.held_bytes = LIMIT_LINK_UNREAD_BYTES;
    CHECK_CONTAINS(signal_receive(1, SIGNAL_ADD, 1), "32 MiB");
}

Test(responder, refuses_bad_records)
{
    enum { HEAD = sizeof(struct fabric_record) };
    static const struct {
        struct fabric_record record;
        size_t size;
        const char *error;
    } cases[] = {
        {{0}, HEAD - 1, "ends within"},
        {{.size = 1, .export_id = EXPORT_ID}, HEAD + 1, "ends within"},
        {{.size = UINT32_MAX, .export_id = EXPORT_ID}, HEAD + 8, "ends within"},
        {{.kind = RECORD_VALUE + 1}, HEAD, "unknown kind"},
        {{.signal_op = SIGNAL_SET + 1, .signal_export_id = EXPORT_ID}, HEAD, "unknown kind"},
        {{.size = 8, .export_id = EXPORT_ID + 1}, HEAD + 8, "not exported"},
        {{.size = 8, .export_id = EXPORT_ID, .offset = sizeof words - 7}, HEAD + 8, "not exported"},
        {{.kind = RECORD_VALUE, .size = 8, .export_id = EXPORT_ID, .offset = 4}, HEAD + 8, "not aligned"},
        {{.kind = RECORD_VALUE, .size = 16, .export_id = EXPORT_ID}, HEAD + 16, "not aligned"},
        {{.signal_op = SIGNAL_SET, .signal_value = 1}, HEAD, "a signal to"},
        {{.signal_op = SIGNAL_ADD, .signal_export_id = EXPORT_ID, .signal_offset = 4, .signal_value = 1},
         HEAD,
         "a signal to"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        CHECK_CONTAINS(receive(0, cases[i].record, cases[i].size), cases[i].error);
    CHECK(!connection.applied && !(words[0] | words[1] | words[2] | words[3]));
}
