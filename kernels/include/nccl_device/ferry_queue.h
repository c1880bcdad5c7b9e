/*
 * Writes descriptors into a queue of the daemon: from a CUDA or HIP kernel, or from a CPU. It needs no other
 * header of Ferry's, so users' kernels can include it. The layout and its rules are those of ipc/queue.h.
 *
 * Any number of threads may share a writer, if all run on one GPU or all on CPUs. Each takes a ticket, waits
 * for room, and writes. The daemon takes descriptors in ticket order, so a ticket must always be written.
 */
#ifndef FERRY_QUEUE_H_
#define FERRY_QUEUE_H_

#include <stdbool.h>
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define FERRY_INLINE static inline __attribute__((device, always_inline))
#else
#define FERRY_INLINE static inline
#endif

/* Places in a queue's page, in 64-bit words. */
enum {
    FERRY_QUEUE_COMPLETED = 8,
    FERRY_QUEUE_FIRST_SLOT = 16,
    FERRY_QUEUE_SLOT_WORDS = 8,
    FERRY_QUEUE_SLOTS = 1024,
};

enum ferry_op { FERRY_PUT = 1, FERRY_PUT_VALUE, FERRY_GET, FERRY_FLUSH };

/* Sets the signal word, which must be in host memory, instead of adding to it. */
enum { FERRY_SET_SIGNAL = 0x100 };

struct ferry_descriptor {
    uint64_t local_offset; /* or the value of FERRY_PUT_VALUE */
    uint64_t remote_offset;
    uint64_t size;
    uint64_t signal_offset, signal_add;
    uint32_t local_key, remote_key;
    uint32_t signal_key; /* 0 for no signal */
    uint32_t peer;
    uint32_t op; /* enum ferry_op, with or without FERRY_SET_SIGNAL */
};

/* In the writers' own memory, and zero at first. */
struct ferry_tickets {
    uint64_t taken;
    uint64_t completed; /* a recent copy of the page's, which a GPU reads across its bus */
};

struct ferry_writer {
    uint64_t *page;
    struct ferry_tickets *tickets;
    const uint64_t *error; /* the rank's error word: once it is set, room and completions may never come */
};

/* Loads and stores are relaxed, and they and the fence are at system scope. Adding is among the writers. */
#if defined(__HIP__)

#define FERRY_LOAD(word) __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM)
#define FERRY_STORE(word, value) __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM)
#define FERRY_ADD(word, value) __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define FERRY_FENCE() ferry_fence()

/* Up to version 22, clang may drop the wait for the write-back of L2 with which a release ends. */
FERRY_INLINE void ferry_fence(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
#ifdef __GFX9__
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

#elif defined(__CUDACC__)

#define FERRY_LOAD(word) (*(const volatile uint64_t *)(word))
#define FERRY_STORE(word, value) (*(volatile uint64_t *)(word) = (value))
#define FERRY_ADD(word, value) atomicAdd((unsigned long long *)(word), value)
#define FERRY_FENCE() __threadfence_system()

#else /* on a CPU, each access carries the order itself */

#define FERRY_LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define FERRY_STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define FERRY_ADD(word, value) __atomic_fetch_add(word, value, __ATOMIC_RELAXED)
#define FERRY_FENCE() ((void)0)

#endif

FERRY_INLINE uint64_t ferry_queue_take(const struct ferry_writer *writer)
{
    return FERRY_ADD(&writer->tickets->taken, (uint64_t)1);
}

/* How many tickets have been taken. */
FERRY_INLINE uint64_t ferry_queue_taken(const struct ferry_writer *writer)
{
    return FERRY_LOAD(&writer->tickets->taken);
}

/* Whether the first `count` tickets have completed. If so, the caller sees what they did. */
FERRY_INLINE bool ferry_queue_has_completed(const struct ferry_writer *writer, uint64_t count)
{
    if (FERRY_LOAD(writer->page + FERRY_QUEUE_COMPLETED) < count)
        return false;
    FERRY_FENCE();
    return true;
}

/* Racing writers may set the copy back, which only costs another look at the page. */
FERRY_INLINE bool ferry_queue_has_room(const struct ferry_writer *writer, uint64_t ticket)
{
    if (ticket < FERRY_LOAD(&writer->tickets->completed) + FERRY_QUEUE_SLOTS)
        return true;
    uint64_t completed = FERRY_LOAD(writer->page + FERRY_QUEUE_COMPLETED);
    FERRY_FENCE();
    FERRY_STORE(&writer->tickets->completed, completed);
    return ticket < completed + FERRY_QUEUE_SLOTS;
}

FERRY_INLINE bool ferry_queue_has_failed(const struct ferry_writer *writer)
{
    return FERRY_LOAD(writer->error) != 0;
}

/* There must be room. It releases what this thread has written, and what it has seen others write. */
FERRY_INLINE void ferry_queue_write(const struct ferry_writer *writer, uint64_t ticket,
                                    const struct ferry_descriptor *descriptor)
{
    uint64_t *slot =
        writer->page + FERRY_QUEUE_FIRST_SLOT + ticket % FERRY_QUEUE_SLOTS * FERRY_QUEUE_SLOT_WORDS;
    uint32_t stamp = (uint32_t)ticket | 0x80000000u;

    FERRY_STORE(slot, descriptor->local_offset);
    FERRY_STORE(slot + 1, descriptor->remote_offset);
    FERRY_STORE(slot + 2, descriptor->size);
    FERRY_STORE(slot + 3, descriptor->signal_offset);
    FERRY_STORE(slot + 4, descriptor->signal_add);
    FERRY_STORE(slot + 5, (uint64_t)descriptor->remote_key << 32 | descriptor->local_key);
    FERRY_STORE(slot + 6, (uint64_t)descriptor->peer << 32 | descriptor->signal_key);
    FERRY_FENCE();
    FERRY_STORE(slot + 7, (uint64_t)stamp << 32 | descriptor->op);
}

#endif
