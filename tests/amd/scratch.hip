/* A kernel that needs scratch and 4 KiB of LDS, to show that the check of code objects can see both. */
extern "C" __attribute__((global)) void needs_scratch(int *words)
{
    __attribute__((shared)) volatile int shared[1024];
    volatile int own[1024];

    own[words[0]] = shared[words[1]];
    words[2] = own[words[3]];
}
