/*
 * Starts operations and reports their completions in a random order, refuses some for now, and adds the
 * messages of a stranger. Data for a GPU is reported complete, but lands only when its region is next read.
 * A write of FABRIC_SHIM_BAD_SIZE bytes fails.
 */
#include <string.h>

#include "tests/fabric_shim/shim.h"

enum { CONTEXT_MARK = 0x5c };

struct operation {
    struct fi_context2 real_context;
    struct operation *next;
    enum { OPERATION_RECEIVE, OPERATION_SEND, OPERATION_READ, OPERATION_WRITE } kind;
    enum { STATE_HELD, STATE_STARTED, STATE_COMPLETE, STATE_UNFLUSHED } state;
    struct fi_context2 *context; /* the daemon's, or NULL if it expects no completion */
    int error;
    struct iovec local;
    fi_addr_t peer;
    struct fi_rma_iov remote;
    uint64_t unflushed_key; /* of the GPU's region that it changes, or 0 */
    char *target;           /* of a read into a GPU, which lands in `copy` */
    char copy[];
};

static bool chance(struct domain *domain, unsigned one_in)
{
    domain->random = domain->random * 6364136223846793005 + 1442695040888963407;
    return (domain->random >> 33) % one_in == 0;
}

/* Returns the bytes behind an address of the daemon's. */
static char *local_check(struct domain *domain, const struct iovec *local, void *descriptor, uint64_t access)
{
    const struct region *region = descriptor;
    uintptr_t start = (uintptr_t)local->iov_base;
    REQUIRE(region && region->domain == domain && region->access & access &&
            region->fid.key != FI_KEY_NOTAVAIL);
    REQUIRE(start >= region->start && start + local->iov_len <= region->start + region->size);
    return region->bytes + (start - region->start);
}

static struct operation *operation_add(struct domain *domain, struct operation wanted, bool copies)
{
    struct operation *operation = malloc(sizeof *operation + (copies ? wanted.local.iov_len : 0));
    *operation = wanted;
    if (copies)
        operation->local.iov_base = memcpy(operation->copy, wanted.local.iov_base, wanted.local.iov_len);
    if (wanted.context)
        memset(wanted.context, CONTEXT_MARK, sizeof *wanted.context);
    REQUIRE(!wanted.context || wanted.kind == OPERATION_RECEIVE || ++domain->transmits <= QUEUE_SIZE);
    operation->next = domain->operations;
    return domain->operations = operation;
}

ssize_t shim_recv(struct fid_ep *endpoint, void *buffer, size_t size, void *descriptor, fi_addr_t from,
                  void *context)
{
    struct domain *domain = endpoint->fid.context;
    struct iovec local = {buffer, size};
    local_check(domain, &local, descriptor, FI_RECV);
    if (chance(domain, 16))
        return -FI_EAGAIN;
    operation_add(
        domain,
        (struct operation){.kind = OPERATION_RECEIVE, .context = context, .local = local, .peer = from},
        false);
    return 0;
}

ssize_t shim_sendmsg(struct fid_ep *endpoint, const struct fi_msg *message, uint64_t flags)
{
    struct domain *domain = endpoint->fid.context;
    REQUIRE(flags == FI_COMPLETION && message->iov_count == 1 && message->msg_iov->iov_len <= MAX_SEND_BYTES);
    local_check(domain, message->msg_iov, message->desc[0], FI_SEND);
    struct operation send = {.kind = OPERATION_SEND, .local = *message->msg_iov, .peer = message->addr};
    if (chance(domain, 16)) {
        struct operation *forged = operation_add(domain, send, true);
        forged->copy[0] ^= 1;
        if (chance(domain, 2))
            forged->local.iov_len = 7;
        return -FI_EAGAIN;
    }
    send.context = message->context;
    operation_add(domain, send, false);
    return 0;
}

static ssize_t rma_add(struct fid_ep *endpoint, const struct fi_msg_rma *message, bool reads)
{
    struct domain *domain = endpoint->fid.context;
    const struct region *region = message->desc[0];
    size_t size = message->msg_iov->iov_len;
    REQUIRE(message->iov_count == 1 && message->rma_iov_count == 1 && size == message->rma_iov->len);
    REQUIRE(size <= MAX_RMA_BYTES && message->rma_iov->key != FI_KEY_NOTAVAIL);
    char *bytes = local_check(domain, message->msg_iov, message->desc[0], reads ? FI_READ : FI_WRITE);
    if (chance(domain, 16))
        return -FI_EAGAIN;
    struct operation rma = {.kind = reads ? OPERATION_READ : OPERATION_WRITE,
                            .context = message->context,
                            .local = {bytes, size},
                            .peer = message->addr,
                            .remote = *message->rma_iov};
    rma.remote.addr -= rma.remote.key >> KEY_PAGE_SHIFT << PAGE_SHIFT;
    const char *bad_size = getenv("FABRIC_SHIM_BAD_SIZE");
    if (!reads && bad_size && size == strtoul(bad_size, NULL, 10)) {
        rma.state = STATE_COMPLETE;
        rma.error = FI_EHOSTUNREACH;
    } else if (reads && region->on_gpu) {
        rma.unflushed_key = region->fid.key;
        rma.target = bytes;
    } else if (!reads && rma.remote.key & KEY_ON_GPU) {
        rma.unflushed_key = rma.remote.key;
        rma.state = STATE_COMPLETE;
    }
    operation_add(domain, rma, rma.unflushed_key);
    return 0;
}

