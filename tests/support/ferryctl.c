/* Runs ferryctl and parses its JSON, and stops the daemon that it finds. */
#include "tests/support/ferryctl.h"

#include "ipc/version.h"
#include "tests/support/clock.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_WORDS = 32 };

struct command ferryctl_run(const char *const words[], const char *last_word)
{
    sandbox_open();
    struct path program = build_path("bin/ferryctl");
    const char *argv[MAX_WORDS + 3] = {program.text};
    int count = 0;
    for (; words[count]; count++) {
        CHECK(count < MAX_WORDS);
        argv[count + 1] = words[count];
    }
    argv[count + 1] = last_word;
    return command_run(argv);
}

json_t *ferryctl_parse(const char *const words[])
{
    struct command command = ferryctl_run(words, "--json");
    CHECKF(command.status == 0, "ferryctl %s gave status %d: %s", words[0], command.status, command.err);
    json_error_t error;
    json_t *json = json_loads(command.out, JSON_REJECT_DUPLICATES, &error);
    CHECKF(json, "ferryctl %s printed bad JSON (%s): %s", words[0], error.text, command.out);
    command_free(&command);
    return json;
}

pid_t ferryctl_daemon_pid(void)
{
    json_t *status = ferryctl_json("status");
    pid_t pid = (pid_t)json_member_integer(status, "pid");
    json_decref(status);
    return pid;
}

static bool daemon_answers(void)
{
    struct command command = ferryctl("status");
    bool answers = command.status == 0;
    command_free(&command);
    return answers;
}

pid_t ferryctl_daemon_await(void)
{
    CHECK_EVENTUALLY(daemon_answers(), 30);
    return ferryctl_daemon_pid();
}

/* The new lock takes the place of the daemon's own while that is stopped, so that it cannot restore it. */
int daemon_lock_out(pid_t daemon, int node)
{
    char name[64] = "ferryd" PROTOCOL_SUFFIX ".lock", other[80];
    if (node >= 0)
        snprintf(name, sizeof name, "ferryd+host=node%d" PROTOCOL_SUFFIX ".lock", node);
    snprintf(other, sizeof other, "%s.other", name);
    int lock = open(sandbox_path(other).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(lock >= 0 && !flock(lock, LOCK_EX) && daemon > 1 && !kill(daemon, SIGSTOP));
    CHECK(!rename(sandbox_path(other).text, sandbox_path(name).text) && !kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!process_alive(daemon), 30);
    return lock;
}

void daemon_stop(pid_t daemon)
{
    int own = (int)syscall(SYS_pidfd_open, getpid(), 0), stopped = (int)syscall(SYS_pidfd_open, daemon, 0);
    CHECK(own >= 0 && stopped >= 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0 && fork() == 0) {
        setsid();
        poll(&(struct pollfd){.fd = own, .events = POLLIN}, 1, -1);
        syscall(SYS_pidfd_send_signal, stopped, SIGCONT, NULL, 0);
    }
    if (child == 0)
        _exit(0);
    waitpid(child, NULL, 0);
    close(own);
    close(stopped);
    CHECK(!kill(daemon, SIGSTOP));
    CHECK_EVENTUALLY(process_state(daemon) == 'T', 30);
}

long long json_member_integer(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    CHECKF(json_is_integer(member), "no integer \"%s\" in %s", key, json_dumps(object, JSON_ENCODE_ANY));
    return json_integer_value(member);
}

const char *json_member_string(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    CHECKF(json_is_string(member), "no string \"%s\" in %s", key, json_dumps(object, JSON_ENCODE_ANY));
    return json_string_value(member);
}
