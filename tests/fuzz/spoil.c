/* Changes any field of any message as the script says, going by protobuf-c's descriptors. */
#include <string.h>
#include <sys/param.h>

#include "ipc/limits.h"
#include "tests/fuzz/script.h"

enum { MOST_EDITS = 6, MOST_ITEMS = 600, MOST_BYTES = LIMIT_FRAME_BYTES + 8 };

static void message_spoil(ProtobufCMessage *message);

static size_t value_size(const ProtobufCFieldDescriptor *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_BYTES:
        return sizeof(ProtobufCBinaryData);
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        return 8;
    default:
        return 4;
    }
}

static ProtobufCMessage *message_make(const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage *message = script_alloc(type->sizeof_message);
    protobuf_c_message_init(type, message);
    for (const ProtobufCFieldDescriptor *field = type->fields; field < type->fields + type->n_fields; field++)
        if (field->type == PROTOBUF_C_TYPE_MESSAGE && field->label == PROTOBUF_C_LABEL_REQUIRED)
            *(void **)((char *)message + field->offset) = message_make(field->descriptor);
    return message;
}

/* A copy with a terminating zero: of another size, or the script's own bytes, or scribbled on. */
static ProtobufCBinaryData bytes_spoil(ProtobufCBinaryData old)
{
    unsigned way = script_below(3);
    uint64_t size = way == 0 ? old.len : way == 1 ? script_number() : script_below(64);
    ProtobufCBinaryData new = {.len = way ? MIN(size, MOST_BYTES) : size};
    new.data = memset(script_alloc(new.len + 1), 'x', new.len);
    if (old.len)
        memcpy(new.data, old.data, MIN(old.len, new.len));
    for (size_t at = 0; way == 2 && at < new.len; at++)
        new.data[at] = script_byte();
    if (way == 0 && new.len) {
        size_t at = script_byte() % new.len;
        new.data[at] = script_byte();
    }
    return new;
}

static void value_spoil(const ProtobufCFieldDescriptor *field, void *value)
{
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        ProtobufCMessage **inner = value, *copy = message_make(field->descriptor);
        *inner = *inner ? memcpy(copy, *inner, copy->descriptor->sizeof_message) : copy;
        message_spoil(copy);
    } else if (field->type == PROTOBUF_C_TYPE_STRING) {
        char **text = value;
        *text = (char *)bytes_spoil((ProtobufCBinaryData){*text ? strlen(*text) : 0, (uint8_t *)*text}).data;
    } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
        *(ProtobufCBinaryData *)value = bytes_spoil(*(ProtobufCBinaryData *)value);
    } else {
        memcpy(value, &(uint64_t){script_number()}, value_size(field));
    }
}

/* A list that grows repeats its items. */
static void list_spoil(const ProtobufCFieldDescriptor *field, size_t *count, char **items)
{
    size_t size = value_size(field), old = *count;
    bool resizes = !old || script_below(2);
    uint64_t wanted = resizes ? script_number() : old;
    *count = MIN(wanted, MOST_ITEMS);
    char *list = script_alloc(*count * size);
    for (size_t at = 0; at < *count; at++)
        if (old)
            memcpy(list + at * size, *items + at % old * size, size);
        else if (field->type == PROTOBUF_C_TYPE_MESSAGE)
            ((void **)list)[at] = at ? *(void **)list : message_make(field->descriptor);
        else if (field->type == PROTOBUF_C_TYPE_STRING)
            ((char **)list)[at] = "";
    *items = list;
    if (!resizes)
        value_spoil(field, list + script_below((unsigned)old) * size);
}

static void message_spoil(ProtobufCMessage *message)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    uint8_t choice = script_byte();
    const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field(type, choice % 32);
    if (!field && !type->n_fields)
        return;
    field = field ? field : &type->fields[choice % 32 % type->n_fields];
    void *value = (char *)message + field->offset, *quantifier = (char *)message + field->quantifier_offset;
    bool removes = choice >= 0xe0 && field->label == PROTOBUF_C_LABEL_OPTIONAL;
    uint32_t presence = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF ? field->id : 1;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        list_spoil(field, quantifier, value);
        return;
    }
    if (removes || (field->quantifier_offset && *(uint32_t *)quantifier != presence))
        memset(value, 0, value_size(field));
    if (field->quantifier_offset)
        *(uint32_t *)quantifier = removes ? 0 : presence;
    if (!removes)
        value_spoil(field, value);
}

/* A message's one body is what is mostly worth changing. */
static ProtobufCMessage *body_find(ProtobufCMessage *message)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    for (const ProtobufCFieldDescriptor *field = type->fields; field < type->fields + type->n_fields; field++)
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && field->type == PROTOBUF_C_TYPE_MESSAGE &&
            *(uint32_t *)((char *)message + field->quantifier_offset) == field->id)
            return *(ProtobufCMessage **)((char *)message + field->offset);
    return message;
}

ProtobufCBinaryData script_pack(ProtobufCMessage *message)
{
    uint8_t way = script_byte();
    for (int edit = 0; way >= 0xa0 && way < 0xf8 && edit < MOST_EDITS; edit++, way = script_byte()) {
        ProtobufCMessage *body = way < 0xf0 ? body_find(message) : message;
        message_spoil(way < 0xc0 ? body_find(body) : body);
    }
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > 2 * MOST_BYTES)
        return (ProtobufCBinaryData){MOST_BYTES, script_alloc(MOST_BYTES)};
    ProtobufCBinaryData packed = {size, script_alloc(size)};
    protobuf_c_message_pack(message, packed.data);
    return way >= 0xf8 ? bytes_spoil(packed) : packed;
}
