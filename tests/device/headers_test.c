/* The installed headers, as host compilers see them. */
#include "tests/support/check.h"
#include "tests/support/command.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>

Test(headers, each_can_be_included_alone_in_c_and_cxx, .timeout = 60)
{
    static const char *const headers[] = {"nccl_device.h", "nccl_device/impl/core__funcs.h",
                                          "nccl_device/impl/lsa_barrier__funcs.h"};
    static const char script[] = "echo 'int size(ncclComm_t comm) { ncclDevCommRequirements_t reqs = "
                                 "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;"
                                 " return ncclTeamLsa(comm).nRanks + reqs.barrierCount; }' |"
                                 " cc -x $0 -Wall -Wextra -Werror -fsyntax-only -I\"$1\" -include $2 -";

    for (size_t index = 0; index < 2 * sizeof headers / sizeof *headers; index++) {
        struct command ran =
            command_run((const char *[]){"sh", "-c", script, index % 2 ? "c" : "c++",
                                         build_path("include").text, headers[index / 2], NULL});
        CHECKF(ran.status == 0, "%s: %s", headers[index / 2], ran.err);
        command_free(&ran);
    }
}
