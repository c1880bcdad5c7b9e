/* See kernels.h. */
#include "kernels/gpu/platform.cuh"
#include "tests/budget/kernels.h"

struct Words {
    uint32_t *first;
    uint32_t count;
};

PORTABLE Words dynamic_words()
{
#ifdef __HIP__
    constexpr int GROUP_SEGMENT_SIZE = 7; /* in the dispatch packet */
    extern SHARED uint32_t pool[];
    uint32_t total = ((const uint32_t *)__builtin_amdgcn_dispatch_ptr())[GROUP_SEGMENT_SIZE];
    return {pool, (total - __builtin_amdgcn_groupstaticsize()) / 4};
#else
    extern SHARED uint32_t pool[];
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return {pool, bytes / 4};
#endif
}

PORTABLE void words_fill(Words words, uint32_t salt)
{
    for (uint32_t at = thread_index(); at < words.count; at += GPU_THREADS)
        words.first[at] = at * salt + salt;
}

/* Each thread reads what another wrote. */
PORTABLE void words_check(Words words, uint32_t salt, budget_report *report)
{
    uint32_t read = 0, wrong = 0;

    for (uint32_t at = GPU_THREADS - 1 - thread_index(); at < words.count; at += GPU_THREADS, read++)
        wrong += words.first[at] != at * salt + salt;
    device_add(&report->words_read, read);
    device_add(&report->words_wrong, wrong);
}

PORTABLE void shared_exercise(const budget_launch &launch, Words fixed)
{
    Words dynamic = dynamic_words();

    words_fill(fixed, launch.stride);
    words_fill(dynamic, launch.stride + 2);
    block_sync();
    words_check(fixed, launch.stride, launch.report);
    words_check(dynamic, launch.stride + 2, launch.report);
    word_store(&launch.report->dynamic_bytes, dynamic.count * 4);
}

#define SHARING_KERNEL(name, bytes)                                                                          \
    KERNEL(name, budget_launch)                                                                              \
    {                                                                                                        \
        SHARED uint32_t fixed[(bytes) / 4];                                                                  \
        shared_exercise(KERNEL_ARGUMENT(budget_launch), {fixed, (bytes) / 4});                               \
    }

SHARING_KERNEL(budget_small, SMALL_STATIC_BYTES)
SHARING_KERNEL(budget_middling, SMALL_STATIC_BYTES)
SHARING_KERNEL(budget_greedy, SMALL_STATIC_BYTES)
SHARING_KERNEL(budget_large, LARGE_STATIC_BYTES)

KERNEL(budget_stack, budget_launch)
{
    const budget_launch &launch = KERNEL_ARGUMENT(budget_launch);
    volatile uint32_t stack[STACK_BYTES / 4];

    for (uint32_t at = 0; at < STACK_BYTES / 4; at++)
        stack[at * launch.stride % (STACK_BYTES / 4)] = at;
    device_add(&launch.report->words_read, stack[thread_index() % (STACK_BYTES / 4)]);
}
