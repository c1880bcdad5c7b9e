/* How a communicator would run a call. libferry.so exports this for ferry-bench of the same release alone. */
#pragma once

#include "libclient/algo/tuning_file.h"

enum { SELECTION_MAX_RIVALS = 16 };

struct selection_answer {
    struct selection_key key;
    uint32_t most_channels; /* that any call can have */
    char algorithm[TUNING_NAME_BYTES];
    enum tuning_protocol protocol;
    uint32_t channels, channel_limit; /* the second as a row would name it */

    /* All algorithms of its collective. */
    uint32_t rival_count;
    struct selection_rival {
        const char *name;
        bool has_ll, reorders;
    } rivals[SELECTION_MAX_RIVALS];
};

/* For a tunable collective, on one node. The other arguments are as in its call. */
__attribute__((visibility("default"))) ncclResult_t ferrySelectionInternal(ncclComm_t comm, uint32_t kind,
                                                                           size_t count, ncclDataType_t type,
                                                                           struct selection_answer *answer);
