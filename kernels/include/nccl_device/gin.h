/*
 * GPU-initiated networking: a kernel writes descriptors into a context's queue, and the daemon executes them.
 * Every signal is strong: it lands after its own data, and after the context's earlier puts to that peer.
 */
#ifndef NCCL_DEVICE_GIN_H_
#define NCCL_DEVICE_GIN_H_

#include "ferry_wait.h"

typedef struct {
    uint64_t opaque[2];
} ncclGinRequest_t;

#ifdef FERRY_DEVICE_CODE

/* clang-format off */

/* What a put does at the peer once it has landed: to a numbered signal, or to an aligned word of a window. */
struct ncclGin_None {};
struct ncclGin_SignalInc { ncclGinSignal_t signal; };
struct ncclGin_SignalAdd { ncclGinSignal_t signal; uint64_t value; };
struct ncclGin_VASignalInc { ncclWindow_t signalWindow; size_t signalOffset; };
struct ncclGin_VASignalAdd { ncclWindow_t signalWindow; size_t signalOffset; uint64_t value; };
typedef ncclGin_SignalInc ncclGin_StrongSignalInc, ncclGin_WeakSignalInc;
typedef ncclGin_SignalAdd ncclGin_StrongSignalAdd, ncclGin_WeakSignalAdd;
typedef ncclGin_VASignalInc ncclGin_StrongVASignalInc, ncclGin_WeakVASignalInc;
typedef ncclGin_VASignalAdd ncclGin_StrongVASignalAdd, ncclGin_WeakVASignalAdd;

/* What it does here once its source may be written again. */
struct ncclGin_CounterInc { ncclGinCounter_t counter; };
typedef ncclGin_CounterInc ncclGin_WeakCounterInc;

/* Hints that change nothing here. The calls take them, and thread scopes, after the group. */
struct ncclGinDescriptorSmem { uint64_t unused; };
struct ncclGin_DescriptorSmem { ncclGinDescriptorSmem *descriptor; };
struct ncclGin_SegmentDevice {};
struct ncclGin_SegmentMixed {};
struct ncclGin_SegmentHostNuma {};
enum ncclGinOptFlags { ncclGinOptFlagsDefault, ncclGinOptFlagsMaySkipCreditCheck, ncclGinOptFlagsAggregateRequests };
enum ncclGinResourceSharingMode : uint8_t {
    NCCL_GIN_RESOURCE_SHARING_GPU, NCCL_GIN_RESOURCE_SHARING_CTA, NCCL_GIN_RESOURCE_SHARING_THREAD
};

/* clang-format on */

/* One context: a queue, signals and counters. A call that takes a group acts once, for all its threads. */
struct ncclGin {
    const ncclDevComm &comm;
    uint32_t contextId;

    NCCL_DEVICE_INLINE ncclGin(const ncclDevComm &devComm, int contextIndex,
                               ncclGinResourceSharingMode = NCCL_GIN_RESOURCE_SHARING_GPU)
        : comm(devComm),
          contextId(devComm.ginContextCount ? (uint32_t)contextIndex % devComm.ginContextCount : 0)
    {
    }

    /* ---- Operations. They release what the group has written. ---- */

    template <typename Remote = ncclGin_None, typename Local = ncclGin_None, typename Coop = ncclCoopThread,
              typename... Hints>
    NCCL_DEVICE_INLINE void put(ncclTeam team, int peer, ncclWindow_t dstWindow, size_t dstOffset,
                                ncclWindow_t srcWindow, size_t srcOffset, size_t bytes, Remote remote = {},
                                Local local = {}, Coop coop = {}, Hints...) const
    {
        issue(coop, team, peer, transfer(FERRY_PUT, dstWindow, dstOffset, srcWindow, srcOffset, bytes),
              remote, local);
    }

    template <typename T, typename... Rest>
    NCCL_DEVICE_INLINE void put(ncclTeam team, int peer, ncclSymPtr<T> dst, ncclSymPtr<T> src, size_t count,
                                Rest... rest) const
    {
        put(team, peer, dst.window, dst.offset, src.window, src.offset, count * sizeof(T), rest...);
    }

