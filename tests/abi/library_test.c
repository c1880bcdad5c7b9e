/* What the three forms of the library export, call themselves, and need. */
#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ferry.h"
#include "kernels/include/nccl_device/host.h"
#include "tests/abi/dump.h"
#include "tests/abi/tree.h"

#define FUNCTION(library, name) ((__typeof__(&(name)))dlsym(library, #name))
#define COUNT(array) (sizeof(array) / sizeof *(array))

static const struct form {
    const char *path, *soname;
    bool is_rccl;
} forms[] = {
    {"lib/libferry.so", "[libferry.so.1]", false},
    {"lib/ferry/libnccl.so.2", "[libnccl.so.2]", false},
    {"lib/ferry/librccl.so.1", "[librccl.so.1]", true},
};

/* The functions of NCCL 2.32, and RCCL's collectives. */
/* clang-format off */
static const char *const functions[] = {
    "AllGather", "AllGatherConfig", "AllReduce", "AllReduceConfig", "AllReduceWithBias", "AllToAll",
    "AllToAllv", "AlltoAll", "AlltoAllConfig", "AlltoAllv", "Bcast", "Broadcast", "BroadcastConfig",
    "CommAbort", "CommCount", "CommCuDevice", "CommDeregister", "CommDestroy", "CommFinalize",
    "CommGetAsyncError", "CommGetUniqueId", "CommGrow", "CommInitAll", "CommInitRank", "CommInitRankConfig",
    "CommInitRankScalable", "CommMemStats", "CommQueryProperties", "CommRegister", "CommResume",
    "CommRevoke", "CommShrink", "CommSplit", "CommSuspend", "CommUserRank", "CommWindowDeregister",
    "CommWindowRegister", "DevCommCreate", "DevCommDestroy", "Gather", "GatherConfig", "GetCftDeviceLeInfo",
    "GetErrorString", "GetLastError", "GetLsaDevicePointer", "GetLsaMultimemDevicePointer",
    "GetMultimemDeviceLeInfo", "GetMultimemDevicePointer", "GetPeerDeviceLeInfo", "GetPeerDevicePointer",
    "GetUniqueId", "GetVersion", "GinBarrierCreateRequirement", "GinInboxA2ACreateRequirement",
    "GinOutboxCreateRequirement", "GroupEnd", "GroupSimulateEnd", "GroupStart", "LLA2ACalcSlots",
    "LLA2ACreateRequirement", "LsaBarrierCreateRequirement", "MemAlloc", "MemFree", "ParamBind",
    "ParamDumpAll", "ParamGet", "ParamGetAllParameterKeys", "ParamGetI16", "ParamGetI32", "ParamGetI64",
    "ParamGetI8", "ParamGetParameter", "ParamGetStr", "ParamGetU16", "ParamGetU32", "ParamGetU64",
    "ParamGetU8", "PutSignal", "Recv", "RedOpCreatePreMulSum", "RedOpDestroy", "Reduce", "ReduceConfig",
    "ReduceScatter", "ReduceScatterConfig", "ResetDebugInit", "Scatter", "ScatterConfig", "Send",
    "SetEncryption", "Signal", "TeamCft", "TeamCftMultimem", "TeamLsa", "TeamRail", "TeamRankToLsa",
    "TeamRankToWorld", "TeamWorld", "WaitSignal", "WinGetUserPtr",
};
/* clang-format on */

TestSuite(library, .init = tree_enter, .timeout = 60);

