/* Keeps each segment's descriptor or IPC handle for the ranks that will import it. */
#include "daemon/regcache/segments.h"

#include <stdlib.h>
#include <string.h>

void (*segment_mapping_release)(struct segment_mapping *mapping);

const char *segments_serve_add(struct client *client, const Ferry__Segment *message, struct frame_fds *fds)
{
    if (message->handle.len > LIMIT_HANDLE_BYTES)
        return "a segment whose handle has more than 256 bytes";
    if (!fds->lost && fds->count != !!message->has_descriptor)
        return "a segment with a bad export";
    if (table_find(&client->segments, message->serial))
        return "a segment that is cached already";
    struct account *account = &client->account;
    const char *refusal =
        fds->lost ? accounts_out_of_descriptors() : account_charge(account, RESOURCE_SEGMENTS, 1);
    if (!refusal && (refusal = account_charge(account, RESOURCE_CACHE_DESCRIPTORS, fds->count)))
        account_refund(account, RESOURCE_SEGMENTS, 1);
    if (refusal) {
        free(client->segment_refusal);
        client->segment_refusal = must_copy(refusal, LIMIT_REASON_BYTES);
        return NULL;
    }
    struct cached_segment *segment = must_alloc(sizeof *segment + message->handle.len);
    *segment = (struct cached_segment){.client = client,
                                       .references = 1,
                                       .serial = message->serial,
                                       .size = message->size,
                                       .fd = frame_take(fds, 0),
                                       .offset = message->offset,
                                       .slot_size = message->slot_size,
                                       .handle_size = message->handle.len};
    if (segment->handle_size)
        memcpy(segment->handle, message->handle.data, segment->handle_size);
    must(table_add(&client->segments, segment->serial, segment));
    return NULL;
}

struct cached_segment *segment_get(struct client *client, uint64_t serial)
{
    struct cached_segment *segment = table_find(&client->segments, serial);
    if (segment)
        segment->references++;
    return segment;
}

void segment_put(struct cached_segment *segment)
{
    if (--segment->references)
        return;
    account_refund(&segment->client->account, RESOURCE_SEGMENTS, 1);
    account_refund(&segment->client->account, RESOURCE_CACHE_DESCRIPTORS, segment->fd >= 0);
    blocking_queue_close_fd(segment->client->blocking_queue, segment->fd);
    segment_mapping_release(segment->mapping);
    free(segment);
}

const char *segments_serve_release(struct client *client, uint64_t serial)
{
    struct cached_segment *segment = table_remove(&client->segments, serial);
    if (segment)
        segment_put(segment);
    return NULL;
}

void segments_forget(struct client *client)
{
    struct cached_segment *segment;
    TABLE_EACH (&client->segments, segment)
        segment_put(segment);
    table_free(&client->segments);
    free(client->segment_refusal);
}
