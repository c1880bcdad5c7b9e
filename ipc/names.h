/* Converts the enums of shared layouts to text, for messages and for ferryctl. */
#pragma once

#define NAME_IN(names, index) ((index) < sizeof(names) / sizeof *(names) ? (names)[index] : "unknown")

/* Such as "AllReduce", "float32" and "sum". */
const char *operation_name(unsigned kind);
const char *type_name(unsigned type);
const char *operator_name(unsigned op);

/* Describes an error word's cause, as a phrase that can follow "rank 2". */
const char *failure_cause_text(unsigned cause);

/* For a queue's `failure`. */
const char *queue_failure_text(unsigned failure);
