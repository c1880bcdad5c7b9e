/* Ferry beside the headers that NVIDIA ships with NCCL 2.32.7, in the folder that TEST_NCCL_INCLUDE names. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "tests/abi/tree.h"

#define COMPARE "'" SOURCE_TREE "/tests/abi/compare_headers' \"$TEST_NCCL_INCLUDE\" "
#define SCRATCH "d=$(mktemp -d) && trap 'rm -r $d' EXIT && "

TestSuite(packaged, .init = tree_enter, .timeout = 180);

static void headers_require(void)
{
    if (!getenv("TEST_NCCL_INCLUDE"))
        cr_skip_test("TEST_NCCL_INCLUDE does not name NVIDIA's headers; .ci/tools.sh installs them");
}

/* A function is refused if unsupported.c defines it. Of nccl.h's, only ncclSetEncryption may be. */
Test(packaged, names_values_layouts_and_signatures_agree_and_every_function_is_offered)
{
    headers_require();
    cr_assert(command_run(SCRATCH COMPARE
                          "include $d/functions && grep -qx ncclCommSuspend $d/functions && "
                          "nm -gj --defined-only obj/libclient/api/unsupported.o >$d/refused && "
                          "[ $(grep -Fxf $d/refused $d/functions) = ncclSetEncryption ] && "
                          "for library in lib/libferry.so lib/ferry/libnccl.so.2 lib/ferry/librccl.so.1; do "
                          "nm -Dj --defined-only $library | sed 's/@.*//' >$d/exported; "
                          "! grep -Fxvf $d/exported $d/functions || exit 1; done"),
              "%s", command_output);
}

Test(packaged, every_symbol_of_nvidias_library_is_exported)
{
    headers_require();
    cr_assert(command_run(
                  SCRATCH
                  "nm -Dj --defined-only \"$TEST_NCCL_INCLUDE/../lib/libnccl.so.2\" >$d/theirs && "
                  "grep -qx ncclAllReduceConfig $d/theirs && "
                  "nm -Dj --defined-only lib/ferry/libnccl.so.2 >$d/ours && ! grep -Fxvf $d/ours $d/theirs"),
              "%s", command_output);
}

static void damage_check(const char *script, const char *const *names)
{
    cr_expect(!command_run(SCRATCH "cp -r include $d && sed -i '%s' $d/include/nccl.h && " COMPARE
                                   "$d/include /dev/null",
                           script));
    for (; *names; names++)
        cr_expect(strstr(command_output, *names), "%s is not named in:\n%s", *names, command_output);
}

Test(packaged, the_comparison_notices_what_is_missing_or_changed)
{
    headers_require();
    damage_check(
        "/define NCCL_SUSPEND_MEM/d; /ncclTimeout/d; /(ncclCommResume)/d; s/int flags);/long flags);/",
        (const char *[]){"NCCL_SUSPEND_MEM", "ncclTimeout", "pncclCommResume", "static_cast", NULL});
    damage_check("s/ncclAvg = 4/ncclAvg = 6/; s/int opCnt/long opCnt/; s/0x74685283/1/",
                 (const char *[]){"ncclAvg", "sigIdx", "NCCL_SIM_INFO_INITIALIZER.magic", NULL});
}
