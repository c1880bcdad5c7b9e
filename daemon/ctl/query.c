/* Connects to the daemon and sends it queries. ferryctl never starts a daemon. */
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/frame.h"

enum { TIMEOUT_SECONDS = 10 };

static struct daemon_connection connection;
static Ferry__Notification *welcome; /* owns the connection's */

/* NAME.sock stands for this version's NAME.vN.sock, so that a script needs no change when N does. */
static void location_from_path(const char *path, struct location *location)
{
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path, *suffix = strrchr(file, '.');
    const char *version = suffix ? memrchr(file, '.', (size_t)(suffix - file)) : NULL;
    if (version && (version[1] != 'v' || version + 2 == suffix ||
                    version + 2 + strspn(version + 2, "0123456789") != suffix))
        version = NULL;
    const char *end = version ? version : suffix;
    if (!suffix || strcmp(suffix, ".sock") != 0 || end - file >= LOCATION_NAME_BYTES)
        die("--socket takes the path of a daemon's .sock file, not `%s`", path);
    if (version && strcmp(version, PROTOCOL_SUFFIX ".sock") != 0)
        die("%s is for another version of the protocol than %d; use that daemon's own ferryctl", path,
            PROTOCOL_VERSION);
    location->kind = LOCATION_CHOSEN;
    snprintf(location->folder, sizeof location->folder, "%.*s",
             slash ? (int)(slash - path) + (slash == path) : 1, slash ? path : ".");
    snprintf(location->name, sizeof location->name, "%.*s", (int)(end - file), file);
}

/* Other daemons of the folder. A job under a scheduler or NCCL_HOSTID has one that this shell's environment
 * does not select, and a killed one leaves its socket. */
struct other_daemons {
    size_t count, related;
    char first[LOCATION_NAME_BYTES], first_related[LOCATION_NAME_BYTES];
};

/* A shell outside any job is related to all of its machine's, and a Slurm step to those of its job. */
static bool is_related(const char *own, const char *other)
{
    const char *job = own + location_machine_length(own);
    if (!location_is_sibling(own, other))
        return false;
    return !*job || (strncmp(job, "+step=", 6) == 0 &&
                     strncmp(own, other, (size_t)(strchrnul(job, '.') + 1 - own)) == 0);
}

static struct other_daemons others_find(void)
{
    struct other_daemons others = {0};
    struct location other = connection.location;
    char errmsg[LOCATION_ERROR_BYTES];
    glob_t found;
    if (chdir(other.folder) != 0 || glob("*" PROTOCOL_SUFFIX ".sock", 0, NULL, &found) != 0)
        return others;
    snprintf(other.folder, sizeof other.folder, ".");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int length = (int)(strlen(found.gl_pathv[i]) - strlen(PROTOCOL_SUFFIX ".sock"));
        snprintf(other.name, sizeof other.name, "%.*s", length, found.gl_pathv[i]);
        int socket = location_connect(&other, errmsg);
        if (socket < 0)
            continue;
        close(socket);
        if (!others.count++)
            memcpy(others.first, other.name, sizeof other.name);
        if (is_related(connection.location.name, other.name) && !others.related++)
            memcpy(others.first_related, other.name, sizeof other.name);
    }
    globfree(&found);
    return others;
}

__attribute__((noreturn)) static void no_daemon_die(const char *errmsg, bool has_folder)
{
    char other[PATH_MAX];
    if (connection.location.kind == LOCATION_DEFAULT && location_find_other_version(other))
        die("%s; the daemon at %s is of another version, so use its own ferryctl", errmsg, other);
    if (!has_folder)
        die("no daemon is running: %s", errmsg);
    die("%s; the library starts one when a job needs it", errmsg);
}

#define ERRMSG(...) (snprintf(errmsg, LOCATION_ERROR_BYTES, __VA_ARGS__), NULL)

