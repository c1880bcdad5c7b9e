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

static void place_from_path(const char *path, struct place *place)
{
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path, *suffix = strrchr(file, '.');
    if (!suffix || strcmp(suffix, ".sock") != 0 || suffix - file >= PLACE_NAME_BYTES)
        die("--socket takes the path of a daemon's .sock file, not `%s`", path);
    place->kind = PLACE_CHOSEN;
    snprintf(place->folder, sizeof place->folder, "%.*s", slash ? (int)(slash - path) + (slash == path) : 1,
             slash ? path : ".");
    snprintf(place->name, sizeof place->name, "%.*s", (int)(suffix - file), file);
}

/* A job under Slurm or NCCL_HOSTID has a socket that this shell's environment does not select. */
__attribute__((noreturn)) static void absence_explain(const char *fault)
{
    static glob_t found;
    if (chdir(reached.place.folder) == 0 && glob("*.sock", 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (strcmp(found.gl_pathv[i], place_file(&reached.place, "sock").text) != 0)
                die("%s; --socket chooses another, such as %s/%s", fault, reached.place.folder,
                    found.gl_pathv[i]);
    die("%s; the library starts one when a job needs it", fault);
}

/* The daemon may have refused and closed before the request was sent, so its answer is read in any case.
 * Without a request, it reads the next part of an answer. */
static Ferry__Notice *request_make(const Ferry__Request *request, Ferry__Notice__BodyCase expected)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    static ProtobufCMessage *message;
    struct frame_fds fds;
    if (request)
        frame_send(reached.socket, &request->base, NULL, 0);
    if (poll(&(struct pollfd){.fd = reached.socket, .events = POLLIN}, 1, PATIENCE_SECONDS * 1000) == 0)
        die("the daemon at %s/%s.sock did not answer within %d s", reached.place.folder, reached.place.name,
            PATIENCE_SECONDS);
    int result = frame_receive(reached.socket, &ferry__notice__descriptor, buffer, &message, &fds);
    if (result)
        die("the daemon did not answer: %s",
            result == -EPIPE ? "it closed the connection" : strerror(-result));
    frame_fds_close(&fds);
    Ferry__Notice *notice = (Ferry__Notice *)message;
    if (notice->body_case == FERRY__NOTICE__BODY_REFUSAL)
        die("the daemon refused: %s", notice->refusal->text);
    if (notice->body_case != expected)
        die("the daemon gave an answer that this release does not know");
    return notice;
}

const struct daemon *daemon_reach(const struct options *options)
{
    static Ferry__Notice *greeting;
    char fault[PLACE_FAULT_BYTES];
    if (greeting)
        return &reached;
    if (options->socket)
        place_from_path(options->socket, &reached.place);
    else if (place_find(&reached.place, fault) != 0)
        die("%s", fault);
    reached.socket = place_connect(&reached.place, fault);
    if (reached.socket == -ENOENT)
        die("no daemon is running: %s", fault);
    if (reached.socket == -ECONNREFUSED)
        absence_explain(fault);
    if (reached.socket < 0)
        die("%s", fault);

    Ferry__Hello hello = hello_of(0);
    greeting = request_make(REQUEST(HELLO, hello, &hello), FERRY__NOTICE__BODY_WELCOME);
    reached.welcome = greeting->welcome;
    return &reached;
}

void daemon_ask(const struct options *options, Ferry__Query__Subject subject,
                void (*take)(const Ferry__Report *report, void *context), void *context)
{
    Ferry__Query query = options->filter;
    query.subject = subject;
    daemon_reach(options);
    bool more = false;
    do {
        Ferry__Notice *notice =
            request_make(more ? NULL : REQUEST(QUERY, query, &query), FERRY__NOTICE__BODY_REPORT);
        take(notice->report, context);
        more = notice->report->more;
        query.cursor = notice->report->next;
        ferry__notice__free_unpacked(notice, NULL);
    } while (more || query.cursor);
}
