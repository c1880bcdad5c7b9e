/*
 * NCCL_COMM_ID: an id that holds only an address, which every rank can make for itself.
 *
 * 1. In its init, rank 0 makes an ordinary id, and sends it to whoever connects to that address.
 * 2. The other ranks connect, retrying until rank 0 is there, and join with the id that they receive.
 * 3. Rank 0 closes the port when its join ends. No other rank's init can have succeeded by then, since each
 *    goes on to an all-gather, so the next communicator may use the same address.
 *
 * The port belongs to rank 0's process, and so to the job's network namespace, whichever daemon serves it.
 * The id is sent in the clear. With FERRY_COMM_SECRET, the ranks use a digest of its secret and that text.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <pwd.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

enum {
    RETRY_MS = 50,
    TRY_MS = 5000,
    /* Unless FERRY_CONNECT_TIMEOUT is set. Rank 0 may still be starting, and NCCL gives it about a minute. */
    FETCH_MS = 120000,
};

/* Hashes that tell jobs apart when they use the same address by mistake. 0 means unknown. */
struct job_identity {
    uint64_t uid, user_name, slurm_job, has_secret;
};

/* What rank 0 sends. */
struct id_offer {
    struct unique_id id;
    struct job_identity job;
};

struct id_server {
    int socket;
    pthread_t thread;
    atomic_bool stopping;
    struct id_offer offer;
};

struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    };
    socklen_t size;
    char text[INET6_ADDRSTRLEN + sizeof "[]:65535"];
};

/* After a failed join, a rank may try again before rank 0 has stopped handing out the old id. */
static _Atomic uint64_t failed_comm = UINT64_MAX;

/* Addresses. */

static ncclResult_t host_resolve(const char *setting, const char *host, struct unique_id *id)
{
    struct addrinfo *found;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return error_set(ncclInvalidArgument, "NCCL_COMM_ID=%.300s: cannot resolve the host: %s", setting,
                         gai_strerror(error));
    if (found->ai_family == AF_INET6) {
        const struct sockaddr_in6 *six = (const void *)found->ai_addr;
        id->address.family = 6;
        id->scope = six->sin6_scope_id;
        memcpy(id->address.ip, &six->sin6_addr, sizeof six->sin6_addr);
    } else {
        const struct sockaddr_in *four = (const void *)found->ai_addr;
        id->address.family = 4;
        memcpy(id->address.ip, &four->sin_addr, sizeof four->sin_addr);
    }
    freeaddrinfo(found);
    return ncclSuccess;
}

ncclResult_t fixed_id_parse(const char *setting, struct unique_id *id)
{
    char host[NI_MAXHOST];
    int end = 0;
    static_assert(sizeof host > 1024, "the formats fit");
    sscanf(setting, *setting == '[' ? "[%1024[^]]]:%n" : "%1024[^:]:%n", host, &end);
    long port = end ? strtol(setting + end, NULL, 10) : 0;
    if (port < 1 || port > UINT16_MAX || strchr(setting + end, ':'))
        return error_set(
            ncclInvalidArgument,
            "NCCL_COMM_ID=%.300s: expected IPV4:PORT, [IPV6]:PORT or HOST:PORT, with a port from 1 "
            "to 65535",
            setting);
    id->address.port = htons((uint16_t)port);
    return host_resolve(setting, host, id);
}

static struct endpoint endpoint_of(const struct unique_id *id)
{
    const struct address *address = &id->address;
    struct endpoint endpoint;
    char ip[INET6_ADDRSTRLEN];
    if (address->family == 6) {
        endpoint.six = (struct sockaddr_in6){
            .sin6_family = AF_INET6, .sin6_port = address->port, .sin6_scope_id = id->scope};
        memcpy(&endpoint.six.sin6_addr, address->ip, sizeof endpoint.six.sin6_addr);
        endpoint.size = sizeof endpoint.six;
    } else {
        endpoint.four = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = address->port};
        memcpy(&endpoint.four.sin_addr, address->ip, sizeof endpoint.four.sin_addr);
        endpoint.size = sizeof endpoint.four;
    }
    inet_ntop(endpoint.any.sa_family, address->ip, ip, sizeof ip);
    snprintf(endpoint.text, sizeof endpoint.text, address->family == 6 ? "[%s]:%u" : "%s:%u", ip,
             ntohs(address->port));
    return endpoint;
}

