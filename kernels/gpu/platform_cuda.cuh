/* The executor's primitives on NVIDIA GPUs. platform.cuh says what each must do. */
#pragma once

#define KERNEL(name, type)                                                                                   \
    extern "C" __global__ void __launch_bounds__(GPU_THREADS, 1) name(const __grid_constant__ type passed)
#define KERNEL_ARGUMENT(type) passed
#define SHARED __shared__

constexpr bool FP8_IS_FNUZ = false;
constexpr bool KERNEL_END_RELEASES = true;

PORTABLE uint32_t thread_index()
{
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < GPU_THREADS);
    return index;
}

PORTABLE uint32_t block_index()
{
    return blockIdx.x;
}

/* From Hopper on, an address in shared memory comes from a special register that is slow to read. */
template <typename T>
PORTABLE T &shared_pin(T &variable)
{
#if __CUDA_ARCH__ >= 900
    uint32_t address = __reduce_or_sync(~0u, (uint32_t)__cvta_generic_to_shared(&variable));
    return *(T *)__builtin_assume_aligned(__cvta_shared_to_generic(address), alignof(T));
#else
    return variable;
#endif
}

PORTABLE void block_sync()
{
    __syncthreads();
}

PORTABLE void predecessor_await()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PORTABLE void successor_admit()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

PORTABLE float warp_swap(float value, uint32_t bit)
{
    return __shfl_xor_sync(~0u, value, bit);
}

PORTABLE void shared_or(uint32_t *word, uint32_t bits)
{
    atomicOr(word, bits);
}

PORTABLE uint64_t device_add(uint64_t *word, uint64_t value)
{
    return atomicAdd((unsigned long long *)word, value);
}

PORTABLE uint64_t device_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    return atomicCAS((unsigned long long *)word, expected, value);
}

PORTABLE uint64_t word_load(const uint64_t *from)
{
    uint64_t word;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
    return word;
}

PORTABLE void word_store(uint64_t *to, uint64_t word)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

PORTABLE void word_release(uint64_t *to, uint64_t word)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

PORTABLE void system_fence()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

PORTABLE void store_load_fence()
{
    asm volatile("fence.sc.sys;" ::: "memory");
}

/* An acquiring load costs no more than a relaxed one here, while a fence costs a microsecond. */
PORTABLE uint64_t poll_load(const uint64_t *from)
{
    uint64_t word;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
    return word;
}

PORTABLE void poll_acquire()
{
}

PORTABLE Vector ll_load(const char *from)
{
    uint64_t low, high;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from));
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

PORTABLE void ll_store(char *to, uint64_t low, uint64_t high)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(low), "l"(high));
}

PORTABLE Vector vector_load(const char *from)
{
    Vector v;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
                 : "l"(from));
    return v;
}

PORTABLE Vector vector_load_last(const char *from)
{
    Vector v;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
                 : "l"(from));
    return v;
}

PORTABLE void vector_store(char *to, const Vector &v)
{
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.words[0]), "r"(v.words[1]),
                 "r"(v.words[2]), "r"(v.words[3]));
}

PORTABLE void vector_store_last(char *to, const Vector &v)
{
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.words[0]), "r"(v.words[1]),
                 "r"(v.words[2]), "r"(v.words[3]));
}

PORTABLE void vectors_prefetch([[maybe_unused]] const char *from, [[maybe_unused]] uint32_t bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

template <typename T>
PORTABLE T *global(const void *pointer)
{
    __builtin_assume(__isGlobal(pointer));
    return (T *)pointer;
}

PORTABLE float half_decode(uint32_t bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
}

PORTABLE uint32_t half_encode(float value)
{
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

PORTABLE uint32_t bf16_pair_encode(float low, float high)
{
#if __CUDA_ARCH__ >= 800
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return bf16_encode(low) | bf16_encode(high) << 16;
#endif
}

PORTABLE uint64_t wall_clock()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

PORTABLE void nap()
{
    __nanosleep(10000);
}

PORTABLE void thread_exit()
{
    asm volatile("exit;");
    __builtin_unreachable();
}

PORTABLE void stream_fault()
{
    __trap();
}
