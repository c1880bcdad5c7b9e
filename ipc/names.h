/* Puts the numbers of a signature into words, for messages and for ferryctl. */
#pragma once

#define NAME_IN(names, index) ((index) < sizeof(names) / sizeof *(names) ? (names)[index] : "unknown")

/* Such as "AllReduce", "float32" and "sum". */
const char *operation_name(unsigned kind);
const char *type_name(unsigned type);
const char *operator_name(unsigned op);
