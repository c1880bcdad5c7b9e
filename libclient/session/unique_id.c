/* Makes, derives and checks the ids of communicators. */
#include <assert.h>
#include <string.h>
#include <sys/random.h>

#include "ipc/hash.h"
#include "libclient/error.h"
#include "libclient/session/session.h"

#define ID_MAGIC {'F', 'e', 'r', 'r', 'y', 'I', 'D'}

enum { ID_VERSION = 1 };

static_assert(sizeof(struct unique_id) == sizeof(ncclUniqueId), "the layout is shared between releases");

static ncclResult_t node_learn(uint64_t *node)
{
    uint64_t mark;
    TRY(session_want(&mark));
    while (!session.connected)
        TRY(session_wait(NULL, mark));
    session.kept = true;
    *node = session.node;
    return ncclSuccess;
}

ncclResult_t unique_id_make(ncclUniqueId *id)
{
    struct unique_id fields = {.magic = ID_MAGIC, .version = ID_VERSION};
    if (getrandom(&fields.comm, sizeof fields.comm, 0) != sizeof fields.comm ||
        getrandom(fields.secret, sizeof fields.secret, 0) != sizeof fields.secret)
        return error_from_errno("cannot get random bytes");
    session_prepare();
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = node_learn(&fields.node);
    pthread_mutex_unlock(&session.lock);
    if (result == ncclSuccess)
        memcpy(id, &fields, sizeof *id);
    return result;
}

ncclResult_t unique_id_read(const ncclUniqueId *id, struct unique_id *fields)
{
    static const char magic[] = ID_MAGIC;
    memcpy(fields, id, sizeof *fields);
    if (memcmp(fields->magic, magic, sizeof magic) != 0)
        return error_set(ncclInvalidArgument,
                         "the unique id was not made by Ferry's ncclGetUniqueId: it is another "
                         "library's, or was not filled in; every rank must load Ferry");
    if (fields->version != ID_VERSION)
        return error_set(ncclInvalidArgument,
                         "the unique id has version %d, and this release of Ferry reads %d", fields->version,
                         ID_VERSION);
    return ncclSuccess;
}

/* The parent's id may have been logged, so a child's secret is the key that only the parent's ranks were
 * given. */
void member_child_id(const struct member *parent, uint64_t serial, int colour, int leader, ncclUniqueId *id)
{
    (void)leader;
    struct unique_id fields = parent->id;
    fields.comm = hash_word(hash_word(hash_word(0, parent->id.comm), serial), (uint32_t)colour);
    memcpy(fields.secret, parent->key, sizeof fields.secret);
    memcpy(id, &fields, sizeof *id);
}