/* Connecting sockets need SO_REUSEADDR too: the kernel may give one the port that rank 0 is about to bind. */
static int socket_open(const struct endpoint *endpoint, int flags)
{
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return fd;
}

/* Jobs. */

static uint64_t text_digest(const char *text)
{
    return text && *text ? hash_bytes(0, text, strlen(text)) : 0;
}

static struct job_identity job_identity_own(void)
{
    char buffer[4096];
    struct passwd entry, *user = NULL;
    getpwuid_r(geteuid(), &entry, buffer, sizeof buffer, &user);
    return (struct job_identity){.uid = geteuid(),
                                 .user_name = text_digest(user ? user->pw_name : NULL),
                                 .slurm_job = text_digest(getenv("SLURM_JOB_ID")),
                                 .has_secret = setting_text(SETTING_FERRY_COMM_SECRET) != NULL};
}

/* Returns NULL, or how rank 0's job differs from this rank's. A user's uid may differ between nodes. */
static const char *job_identity_compare(struct job_identity root, struct job_identity own)
{
    if (root.has_secret != own.has_secret)
        return root.has_secret ? "has FERRY_COMM_SECRET set, and this rank does not"
                               : "does not have FERRY_COMM_SECRET set, and this rank does";
    if (own.has_secret)
        return NULL;
    if (root.uid != own.uid && (!own.user_name || root.user_name != own.user_name))
        return "belongs to another user";
    if (root.slurm_job && own.slurm_job && root.slurm_job != own.slurm_job)
        return "belongs to another Slurm job";
    return NULL;
}

/* Rank 0. */

