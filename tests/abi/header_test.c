/* The public headers compile as C and C++, with either GPU toolkit in any order, or with none. */
#include <criterion/criterion.h>
#include <unistd.h>

#include "nccl.h"
#include "tests/abi/tree.h"

#define HIP_FLAGS "-D__HIP_PLATFORM_AMD__ -isystem '" HIP_INCLUDE "'"
#define CUDA_FLAGS "-isystem '" CUDA_INCLUDE "'"

#define NCCL "#include <nccl.h>\n"
#define RCCL "#include <rccl/rccl.h>\n"
#define CUDA "#include <cuda_runtime.h>\n"
#define HIP "#include <hip/hip_runtime.h>\n"

/* A program that uses the initializers, and passes a stream of the given type. */
#define PROGRAM(stream_type)                                                                                 \
    "ncclConfig_t config = NCCL_CONFIG_INITIALIZER;\n"                                                       \
    "ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;\n"                                                 \
    "ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;\n"                              \
    "ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;\n"                                                \
    "#if NCCL_VERSION_CODE == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)\n"                            \
    "ncclResult_t sum(ncclComm_t comm, " stream_type " stream)\n"                                            \
    "{ return pncclAllReduce(NULL, NULL, 0, ncclHalf, ncclSum, comm, stream); }\n"                           \
    "#else\n#error\n#endif\n"

TestSuite(header, .init = tree_enter, .timeout = 180);

static void source_check(const char *flags, const char *source)
{
    static const char *const compilers[] = {"cc -x c -std=c11", "c++ -x c++ -std=c++17"};
    for (size_t i = 0; i < sizeof compilers / sizeof *compilers; i++)
        cr_expect(
            command_run("%s -Wall -Wextra -pedantic -Werror -fsyntax-only -Iinclude %s - <<'END'\n%s\nEND",
                        compilers[i], flags, source),
            "%s\n%s\n%s", compilers[i], source, command_output);
}

Test(header, without_a_toolkit)
{
    source_check("", NCCL PROGRAM("cudaStream_t"));
    source_check("", RCCL NCCL PROGRAM("hipStream_t"));
    source_check("-D__HIP_PLATFORM_AMD__", NCCL RCCL PROGRAM("hipStream_t"));
}

Test(header, with_cuda)
{
    if (!*CUDA_INCLUDE || access(CUDA_INCLUDE "/cuda_runtime.h", R_OK) != 0)
        cr_skip_test("this build has no CUDA headers");
    source_check(CUDA_FLAGS, CUDA NCCL PROGRAM("cudaStream_t"));
    source_check(CUDA_FLAGS, NCCL "cudaError_t error;\n" CUDA PROGRAM("cudaStream_t"));
    source_check(CUDA_FLAGS " -DFERRY_BUILD",
                 NCCL "#ifdef CUDART_VERSION\n#error\n#endif\n" CUDA PROGRAM("cudaStream_t"));
}

Test(header, with_hip)
{
    if (!*HIP_INCLUDE || access(HIP_INCLUDE "/hip/hip_runtime.h", R_OK) != 0)
        cr_skip_test("this build has no HIP headers");
    source_check(HIP_FLAGS, HIP RCCL PROGRAM("hipStream_t"));
    source_check(HIP_FLAGS, RCCL "hipError_t error;\n" HIP PROGRAM("hipStream_t"));
}

Test(header, layouts_are_nccls)
{
    cr_expect_eq(sizeof(ncclUniqueId), 128);
    cr_expect_eq(sizeof(ncclSimInfo_t), 24);
    cr_expect_eq(sizeof(ncclRedOp_t), 4);
    cr_expect_eq(sizeof(ncclConfig_t), 120);
    cr_expect_eq(offsetof(ncclConfig_t, blocking), 16);
    cr_expect_eq(offsetof(ncclConfig_t, maxCTAs), 28);
    cr_expect_eq(offsetof(ncclConfig_t, commName), 48);
    cr_expect_eq(offsetof(ncclConfig_t, graphStreamOrdering), 92);
}
