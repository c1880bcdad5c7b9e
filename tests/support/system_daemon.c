/* Starts a system daemon under the name that a node's ranks look for. */
#include "tests/support/system_daemon.h"

#include "tests/support/command.h"
#include "tests/support/job.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

void system_daemon_run(const char *program, int node, int port)
{
    char name[32] = "ferryd", number[16];
    if (geteuid() != 0)
        cr_skip_test("only root can run ranks as other users");
    if (node >= 0) {
        node_enter(node);
        snprintf(name, sizeof name, "ferryd+host=node%d", node);
    }
    snprintf(number, sizeof number, "%d", port);
    CHECK(!chmod(sandbox_dir(), 0755));
    struct path path = build_path(program);
    struct command command =
        command_run((const char *const[]){path.text, "--system", "--detach", "--folder", sandbox_dir(),
                                          "--name", name, "--port", number, NULL});
    CHECKF(command.status == 0, "the daemon failed: %s", command.err);
    command_free(&command);
}