/* The daemon may have refused and closed before the request was sent, so read even if sending failed. */
static Ferry__Notification *reply_receive(Ferry__Notification__BodyCase expected, char *errmsg)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    static ProtobufCMessage *message;
    struct frame_fds fds;
    if (poll(&(struct pollfd){.fd = connection.socket, .events = POLLIN}, 1, TIMEOUT_SECONDS * 1000) == 0)
        return ERRMSG("the daemon at %.512s/%s did not answer within %d s", connection.location.folder,
                      location_file(&connection.location, "sock").text, TIMEOUT_SECONDS);
    int result = frame_receive(connection.socket, &ferry__notification__descriptor, buffer, &message, &fds);
    if (result)
        return ERRMSG("the daemon did not answer: %s",
                      result == -EPIPE ? "it closed the connection" : strerror(-result));
    frame_fds_close(&fds);
    Ferry__Notification *notification = (Ferry__Notification *)message;
    if (notification->body_case == FERRY__NOTIFICATION__BODY_REFUSAL)
        return ERRMSG("the daemon refused: %.512s", notification->refusal->text);
    if (notification->body_case != expected)
        return ERRMSG("the daemon gave an answer that this release does not know");
    return notification;
}

static int connection_open(char *errmsg)
{
    if ((connection.socket = location_connect(&connection.location, errmsg)) < 0)
        return connection.socket;
    Ferry__Hello hello = hello_of(0);
    frame_send(connection.socket, &REQUEST(HELLO, hello, &hello)->base, NULL, 0);
    if (!(welcome = reply_receive(FERRY__NOTIFICATION__BODY_WELCOME, errmsg)))
        return -EPROTO;
    connection.welcome = welcome->welcome;
    return 0;
}

int daemon_try_connect(const struct ctl_options *options, const struct daemon_connection **daemon,
                       char *errmsg)
{
    *daemon = &connection;
    if (welcome)
        return 0;
    if (options->socket)
        location_from_path(options->socket, &connection.location);
    else if (location_find(&connection.location, errmsg) != 0)
        return -EINVAL;
    location_await_restore(&connection.location);
    return connection_open(errmsg);
}

const struct daemon_connection *daemon_connect(const struct ctl_options *options)
{
    char errmsg[LOCATION_ERROR_BYTES];
    const struct daemon_connection *daemon;
    int result = daemon_try_connect(options, &daemon, errmsg);
    if (result == -ECONNREFUSED) {
        struct other_daemons others = others_find();
        if (others.related == 1 && !options->socket) {
            memcpy(connection.location.name, others.first_related, sizeof others.first_related);
            result = connection_open(errmsg);
        } else if (others.count) {
            die("%s; --socket chooses another, such as %s/%s" PROTOCOL_SUFFIX ".sock", errmsg,
                connection.location.folder, others.related ? others.first_related : others.first);
        }
    }
    if (result == -ENOENT || result == -ECONNREFUSED)
        no_daemon_die(errmsg, result == -ECONNREFUSED);
    if (result)
        die("%s", errmsg);
    return daemon;
}

/* The next page is requested before this one is handled, to overlap the two. */
void daemon_query(const struct ctl_options *options, Ferry__Query__Subject subject,
                  void (*on_page)(const Ferry__Report *report, void *context), void *context)
{
    char errmsg[LOCATION_ERROR_BYTES];
    Ferry__Query query = options->filter;
    query.subject = subject;
    frame_send(daemon_connect(options)->socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
    for (bool more = true; more;) {
        Ferry__Notification *notification = reply_receive(FERRY__NOTIFICATION__BODY_REPORT, errmsg);
        if (!notification)
            die("%s", errmsg);
        query.cursor = notification->report->next;
        more = notification->report->more || query.cursor;
        if (!notification->report->more && query.cursor)
            frame_send(connection.socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
        on_page(notification->report, context);
        ferry__notification__free_unpacked(notification, NULL);
    }
}
