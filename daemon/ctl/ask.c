/* Talks to the daemon. It never starts one. */
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/frame.h"

enum { PATIENCE_SECONDS = 10 };

static struct daemon reached;

/* NAME.sock stands for this version's NAME.vN.sock, so that a script needs no change when N does. */
static void place_from_path(const char *path, struct place *place)
{
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path, *suffix = strrchr(file, '.');
    const char *version = suffix ? memrchr(file, '.', (size_t)(suffix - file)) : NULL;
    if (version && (version[1] != 'v' || version + 2 == suffix ||
                    version + 2 + strspn(version + 2, "0123456789") != suffix))
        version = NULL;
    const char *end = version ? version : suffix;
    if (!suffix || strcmp(suffix, ".sock") != 0 || end - file >= PLACE_NAME_BYTES)
        die("--socket takes the path of a daemon's .sock file, not `%s`", path);
    if (version && strcmp(version, PROTOCOL_SUFFIX ".sock") != 0)
        die("%s is for another version of the protocol than %d; use that daemon's own ferryctl", path,
            PROTOCOL_VERSION);
    place->kind = PLACE_CHOSEN;
    snprintf(place->folder, sizeof place->folder, "%.*s", slash ? (int)(slash - path) + (slash == path) : 1,
             slash ? path : ".");
    snprintf(place->name, sizeof place->name, "%.*s", (int)(end - file), file);
}

/* A job under Slurm or NCCL_HOSTID has a socket that this shell's environment does not select. */
__attribute__((noreturn)) static void absence_explain(const char *fault, bool has_folder)
{
    static glob_t found;
    if (chdir(reached.place.folder) == 0 && glob("*" PROTOCOL_SUFFIX ".sock", 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (strcmp(found.gl_pathv[i], place_file(&reached.place, "sock").text) != 0)
                die("%s; --socket chooses another, such as %s/%s", fault, reached.place.folder,
                    found.gl_pathv[i]);
    char other[PATH_MAX];
    if (reached.place.kind == PLACE_DEFAULT && place_find_other_version(other))
        die("%s; the daemon at %s is of another version, so use its own ferryctl", fault, other);
    if (!has_folder)
        die("no daemon is running: %s", fault);
    die("%s; the library starts one when a job needs it", fault);
}

#define FAULT(...) (snprintf(fault, PLACE_FAULT_BYTES, __VA_ARGS__), NULL)

/* The daemon may have refused and closed before a request was sent, so its answer is read in any case. */
static Ferry__Notice *answer_await(Ferry__Notice__BodyCase expected, char *fault)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    static ProtobufCMessage *message;
    struct frame_fds fds;
    if (poll(&(struct pollfd){.fd = reached.socket, .events = POLLIN}, 1, PATIENCE_SECONDS * 1000) == 0)
        return FAULT("the daemon at %.512s/%s did not answer within %d s", reached.place.folder,
                     place_file(&reached.place, "sock").text, PATIENCE_SECONDS);
    int result = frame_receive(reached.socket, &ferry__notice__descriptor, buffer, &message, &fds);
    if (result)
        return FAULT("the daemon did not answer: %s",
                     result == -EPIPE ? "it closed the connection" : strerror(-result));
    frame_fds_close(&fds);
    Ferry__Notice *notice = (Ferry__Notice *)message;
    if (notice->body_case == FERRY__NOTICE__BODY_REFUSAL)
        return FAULT("the daemon refused: %.512s", notice->refusal->text);
    if (notice->body_case != expected)
        return FAULT("the daemon gave an answer that this release does not know");
    return notice;
}

int daemon_try(const struct options *options, const struct daemon **daemon, char *fault)
{
    static Ferry__Notice *greeting;
    *daemon = &reached;
    if (greeting)
        return 0;
    if (options->socket)
        place_from_path(options->socket, &reached.place);
    else if (place_find(&reached.place, fault) != 0)
        return -EINVAL;
    place_await_restore(&reached.place);
    if ((reached.socket = place_connect(&reached.place, fault)) < 0)
        return reached.socket;

    Ferry__Hello hello = hello_of(0);
    frame_send(reached.socket, &REQUEST(HELLO, hello, &hello)->base, NULL, 0);
    if (!(greeting = answer_await(FERRY__NOTICE__BODY_WELCOME, fault)))
        return -EPROTO;
    reached.welcome = greeting->welcome;
    return 0;
}

const struct daemon *daemon_reach(const struct options *options)
{
    char fault[PLACE_FAULT_BYTES];
    const struct daemon *daemon;
    int result = daemon_try(options, &daemon, fault);
    if (result == -ENOENT || result == -ECONNREFUSED)
        absence_explain(fault, result == -ECONNREFUSED);
    if (result)
        die("%s", fault);
    return daemon;
}

/* The daemon makes the next page while this one is taken. */
void daemon_ask(const struct options *options, Ferry__Query__Subject subject,
                void (*take)(const Ferry__Report *report, void *context), void *context)
{
    char fault[PLACE_FAULT_BYTES];
    Ferry__Query query = options->filter;
    query.subject = subject;
    frame_send(daemon_reach(options)->socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
    for (bool more = true; more;) {
        Ferry__Notice *notice = answer_await(FERRY__NOTICE__BODY_REPORT, fault);
        if (!notice)
            die("%s", fault);
        query.cursor = notice->report->next;
        more = notice->report->more || query.cursor;
        if (!notice->report->more && query.cursor)
            frame_send(reached.socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
        take(notice->report, context);
        ferry__notice__free_unpacked(notice, NULL);
    }
}
