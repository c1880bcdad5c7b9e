/* Applies a connection's untrusted messages in the order of their numbers, and acknowledges them. */
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"
#include "daemon/net/libfabric/libfabric.h"

struct held_message {
    size_t size;
    char records[];
};

static const char *record_apply(struct net_link *link, const struct fabric_record *record, const char *data)
{
    if (record->kind > RECORD_VALUE || record->signal_op > SIGNAL_SET)
        return "a record of an unknown kind";
    if (record->size) {
        void *target = link->events->access(link, record->export_id, record->offset, record->size, NULL);
        uint64_t value;
        memcpy(&value, data, sizeof value);
        if (target && record->kind == RECORD_WRITE)
            memcpy(target, data, record->size);
        else if (!cpu_write_value(target, value, record->size,
                                  CPU_MARK(link, record->export_id, record->mark_offset,
                                           record->signal_op ? 0 : record->mark_value)))
            return "a write to memory that is not exported to it, or a value that is not aligned";
    }
    if (record->signal_op &&
        !cpu_signal_at(link, record->signal_op, record->signal_export_id, record->signal_offset,
                       record->signal_value, record->mark_offset, record->mark_value))
        return "a signal to a word that is not exported to it, or not aligned";
    return NULL;
}

static const char *message_apply(struct fabric_connection *connection, const char *records, size_t size)
{
    for (const char *end = records + size; records < end;) {
        struct fabric_record record;
        if ((size_t)(end - records) < sizeof record)
            return "a message that ends within a record";
        memcpy(&record, records, sizeof record);
        records += sizeof record;
        size_t padded = roundup((size_t)record.size, 8);
        if ((size_t)(end - records) < padded)
            return "a message that ends within a record";
        const char *error = record_apply(connection->link, &record, records);
        if (error)
            return error;
        records += padded;
    }
    connection->applied++;
    fabric_activate(connection, true);
    return NULL;
}

const char *responder_receive(struct fabric_connection *connection, uint64_t number, const char *records,
                              size_t size)
{
    struct fabric_link *link = fabric_link_of(connection);
    struct held_message **held = &connection->held[number % FABRIC_WINDOW];
    if (number - connection->applied >= FABRIC_WINDOW || *held)
        return "a message twice, or outside its window";
    if (number != connection->applied) {
        if ((link->held_bytes += size) > LIMIT_LINK_UNREAD_BYTES)
            return "more than 32 MiB of messages before their turn";
        *held = must_alloc(sizeof **held + size);
        (*held)->size = size;
        memcpy((*held)->records, records, size);
        return NULL;
    }
    const char *error = message_apply(connection, records, size);
    while (!error && *(held = &connection->held[connection->applied % FABRIC_WINDOW])) {
        error = message_apply(connection, (*held)->records, (*held)->size);
        link->held_bytes -= (*held)->size;
        free(*held);
        *held = NULL;
    }
    return error;
}

/* One acknowledgement covers all that a poll has applied. */
bool responder_advance(struct fabric_connection *connection)
{
    if (SLIST_EMPTY(&connection->iface->spare) ||
        !fabric_message_send(connection, connection->applied, sizeof(struct fabric_header)))
        return false;
    fabric_activate(connection, false);
    return true;
}
