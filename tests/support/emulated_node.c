#include "tests/support/emulated_node.h"

#include "tests/support/check.h"
#include "tests/support/command.h"
#include "tests/support/job.h"
#include "tests/support/sandbox.h"

#include <stdlib.h>

void emulated_node_start(int node, const char *nics)
{
    sandbox_open();
    CHECK(!setenv("NCCL_IB_DISABLE", "0", 1) && !setenv("EMULATED_NICS", nics, 1));
    node_enter(node);
    struct path program = build_path("emulated/bin/ferryd");
    struct command command = command_run((const char *const[]){program.text, "--detach", NULL});
    CHECKF(command.status == 0, "the daemon failed: %s", command.err);
    command_free(&command);
}