/* The offer fits in a new socket's buffer and nothing is read, so no connection can block another. */
static void *server_run(void *argument)
{
    struct id_server *server = argument;
    while (!server->stopping) {
        int caller = accept4(server->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (caller >= 0) {
            send(caller, &server->offer, sizeof server->offer, MSG_NOSIGNAL);
            close(caller);
        } else if (!server->stopping) {
            poll(NULL, 0, RETRY_MS);
        }
    }
    return NULL;
}

static ncclResult_t server_start(struct id_server *server, struct member *member)
{
    static atomic_bool warned;
    struct endpoint endpoint = endpoint_of(&member->id);
    if ((server->socket = socket_open(&endpoint, 0)) < 0 ||
        bind(server->socket, &endpoint.any, endpoint.size) != 0 || listen(server->socket, SOMAXCONN) != 0)
        return error_from_errno(
            "rank 0 cannot listen at %s (NCCL_COMM_ID), which must be an address of its node "
            "with a port that no other job or init is using",
            endpoint.text);
    server->offer.job = job_identity_own();
    if (!server->offer.job.has_secret && !atomic_exchange(&warned, true))
        log_always("NCCL_COMM_ID is set and FERRY_COMM_SECRET is not, so anyone who can reach %s can join "
                   "this job until all its ranks have. Give all ranks the same FERRY_COMM_SECRET.",
                   endpoint.text);
    TRY(unique_id_make_public(member, &server->offer.id));
    if ((errno = background_thread_start(&server->thread, server_run, server)))
        return error_from_errno("cannot start the thread that listens at NCCL_COMM_ID");
    return ncclSuccess;
}

static void server_free(struct id_server *server)
{
    if (server->socket >= 0)
        close(server->socket);
    free(server);
}

static ncclResult_t id_serve(struct member *member)
{
    struct id_server *server = calloc(1, sizeof *server);
    if (!server)
        return error_from_errno("cannot allocate a rank");
    ncclResult_t result = server_start(server, member);
    if (result == ncclSuccess)
        member->id_server = server;
    else
        server_free(server);
    return result;
}

/* Unlike close(), shutdown() wakes the thread, and frees the port even if a forked child holds the socket. */
void fixed_id_close(struct member *member)
{
    struct id_server *server = member->id_server;
    if (member->call_result == ncclRemoteError && !member->id.ancestor)
        failed_comm = member->id.comm;
    if (!server)
        return;
    server->stopping = true;
    shutdown(server->socket, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    server_free(server);
    member->id_server = NULL;
}

/* The other ranks. */

struct fetch {
    struct member *member;
    struct endpoint endpoint;
    int64_t timeout_ms;
    struct stopwatch waited;
    bool cancelled;
};

/* Waits up to RETRY_MS for `fd`, which may be -1. Returns false once cancelled or timed out. */
static bool fetch_pause(struct fetch *fetch, int fd)
{
    char awaited[LIMIT_REASON_BYTES];
    poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, RETRY_MS);
    snprintf(awaited, sizeof awaited, "rank 0 to answer at %s (NCCL_COMM_ID)", fetch->endpoint.text);
    pthread_mutex_lock(&session.lock);
    warning_print_if_due(fetch->member, awaited);
    fetch->cancelled = fetch->member->cancelled;
    pthread_mutex_unlock(&session.lock);
    return !fetch->cancelled && stopwatch_read(&fetch->waited) < fetch->timeout_ms;
}

/* Returns 0 or an errno. */
static int offer_receive(struct fetch *fetch, int fd, struct id_offer *offer)
{
    if (connect(fd, &fetch->endpoint.any, fetch->endpoint.size) != 0 && errno != EINPROGRESS)
        return errno;
    int64_t until = monotonic_ms() + TRY_MS;
    for (size_t size = 0; size < sizeof *offer;) {
        ssize_t got = recv(fd, (char *)offer + size, sizeof *offer - size, 0);
        if (got > 0)
            size += (size_t)got;
        else if (got == 0 || errno != EAGAIN)
            return got ? errno : ECONNRESET;
        else if (!fetch_pause(fetch, fd) || monotonic_ms() >= until)
            return ETIMEDOUT;
    }
    return 0;
}

static ncclResult_t offer_accept(const struct fetch *fetch, const struct id_offer *offer)
{
    if (!unique_id_is_readable(&offer->id) || unique_id_is_fixed(&offer->id))
        return error_set(ncclInvalidUsage, "what answers at %s (NCCL_COMM_ID) is not this release of Ferry",
                         fetch->endpoint.text);
    const char *difference = job_identity_compare(offer->job, job_identity_own());
    if (difference)
        return error_set(
            ncclInvalidUsage,
            "the rank 0 at %s (NCCL_COMM_ID) %s; give each job its own port, or if this is one job, "
            "give all its ranks the same FERRY_COMM_SECRET",
            fetch->endpoint.text, difference);
    fetch->member->id_is_fetched = offer->job.has_secret;
    return unique_id_adopt_public(fetch->member, &offer->id);
}

static ncclResult_t id_fetch(struct member *member)
{
    long long timeout_ms =
        setting_is_set(SETTING_FERRY_CONNECT_TIMEOUT) ? setting_int(SETTING_FERRY_CONNECT_TIMEOUT) : FETCH_MS;
    struct fetch fetch = {.member = member, .endpoint = endpoint_of(&member->id), .timeout_ms = timeout_ms};
    int error;
    do {
        struct id_offer offer;
        int fd = socket_open(&fetch.endpoint, SOCK_NONBLOCK);
        if (fd < 0)
            return error_from_errno("cannot make a socket for NCCL_COMM_ID");
        error = offer_receive(&fetch, fd, &offer);
        close(fd);
        if (!error && offer.id.comm == failed_comm)
            error = ESTALE;
        if (!error)
            return offer_accept(&fetch, &offer);
    } while (fetch_pause(&fetch, -1));
    if (fetch.cancelled)
        return error_set(ncclInvalidUsage, "the communicator was aborted while rank %u waited", member->rank);
    errno = error;
    return error_from_errno("rank 0 did not answer at %s (NCCL_COMM_ID) within %g s (FERRY_CONNECT_TIMEOUT)",
                            fetch.endpoint.text, (double)timeout_ms / 1e3);
}

ncclResult_t fixed_id_resolve(struct member *member)
{
    ncclUniqueId alone;
    if (member->ranks == 1) {
        TRY(unique_id_make_local(&alone));
        return unique_id_read(&alone, &member->id);
    }
    pthread_mutex_lock(&session.lock);
    session.fixed_address = member->id.address;
    pthread_mutex_unlock(&session.lock);
    return member->rank == 0 ? id_serve(member) : id_fetch(member);
}
