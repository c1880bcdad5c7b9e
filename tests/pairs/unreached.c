/* What the files under test refer to, and call neither before a join has ended nor to close a link. */
#include <stdlib.h>

#define UNREACHED(name)                                                                                      \
    void name(void)                                                                                          \
    {                                                                                                        \
        abort();                                                                                             \
    }

UNREACHED(rkey_unpack)
UNREACHED(transfers_add)
UNREACHED(transfers_advance)
UNREACHED(verbs_error)
UNREACHED(worker_watch)
