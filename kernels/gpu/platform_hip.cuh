/* The executor's primitives on AMD GPUs, from compiler builtins alone. platform.cuh says what each must do.
 */
#pragma once

#define KERNEL(name, type)                                                                                   \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(GPU_THREADS, GPU_THREADS))) void name(type)
/* Indexing the parameter itself would copy it to scratch. */
#define KERNEL_ARGUMENT(type) (*(const type *)__builtin_amdgcn_kernarg_segment_ptr())
#define SHARED __attribute__((shared))

/* Ends a captured chain of launches; see hip_capture.c. */
extern "C" __attribute__((global)) void ncclKernel_ferry_empty()
{
}

#ifdef __gfx942__
constexpr bool FP8_IS_FNUZ = true;
#else
constexpr bool FP8_IS_FNUZ = false;
#endif
constexpr bool KERNEL_END_RELEASES = false;

template <typename T>
PORTABLE __attribute__((address_space(1))) T *global(const void *pointer)
{
    return (__attribute__((address_space(1))) T *)(uintptr_t)pointer;
}

PORTABLE uint32_t thread_index()
{
    uint32_t index = __builtin_amdgcn_workitem_id_x();
    asm volatile("" : "+v"(index));
    __builtin_assume(index < GPU_THREADS);
    return index;
}

PORTABLE uint32_t block_index()
{
    return __builtin_amdgcn_workgroup_id_x();
}

template <typename T>
PORTABLE T &shared_pin(T &variable)
{
    return variable;
}

/* Waits for this wavefront's accesses and cache operations. On later architectures the fences do. */
PORTABLE void accesses_drain()
{
#ifdef __GFX9__
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

/* One thread may then release what the whole block has written, to other GPUs too. */
PORTABLE void block_sync()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    accesses_drain();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

PORTABLE void predecessor_await()
{
}

PORTABLE void successor_admit()
{
}

PORTABLE void thread_exit()
{
    __builtin_amdgcn_endpgm();
}

PORTABLE float warp_swap(float value, uint32_t bit)
{
    uint32_t lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
    return f32_decode(__builtin_amdgcn_ds_bpermute((lane ^ bit) * 4, f32_encode(value)));
}

PORTABLE void shared_or(uint32_t *word, uint32_t bits)
{
    __hip_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

PORTABLE uint64_t device_add(uint64_t *word, uint64_t value)
{
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

PORTABLE uint64_t device_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    __hip_atomic_compare_exchange_strong(word, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

PORTABLE uint64_t word_load(const uint64_t *from)
{
    return __hip_atomic_load(global<uint64_t>(from), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

PORTABLE void word_store(uint64_t *to, uint64_t word)
{
    __hip_atomic_store(global<uint64_t>(to), word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

/* Up to version 22, clang may drop the wait for the write-back of L2 with which a release ends. */
PORTABLE void system_fence()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    accesses_drain();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

PORTABLE void word_release(uint64_t *to, uint64_t word)
{
    system_fence();
    word_store(to, word);
}

/* The stores in question are at system scope, so they are visible once they have been acknowledged. */
PORTABLE void store_load_fence()
{
    system_fence();
}

/* Acquiring invalidates caches that other kernels share, so it is done once and not on every poll. */
PORTABLE uint64_t poll_load(const uint64_t *from)
{
    return word_load(from);
}

PORTABLE void poll_acquire()
{
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

PORTABLE Vector ll_load(const char *from)
{
    uint64_t low = word_load((const uint64_t *)from), high = word_load((const uint64_t *)from + 1);
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

PORTABLE void ll_store(char *to, uint64_t low, uint64_t high)
{
    word_store((uint64_t *)to, low);
    word_store((uint64_t *)to + 1, high);
}

typedef uint32_t native_vector __attribute__((ext_vector_type(4)));

PORTABLE Vector vector_load(const char *from)
{
    native_vector v = *global<native_vector>(from);
    return {{v.x, v.y, v.z, v.w}};
}

PORTABLE void vector_store(char *to, const Vector &v)
{
    *global<native_vector>(to) = native_vector{v.words[0], v.words[1], v.words[2], v.words[3]};
}

PORTABLE Vector vector_load_last(const char *from)
{
    return vector_load(from);
}

PORTABLE void vector_store_last(char *to, const Vector &v)
{
    vector_store(to, v);
}

PORTABLE void vectors_prefetch(const char *, uint32_t)
{
}

PORTABLE float half_decode(uint32_t bits)
{
    return (float)__builtin_bit_cast(_Float16, (uint16_t)bits);
}

/* LLVM 22 would fold a product into the conversion by adding zero to it, which loses the sign of a zero. */
PORTABLE uint32_t half_encode(float value)
{
    asm("" : "+v"(value));
    return __builtin_bit_cast(uint16_t, (_Float16)value);
}

PORTABLE uint32_t bf16_pair_encode(float low, float high)
{
    return bf16_encode(low) | bf16_encode(high) << 16;
}

PORTABLE uint64_t wall_clock()
{
#ifdef __GFX9__
    return __builtin_amdgcn_s_memrealtime();
#else
    constexpr unsigned GET_REALTIME = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
#endif
}

PORTABLE void nap()
{
    __builtin_amdgcn_s_sleep(127);
}

PORTABLE void stream_fault()
{
    __builtin_trap();
}