static void *library_open(const struct form *form)
{
    void *library = dlopen(form->path, RTLD_NOW | RTLD_LOCAL);
    cr_assert(library, "%s", dlerror());
    return library;
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

Test(library, exports_every_function_under_both_names)
{
    for (const struct form *form = forms; form < forms + COUNT(forms); form++) {
        void *library = library_open(form);
        for (size_t i = 0; i < COUNT(functions); i++) {
            char alias[64];
            snprintf(alias, sizeof alias, "pnccl%s", functions[i]);
            void *function = dlsym(library, alias + 1);
            cr_expect(function && function == dlsym(library, alias), "%s: %s", form->path, alias + 1);
        }
        cr_expect(dlsym(library, "ncclResetDebugInitInternal"));
        cr_expect(dlsym(library, "ferryAllReduceRmsNorm"));
        cr_expect_eq(dlsym(library, DUMP_SYMBOL) != NULL, form->is_rccl);
    }
}

Test(library, exports_nothing_else)
{
    for (const struct form *form = forms; form < forms + COUNT(forms); form++) {
        cr_assert(command_run("nm -D --defined-only -P %s", form->path), "%s", command_output);
        for (char *line = strtok(command_output, "\n"); line; line = strtok(NULL, "\n"))
            cr_expect(starts_with(line, "nccl") || starts_with(line, "pnccl") ||
                          starts_with(line, DUMP_SYMBOL) || starts_with(line, "ferryAllReduceRmsNorm ") ||
                          (form == forms && strncasecmp(line, "ferry", 5) == 0),
                      "%s: %s", form->path, line);
    }
}

Test(library, only_libferry_has_versions_and_its_list_is_whole)
{
    cr_assert(command_run("nm -D --defined-only -j %s %s | grep -c @; true", forms[1].path, forms[2].path));
    cr_expect_str_eq(command_output, "0\n");
    cr_assert(command_run(
        "{ nm -D --defined-only -j %s | sed -n '/^ferry[^A]/!s/@@FERRY_.*//p'; nm -D --defined-only -j %s; }"
        " | sort | uniq -u",
        forms[0].path, forms[1].path));
    cr_expect_str_empty(command_output, "libclient/libferry.map lacks:\n%s", command_output);
}

Test(library, own_calls_cannot_be_interposed)
{
    for (const struct form *form = forms; form < forms + COUNT(forms); form++) {
        cr_assert(command_run("readelf -rW %s | grep -c -e ' p*nccl' -e ' protobuf_c'; nm -Du %s", form->path,
                              form->path));
        cr_expect(starts_with(command_output, "0\n") && !strstr(command_output, "nccl"), "%s",
                  command_output);
    }
}

static bool need_is_allowed(const struct form *form, const char *name)
{
#ifdef __SANITIZE_ADDRESS__
    if (strstr(name, "san.so"))
        return true;
#endif
    if (form->is_rccl && (starts_with(name, "[libstdc++.") || starts_with(name, "[libgcc_s.")))
        return true;
    return starts_with(name, "[libc.so.") || starts_with(name, "[ld-linux");
}

Test(library, has_its_soname_and_needs_only_libc)
{
    for (const struct form *form = forms; form < forms + COUNT(forms); form++) {
        cr_assert(command_run("readelf -d %s", form->path), "%s", command_output);
        cr_expect(strstr(command_output, form->soname), "%s", command_output);
        cr_expect(strstr(command_output, "NODELETE"), "%s", command_output);
        for (char *line = strtok(command_output, "\n"); line; line = strtok(NULL, "\n"))
            if (strstr(line, "(NEEDED)"))
                cr_expect(need_is_allowed(form, strchr(line, '[')), "%s: %s", form->path, line);
    }
}

Test(library, what_ferry_lacks_is_refused_by_name)
{
    void *library = library_open(&forms[1]);
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;

    cr_expect_eq(FUNCTION(library, ncclSetEncryption)(NULL), ncclInvalidArgument);
    cr_expect_eq(FUNCTION(library, ncclSetEncryption)(&config), ncclSuccess);
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = "a key of thirty-two bytes or more";
    cr_expect_eq(FUNCTION(library, ncclSetEncryption)(&config), ncclInvalidUsage);
    cr_expect(starts_with(FUNCTION(library, ncclGetLastError)(NULL), "ncclSetEncryption: Ferry"));
    cr_expect_eq(FUNCTION(library, ncclTeamCftMultimem)(NULL).nRanks, 0);
    cr_expect(starts_with(FUNCTION(library, ncclGetLastError)(NULL), "ncclTeamCftMultimem: Ferry"));
}

static char runtime_dir[] = "/tmp/ferry-abi-XXXXXX";

static void daemon_choose(void)
{
    cr_assert(mkdtemp(runtime_dir));
    setenv("FERRY_RUNTIME_DIR", runtime_dir, 1);
    setenv("FERRY_BACKEND", "host", 1);
}

/* A private daemon exits when its folder goes. */
static void daemon_end(void)
{
    command_run("rm -rf %s", runtime_dir);
}

Test(library, one_copy_can_take_the_host_back_end_alone, .init = daemon_choose, .fini = daemon_end)
{
    void *ferry = library_open(&forms[0]), *nccl = library_open(&forms[1]);
    ncclComm_t comm;

    setenv("FERRY_BACKEND", "hip", 1);
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    cr_assert_eq(FUNCTION(ferry, ferryUseHost)(), ncclSuccess);
    cr_assert_eq(FUNCTION(ferry, ncclCommInitAll)(&comm, 1, NULL), ncclSuccess);
    cr_expect_eq(FUNCTION(ferry, ncclCommDestroy)(comm), ncclSuccess);
    cr_expect_eq(FUNCTION(nccl, ncclCommInitAll)(&comm, 1, NULL), ncclSystemError);
    cr_expect(strstr(FUNCTION(nccl, ncclGetLastError)(NULL), "FERRY_BACKEND=hip"));
}

Test(library, rccl_dumps_a_communicator, .init = daemon_choose, .fini = daemon_end)
{
    void *library = library_open(&forms[2]);
    void *dump = dlsym(library, DUMP_SYMBOL);
    char text[256];
    cr_expect_eq(dump_call(dump, NULL, text, sizeof text), ncclInvalidArgument);

    ncclComm_t comms[2];
    cr_assert_eq(FUNCTION(library, ncclCommInitAll)(comms, 2, (int[]){0, 0}), ncclSuccess, "%s",
                 FUNCTION(library, ncclGetLastError)(NULL));
    cr_expect_eq(dump_call(dump, comms[1], text, sizeof text), ncclSuccess);
    cr_expect_str_eq(text, "asyncError=0 device=0 nRanks=2 rank=1 ");
    for (int rank = 0; rank < 2; rank++)
        cr_expect_eq(FUNCTION(library, ncclCommDestroy)(comms[rank]), ncclSuccess);
}

/* The collectives that only a ROCm build of PyTorch calls, through the library that it loads. */
Test(library, rccl_runs_its_all_to_alls, .init = daemon_choose, .fini = daemon_end)
{
    static const size_t counts[2][2] = {{1, 2}, {2, 0}}, places[2][2] = {{2, 0}, {0, 2}};
    int in[2][3] = {{1, 2, 3}, {4, 5, 6}}, even[2][2] = {0}, uneven[2][3] = {0};
    void *library = library_open(&forms[2]);
    ncclComm_t comms[2];

    cr_assert_eq(FUNCTION(library, ncclCommInitAll)(comms, 2, (int[]){0, 0}), ncclSuccess);
    FUNCTION(library, ncclGroupStart)();
    for (int rank = 0; rank < 2; rank++) {
        FUNCTION(library, ncclAllToAll)(in[rank], even[rank], 1, ncclInt, comms[rank], NULL);
        FUNCTION(library, ncclAllToAllv)(in[rank], counts[rank], places[rank], uneven[rank], counts[rank],
                                         places[rank], ncclInt, comms[rank], NULL);
    }
    cr_assert_eq(FUNCTION(library, ncclGroupEnd)(), ncclSuccess, "%s",
                 FUNCTION(library, ncclGetLastError)(NULL));
    cr_expect_arr_eq(even, ((int[2][2]){{1, 4}, {2, 5}}), sizeof even);
    cr_expect_arr_eq(uneven, ((int[2][3]){{4, 5, 3}, {1, 2, 0}}), sizeof uneven);
    for (int rank = 0; rank < 2; rank++)
        cr_expect_eq(FUNCTION(library, ncclCommDestroy)(comms[rank]), ncclSuccess);
}

Test(library, exports_what_programs_for_rccl_import)
{
    if (!getenv("TEST_RCCL_CLIENTS"))
        cr_skip_test("TEST_RCCL_CLIENTS names no folder of programs for RCCL; .ci/tools.sh installs some");
    cr_assert(
        command_run(SOURCE_TREE "/tests/abi/compare_clients lib/ferry/librccl.so.1 \"$TEST_RCCL_CLIENTS\""),
        "%s", command_output);
}
