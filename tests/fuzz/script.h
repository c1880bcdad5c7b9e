/*
 * An input is a script: bytes that choose steps and their arguments. Zeros choose what is valid, and a script
 * that has run out gives zeros. Fields are chosen by number, so a corpus outlives additions to the protocols.
 */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A message that lasts to the end of the block. */
#define MESSAGE(Type, name, ...)                                                                             \
    (&(Ferry__##Type){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__##name##__descriptor), __VA_ARGS__})
#define BYTES(object) ((ProtobufCBinaryData){sizeof(object), (uint8_t *)&(object)})

void script_start(const uint8_t *data, size_t size);
bool script_is_over(void);

/* While it is paused, it gives zeros. Returns whether it was. */
bool script_pause(bool pause);

uint8_t script_byte(void);
unsigned script_below(unsigned bound);

/* False for most bytes. */
bool script_dares(void);

/* Mostly small or next to a limit, but it can be any. */
uint64_t script_number(void);

/* May overwrite some of the bytes. */
void script_scribble(void *bytes, size_t size);

/* Zeroed memory that lasts until script_end(). */
void *script_alloc(size_t size);
void script_end(void);

/* spoil.c. Packs a message, after the script has had its chance to change fields of it, or its bytes. */
ProtobufCBinaryData script_pack(ProtobufCMessage *message);