    template <typename T, typename Remote = ncclGin_None, typename Coop = ncclCoopThread, typename... Hints>
    NCCL_DEVICE_INLINE void putValue(ncclTeam team, int peer, ncclWindow_t dstWindow, size_t dstOffset,
                                     T value, Remote remote = {}, Coop coop = {}, Hints...) const
    {
        static_assert(sizeof(T) <= sizeof(uint64_t), "putValue takes 8 bytes at most");
        ferry_descriptor descriptor = transfer(FERRY_PUT_VALUE, dstWindow, dstOffset, nullptr, 0, sizeof(T));

        __builtin_memcpy(&descriptor.local_offset, &value, sizeof(T));
        issue(coop, team, peer, descriptor, remote, ncclGin_None());
    }

    template <typename T, typename... Rest>
    NCCL_DEVICE_INLINE void putValue(ncclTeam team, int peer, ncclSymPtr<T> dst, T value, Rest... rest) const
    {
        putValue(team, peer, dst.window, dst.offset, value, rest...);
    }

    template <typename Remote, typename Coop = ncclCoopThread, typename... Hints>
    NCCL_DEVICE_INLINE void signal(ncclTeam team, int peer, Remote remote, Coop coop = {}, Hints...) const
    {
        put(team, peer, nullptr, 0, nullptr, 0, 0, remote, ncclGin_None(), coop);
    }

    /* The data is there after a flush. */
    template <typename Coop = ncclCoopThread, typename... Hints>
    NCCL_DEVICE_INLINE void get(ncclTeam team, int peer, ncclWindow_t remoteWindow, size_t remoteOffset,
                                ncclWindow_t localWindow, size_t localOffset, size_t bytes, Coop coop = {},
                                Hints...) const
    {
        issue(coop, team, peer,
              transfer(FERRY_GET, remoteWindow, remoteOffset, localWindow, localOffset, bytes),
              ncclGin_None(), ncclGin_None());
    }

    /* ---- Completion. A put that has completed has landed. ---- */

    /* Waits for all that the context has been given so far. */
    template <typename Coop, typename... Hints>
    NCCL_DEVICE_INLINE void flush(Coop coop, cuda::memory_order = cuda::memory_order_acquire, Hints...) const
    {
        coop.sync();
        if (coop.thread_rank() == 0)
            drain({});
        coop.sync();
    }

    /* The same in two steps. */
    template <typename Coop = ncclCoopThread, typename... Hints>
    NCCL_DEVICE_INLINE void flushAsync(ncclTeam, uint32_t, ncclGinRequest_t *request, Coop coop = {},
                                       Hints...) const
    {
        ferry_writer queue = writer();

        coop.sync();
        request->opaque[0] = ferry_queue_taken(&queue);
        coop.sync();
    }

    template <typename Coop = ncclCoopThread, typename... Hints>
    NCCL_DEVICE_INLINE void wait(ncclGinRequest_t &request, Coop coop = {}, Hints...) const
    {
        if (coop.thread_rank() == 0)
            await_tickets(request.opaque[0], {});
        coop.sync();
    }

    /* ---- Signals and counters. Waits compare the low `bits` bits, which may wrap. ---- */

    NCCL_DEVICE_INLINE uint64_t readSignal(ncclGinSignal_t signal, int bits = 64,
                                           cuda::memory_order order = cuda::memory_order_acquire) const
    {
        return read(word(signal), bits, order);
    }

    NCCL_DEVICE_INLINE uint64_t readSignal(ncclWindow_t window, size_t offset, int bits = 64,
                                           cuda::memory_order order = cuda::memory_order_acquire) const
    {
        return read((uint64_t *)ncclGetLocalPointer(window, offset), bits, order);
    }

    NCCL_DEVICE_INLINE uint64_t readCounter(ncclGinCounter_t counter, int bits = 56,
                                            cuda::memory_order order = cuda::memory_order_acquire) const
    {
        return read(word(counter_index(counter)), bits, order);
    }

    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignal(Coop coop, ncclGinSignal_t signal, uint64_t least, int bits = 64,
                                       cuda::memory_order order = cuda::memory_order_acquire) const
    {
        await(coop, true, word(signal), least, bits, order);
    }

    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignal(Coop coop, ncclWindow_t window, size_t offset, uint64_t least,
                                       int bits = 64,
                                       cuda::memory_order order = cuda::memory_order_acquire) const
    {
        await(coop, true, (uint64_t *)ncclGetLocalPointer(window, offset), least, bits, order);
    }

    template <typename Coop>
    NCCL_DEVICE_INLINE void waitCounter(Coop coop, ncclGinCounter_t counter, uint64_t least, int bits = 56,
                                        cuda::memory_order order = cuda::memory_order_acquire) const
    {
        await(coop, false, word(counter_index(counter)), least, bits, order);
    }

