/* The litmus tests' kernels. They use only the primitives that the library's kernels use, in the same order.
 */
#include "kernels/gpu/platform.cuh"
#include "tests/litmus/kernels.h"

#define EACH_PAIR(index)                                                                                     \
    for (uint32_t index = 2 * thread_index(); index < LITMUS_BLOCK_WORDS; index += 2 * GPU_THREADS)

PORTABLE char *pair_at(const litmus &test, uint32_t index)
{
    return (char *)(test.words + block_index() * LITMUS_BLOCK_WORDS + index);
}

PORTABLE uint64_t word_of(const Vector &pair, int which)
{
    return pair.words[2 * which] | (uint64_t)pair.words[2 * which + 1] << 32;
}

/* After one timeout no wait lasts, so that the kernels end. */
PORTABLE bool gives_up(const litmus &test, uint64_t start)
{
    if (wall_clock() - start > test.wait_limit)
        word_store(&test.result->timeouts, 1);
    return word_load(&test.result->timeouts) != 0;
}

PORTABLE void round_await(const litmus &test, const litmus_flags *flags, uint64_t round)
{
    if (thread_index() == 0) {
        uint64_t start = wall_clock();
        for (uint32_t polls = 1; poll_load(&flags->blocks[block_index()].round) < round; polls++)
            if (polls % 256 == 0 && gives_up(test, start))
                break;
        poll_acquire();
    }
    block_sync();
}

PORTABLE void round_signal(litmus_flags *flags, uint64_t round)
{
    block_sync();
    if (thread_index() == 0) {
        system_fence();
        word_store(&flags->blocks[block_index()].round, round);
    }
}

PORTABLE void words_write(const litmus &test, uint64_t round)
{
    round_await(test, test.taken, round - 1);
    EACH_PAIR (index) {
        uint64_t low = litmus_word(round, index), high = litmus_word(round, index + 1);
        vector_store(pair_at(test, index),
                     {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}});
    }
}

KERNEL(litmus_write, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    for (uint64_t round = test.first; round <= test.last; round++) {
        words_write(test, round);
        round_signal(test.ready, round);
    }
}

KERNEL(litmus_read, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    for (uint64_t round = test.first; round <= test.last; round++) {
        round_await(test, test.ready, round);
        EACH_PAIR (index) {
            Vector pair = vector_load(pair_at(test, index));
            if (word_of(pair, 0) != litmus_word(round, index) ||
                word_of(pair, 1) != litmus_word(round, index + 1))
                device_add(&test.result->stale, 1);
        }
        round_signal(test.taken, round);
    }
}

/* These two are one round of litmus_write, with the end of a kernel between the data and the flags. */
KERNEL(litmus_produce, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    successor_admit();
    words_write(test, test.first);
}

KERNEL(litmus_signal, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    predecessor_await();
    if (thread_index() == 0 && test.fences)
        system_fence();
    for (uint32_t block = 0; thread_index() == 0 && block < test.blocks; block++)
        word_store(&test.ready->blocks[block].round, test.first);
}

/* In these two the data is its own flag. */
KERNEL(litmus_packets_write, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    for (uint64_t round = test.first; round <= test.last; round++) {
        round_await(test, test.taken, round - 1);
        EACH_PAIR (index)
            ll_store(pair_at(test, index), litmus_word(round, index), litmus_word(round, index + 1));
    }
}

KERNEL(litmus_packets_read, litmus)
{
    const litmus &test = KERNEL_ARGUMENT(litmus);

    for (uint64_t round = test.first; round <= test.last; round++) {
        uint64_t start = wall_clock();
        EACH_PAIR (index) {
            Vector pair = ll_load(pair_at(test, index));
            for (uint32_t polls = 1; pair.words[1] != round || pair.words[3] != round; polls++) {
                if (polls % 256 == 0 && gives_up(test, start))
                    break;
                pair = ll_load(pair_at(test, index));
            }
            if (word_of(pair, 0) != litmus_word(round, index) ||
                word_of(pair, 1) != litmus_word(round, index + 1))
                device_add(&test.result->stale, 1);
        }
        round_signal(test.taken, round);
    }
}

/* Tells the host what the library's kernels assume. */
KERNEL(litmus_describe, litmus)
{
    word_store(KERNEL_ARGUMENT(litmus).words, KERNEL_END_RELEASES);
}