ssize_t shim_readmsg(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags)
{
    REQUIRE(flags == FI_COMPLETION);
    return rma_add(endpoint, message, true);
}

ssize_t shim_writemsg(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags)
{
    REQUIRE(flags == (FI_COMPLETION | FI_DELIVERY_COMPLETE));
    return rma_add(endpoint, message, false);
}

/* Lands what a read must not pass. Returns whether all of that has landed. */
static bool gpu_flush(struct domain *domain, const struct operation *read)
{
    bool landed = true;
    for (struct operation *earlier = domain->operations; earlier; earlier = earlier->next) {
        if (earlier->context || earlier->unflushed_key != read->remote.key ||
            (!earlier->target && earlier->peer != read->peer))
            continue;
        if (earlier->state == STATE_UNFLUSHED && earlier->target)
            memcpy(earlier->target, earlier->copy, earlier->local.iov_len);
        if (earlier->state == STATE_UNFLUSHED)
            earlier->state = earlier->target ? STATE_COMPLETE : STATE_HELD;
        landed = false;
    }
    return landed;
}

static void operation_start(struct domain *domain, struct operation *operation)
{
    struct fid_ep *endpoint = domain->endpoint;
    struct iovec *local = &operation->local;
    struct fi_msg_rma rma = {local, &(void *){NULL}, 1, operation->peer, &operation->remote, 1, operation, 0};
    ssize_t result = -FI_EAGAIN;
    if (operation->kind == OPERATION_RECEIVE)
        result =
            real_ops.msg->recv(endpoint, local->iov_base, local->iov_len, NULL, operation->peer, operation);
    else if (operation->kind == OPERATION_SEND)
        result =
            real_ops.msg->send(endpoint, local->iov_base, local->iov_len, NULL, operation->peer, operation);
    else if (operation->kind == OPERATION_WRITE)
        result = real_ops.rma->writemsg(endpoint, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    else if (gpu_flush(domain, operation))
        result = real_ops.rma->readmsg(endpoint, &rma, FI_COMPLETION);
    if (result != -FI_EAGAIN) {
        operation->state = result ? STATE_COMPLETE : STATE_STARTED;
        operation->error = (int)-result;
    }
}

static void completions_collect(struct fid_cq *cq)
{
    for (;;) {
        union {
            struct fi_cq_err_entry known; /* which starts as the other formats do */
            char newer[256];
        } entry = {.newer = {0}};
        ssize_t count = real_ops.cq->read(cq, &entry, 1);
        if (count == -FI_EAVAIL)
            count = real_ops.cq->readerr(cq, &entry.known, 0);
        if (count != 1)
            return;
        struct operation *operation = entry.known.op_context;
        if (!operation)
            continue;
        operation->state = STATE_COMPLETE;
        operation->error = entry.known.err;
        if (operation->kind == OPERATION_RECEIVE)
            operation->local.iov_len = entry.known.len;
    }
}

static void operation_report(struct domain *domain, struct operation *operation,
                             struct fi_cq_msg_entry *entry)
{
    struct fi_context2 marked;
    REQUIRE(memcmp(operation->context, memset(&marked, CONTEXT_MARK, sizeof marked), sizeof marked) == 0);
    memset(operation->context, 0, sizeof marked);
    *entry = (struct fi_cq_msg_entry){.op_context = operation->context, .len = operation->local.iov_len};
    if (operation->error)
        domain->error = (struct fi_cq_err_entry){.op_context = operation->context, .err = operation->error};
    domain->transmits -= operation->kind != OPERATION_RECEIVE;
    operation->context = NULL;
    if (operation->unflushed_key && !operation->error)
        operation->state = STATE_UNFLUSHED;
}

ssize_t shim_cq_read(struct fid_cq *cq, void *entries, size_t max)
{
    struct domain *domain = cq->fid.context;
    size_t count = 0;
    REQUIRE(domain->endpoint);
    if (domain_is_down(domain))
        return -FI_EAGAIN;
    completions_collect(cq);
    for (struct operation **at = &domain->operations, *operation; (operation = *at);) {
        if (operation->state == STATE_HELD && chance(domain, 3)) {
            operation_start(domain, operation);
        } else if (operation->state == STATE_COMPLETE && operation->context && count < max &&
                   !domain->error.err && chance(domain, 3)) {
            operation_report(domain, operation, (struct fi_cq_msg_entry *)entries + count);
            count += !operation->error;
        }
        if (operation->state == STATE_COMPLETE && !operation->context) {
            *at = operation->next;
            free(operation);
        } else {
            at = &operation->next;
        }
    }
    return count ? (ssize_t)count : domain->error.err ? -FI_EAVAIL : -FI_EAGAIN;
}

ssize_t shim_cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    struct domain *domain = cq->fid.context;
    REQUIRE(!flags && domain->error.err);
    *entry = domain->error;
    domain->error.err = 0;
    return 1;
}

bool operations_are_held(const struct domain *domain)
{
    const struct operation *operation = domain->operations;
    while (operation && operation->state != STATE_HELD && operation->state != STATE_COMPLETE)
        operation = operation->next;
    return operation || domain->error.err;
}

void operations_drop(struct domain *domain)
{
    for (struct operation *operation; (operation = domain->operations); free(operation))
        domain->operations = operation->next;
    domain->transmits = 0;
    domain->error.err = 0;
}