    /* Nothing may add to the word meanwhile. */
    NCCL_DEVICE_INLINE void resetSignal(ncclGinSignal_t signal) const
    {
        FERRY_STORE(word(signal), (uint64_t)0);
        *getSignalShadowPtr(signal) = 0;
    }

    NCCL_DEVICE_INLINE void resetSignal(ncclWindow_t window, size_t offset) const
    {
        FERRY_STORE((uint64_t *)ncclGetLocalPointer(window, offset), (uint64_t)0);
    }

    NCCL_DEVICE_INLINE void resetCounter(ncclGinCounter_t counter) const
    {
        FERRY_STORE(word(counter_index(counter)), (uint64_t)0);
    }

    /* ---- Shadows: a word beside each signal, in which a program counts what it expects. ---- */

    NCCL_DEVICE_INLINE uint64_t *getSignalShadowPtr(ncclGinSignal_t signal) const
    {
        return (uint64_t *)(comm.ferryState + 1) + (size_t)contextId * (size_t)comm.ginSignalCount + signal;
    }

    NCCL_DEVICE_INLINE void increaseSignalShadow(ncclGinSignal_t signal, uint64_t delta) const
    {
        FERRY_ADD(getSignalShadowPtr(signal), delta);
    }

    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignalMeetShadow(Coop coop, ncclGinSignal_t signal, int bits = 64,
                                                 cuda::memory_order order = cuda::memory_order_acquire) const
    {
        coop.sync();
        waitSignal(coop, signal, FERRY_LOAD(getSignalShadowPtr(signal)), bits, order);
    }

    /* Waits until the signal is `leastDelta` ahead of its shadow, and moves the shadow up to it. */
    template <typename Coop, typename Uint>
    NCCL_DEVICE_INLINE void
    waitSignalFollowShadow(Coop coop, ncclGinSignal_t signal, Uint leastDelta, Uint *before, Uint *delta,
                           int bits = 64, cuda::memory_order order = cuda::memory_order_acquire) const
    {
        uint64_t *shadow = getSignalShadowPtr(signal);

        coop.sync();
        uint64_t old = FERRY_LOAD(shadow);
        waitSignal(coop, signal, old + leastDelta, bits, order);
        if (coop.thread_rank() == 0)
            FERRY_STORE(shadow, readSignal(signal, 64, order));
        coop.sync();
        *before = (Uint)old;
        *delta = (Uint)ferry_low_bits(FERRY_LOAD(shadow) - old, bits);
        coop.sync();
    }

  private:
    template <typename Coop>
    friend struct ncclGinBarrierSession;

    NCCL_DEVICE_INLINE ferry_writer writer() const
    {
        auto &queue = comm.ferryState->queues[contextId];
        return {queue.page, &queue.tickets, comm.ferryStatus + FERRY_STATUS_ERROR};
    }

    NCCL_DEVICE_INLINE size_t counter_index(ncclGinCounter_t counter) const
    {
        return (size_t)comm.ginSignalCount + counter;
    }

    /* Of one of the context's words, in bytes under the communicator's key. */
    NCCL_DEVICE_INLINE uint64_t word_offset(size_t index) const
    {
        return (contextId * FERRY_CONTEXT_WORDS(comm.ginSignalCount, comm.ginCounterCount) + index) *
               sizeof(uint64_t);
    }

    NCCL_DEVICE_INLINE uint64_t *word(size_t index) const
    {
        return comm.ferryWords + word_offset(index) / sizeof(uint64_t);
    }

    static NCCL_DEVICE_INLINE uint32_t key(ncclWindow_t window)
    {
        return window ? ferry_constant(&ferry_window(window)->ginKey) : 0;
    }

    static NCCL_DEVICE_INLINE ferry_descriptor transfer(ferry_op op, ncclWindow_t remote, size_t remoteOffset,
                                                        ncclWindow_t local, size_t localOffset, size_t bytes)
    {
        return {localOffset, remoteOffset, bytes, 0, 0, key(local), key(remote), 0, 0, (uint32_t)op};
    }

    static NCCL_DEVICE_INLINE void attach(ferry_descriptor &to, uint32_t signalKey, uint64_t offset,
                                          uint64_t add)
    {
        to.signal_key = signalKey;
        to.signal_offset = offset;
        to.signal_add = add;
    }

