/* A GPU runtime that can only count its devices: MOCK_DEVICES of them, or if that is negative, it fails with
 * that error. It stands for HIP or CUDA, by the name of its file. */
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED int cuInit(unsigned flags);
EXPORTED int cuDeviceGetCount(int *count);
EXPORTED int hipGetDeviceCount(int *count);

static int answer(void)
{
    const char *text = getenv("MOCK_DEVICES");
    return text ? (int)strtol(text, NULL, 10) : 0;
}

int cuInit(unsigned flags)
{
    (void)flags;
    return answer() < 0 ? -answer() : 0;
}

int cuDeviceGetCount(int *count)
{
    *count = answer() < 0 ? 0 : answer();
    return cuInit(0);
}

int hipGetDeviceCount(int *count)
{
    return cuDeviceGetCount(count);
}