    /* clang-format off */
    NCCL_DEVICE_INLINE void attach(ferry_descriptor &, ncclGin_None) const {}
    NCCL_DEVICE_INLINE void attach(ferry_descriptor &to, ncclGin_SignalInc a) const { attach(to, comm.ferryKey, word_offset(a.signal), 1); }
    NCCL_DEVICE_INLINE void attach(ferry_descriptor &to, ncclGin_SignalAdd a) const { attach(to, comm.ferryKey, word_offset(a.signal), a.value); }
    NCCL_DEVICE_INLINE void attach(ferry_descriptor &to, ncclGin_VASignalInc a) const { attach(to, key(a.signalWindow), a.signalOffset, 1); }
    NCCL_DEVICE_INLINE void attach(ferry_descriptor &to, ncclGin_VASignalAdd a) const { attach(to, key(a.signalWindow), a.signalOffset, a.value); }
    NCCL_DEVICE_INLINE void count(ncclGin_None) const {}
    /* clang-format on */

    /* The signal of a flush is this rank's own. */
    NCCL_DEVICE_INLINE void count(ncclGin_CounterInc action) const
    {
        ferry_descriptor descriptor = transfer(FERRY_FLUSH, nullptr, 0, nullptr, 0, 0);

        attach(descriptor, comm.ferryKey, word_offset(counter_index(action.counter)), 1);
        post(descriptor);
    }

    /* A descriptor carries only an aligned value of 4 or 8 bytes. Any other is put from its slot's word. */
    NCCL_DEVICE_INLINE void value_spill(ferry_descriptor &descriptor, uint64_t ticket) const
    {
        size_t index = counter_index((uint32_t)comm.ginCounterCount) + ticket % FERRY_QUEUE_SLOTS;

        if ((descriptor.size == 4 || descriptor.size == 8) && descriptor.remote_offset % descriptor.size == 0)
            return;
        FERRY_STORE(word(index), descriptor.local_offset);
        descriptor.op = FERRY_PUT;
        descriptor.local_key = comm.ferryKey;
        descriptor.local_offset = word_offset(index);
    }

    /* A ticket that is given up leaves a gap, but the communicator has failed by then. */
    NCCL_DEVICE_INLINE void post(ferry_descriptor descriptor) const
    {
        ferry_writer queue = writer();

        if (ferry_has_failed(comm))
            return;
        uint64_t ticket = ferry_queue_take(&queue);
        if (ferry_await(comm, {FERRY_NO_PEER, false}, {},
                        [&] { return ferry_queue_has_room(&queue, ticket); }))
            return;
        if (descriptor.op == FERRY_PUT_VALUE)
            value_spill(descriptor, ticket);
        ferry_queue_write(&queue, ticket, &descriptor);
    }

    template <typename Coop, typename Remote, typename Local>
    NCCL_DEVICE_INLINE void issue(Coop coop, ncclTeam team, int peer, ferry_descriptor descriptor,
                                  Remote remote, Local local) const
    {
        coop.sync();
        if (coop.thread_rank() == 0) {
            descriptor.peer = (uint32_t)ncclTeamRankToWorld(comm, team, peer);
            attach(descriptor, remote);
            post(descriptor);
            count(local);
        }
        coop.sync();
    }

    NCCL_DEVICE_INLINE ncclResult_t await_tickets(uint64_t tickets, ferry_deadline deadline) const
    {
        ferry_writer queue = writer();

        return ferry_await(comm, {FERRY_NO_PEER, false}, deadline,
                           [&] { return !tickets || ferry_queue_has_completed(&queue, tickets); });
    }

    NCCL_DEVICE_INLINE ncclResult_t drain(ferry_deadline deadline) const
    {
        ferry_writer queue = writer();
        return await_tickets(ferry_queue_taken(&queue), deadline);
    }

    static NCCL_DEVICE_INLINE uint64_t read(const uint64_t *count, int bits, cuda::memory_order order)
    {
        uint64_t value = ferry_poll(count);

        if (ferry_acquires(order))
            ferry_acquire();
        return ferry_low_bits(value, bits);
    }

    /* Any rank may be the one that a signal is to come from. */
    template <typename Coop>
    NCCL_DEVICE_INLINE void await(Coop coop, bool everyone, const uint64_t *count, uint64_t least, int bits,
                                  cuda::memory_order order) const
    {
        coop.sync();
        if (coop.thread_rank() == 0)
            ferry_await_count(comm, {FERRY_NO_PEER, everyone}, {}, count, least, bits, order);
        coop.sync();
    }
};

#endif
#endif
