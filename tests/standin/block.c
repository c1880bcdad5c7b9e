/*
 * Runs a block in rounds. In a round each thread that is not at the barrier has one turn, which lasts until
 * it reaches the barrier, ends, or has polled for a while. The order of turns changes at every barrier.
 */
#include "tests/standin/block.h"

#include <link.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum {
    STACK_BYTES = 32768 + 5 * 64, /* the odd lines spread the stacks' tops over the cache */
    SAVED_REGISTERS = 6,
    BARRIERS_BEFORE_REST = 12,
    YIELDS_BEFORE_SLEEP = 4,
    SLEEP_STEP_NANOSECONDS = 10000,
    SLEEP_MOST_NANOSECONDS = 500000,
    POISON = 0xa5,
};

struct fibers {
    struct emulated_block block;
    const struct block_order *order;
    uint64_t random;
    void *home, *saved[BLOCK_MAX_THREADS]; /* stack pointers */

    /* Those that pass go back to the front of `turns`, for the next round. */
    uint16_t turns[BLOCK_MAX_THREADS];
    uint32_t turn, turn_count, passed;
    uint32_t waiting, ended;
    int site;
    uint32_t idle_barriers, rests;

    void *shared;
    size_t shared_bytes;
    char dynamic[BLOCK_SHARED_BYTES] __attribute__((aligned(64)));
    char stacks[BLOCK_MAX_THREADS][STACK_BYTES] __attribute__((aligned(64)));
};

__thread struct emulated_block *emulated_block;
static atomic_bool trapped;

void stack_switch(void **from, void *to);
__asm__(".pushsection .text\n.globl stack_switch\n.hidden stack_switch\nstack_switch:\n"
        "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
        "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
        "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n.popsection");

static struct fibers *running(void)
{
    return (struct fibers *)emulated_block;
}

static uint32_t random_next(struct fibers *fibers)
{
    fibers->random = fibers->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(fibers->random >> 33);
}

/* From any thread, up or down: either of two threads is as likely to come first. */
static void turns_deal(struct fibers *fibers)
{
    uint32_t count = fibers->order->threads, thread = (uint32_t)((uint64_t)random_next(fibers) * count >> 31);
    uint32_t step = random_next(fibers) % 2 ? 1 : count - 1;

    for (uint32_t turn = 0; turn < count; turn++) {
        fibers->turns[turn] = (uint16_t)thread;
        thread += thread + step < count ? step : step - count;
    }
    fibers->turn_count = count;
    fibers->waiting = 0;
}

/* Whatever this block waits for needs a CPU. */
static void block_rest(struct fibers *fibers)
{
    long nanoseconds = ((long)fibers->rests++ - YIELDS_BEFORE_SLEEP) * SLEEP_STEP_NANOSECONDS;

    fibers->idle_barriers = 0;
    if (nanoseconds > SLEEP_MOST_NANOSECONDS)
        nanoseconds = SLEEP_MOST_NANOSECONDS;
    if (nanoseconds <= 0)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

/* Returns false if the block has ended. */
static bool round_next(struct fibers *fibers)
{
    if (trapped || fibers->ended == fibers->order->threads)
        return false;
    if (fibers->block.stored)
        fibers->idle_barriers = fibers->rests = 0;
    else if (fibers->passed || ++fibers->idle_barriers == BARRIERS_BEFORE_REST)
        block_rest(fibers);

    if (fibers->passed)
        fibers->turn_count = fibers->passed;
    else if (fibers->ended)
        standin_abort("%s: %u threads have ended while the others wait at the barrier on line %d",
                      fibers->order->kernel->name, fibers->ended, fibers->site);
    else
        turns_deal(fibers);
    fibers->turn = fibers->passed = 0;
    fibers->block.stored = false;
    return true;
}

static void turn_end(struct fibers *fibers)
{
    uint32_t previous = fibers->block.thread;

    fibers->block.loads = 0;
    if (++fibers->turn == fibers->turn_count && !round_next(fibers))
        stack_switch(&fibers->saved[previous], fibers->home);
    fibers->block.thread = fibers->turns[fibers->turn];
    if (fibers->block.thread != previous)
        stack_switch(&fibers->saved[previous], fibers->saved[fibers->block.thread]);
}

void block_barrier(int site)
{
    struct fibers *fibers = running();

    if (fibers->waiting++ && site != fibers->site)
        standin_abort("%s: threads wait at different barriers, on lines %d and %d",
                      fibers->order->kernel->name, fibers->site, site);
    fibers->site = site;
    turn_end(fibers);
}

void block_pass(void)
{
    struct fibers *fibers = running();

    fibers->turns[fibers->passed++] = (uint16_t)fibers->block.thread;
    turn_end(fibers);
}

void block_trap(void)
{
    trapped = true;
    for (;;)
        block_pass();
}

bool kernel_has_trapped(void)
{
    return trapped;
}

void block_check(uintptr_t address, size_t size, size_t alignment)
{
    const struct block_order *order = running()->order;
    struct address_range *known = emulated_block->known, range = known[0];
    size_t at = 0;

    /* Moves each range back by one, up to the one that is sought. */
    while (address - range.base >= range.size && ++at < BLOCK_KNOWN_RANGES) {
        struct address_range next = known[at];
        known[at] = range;
        range = next;
    }
    bool mapped = at < BLOCK_KNOWN_RANGES || memory_reachable(order->device, address, &range);
    if (!mapped || address + size > range.base + range.size || address % alignment)
        standin_abort("%s, device %d, block %u, thread %u: %zu bytes at %#lx are %s", order->kernel->name,
                      order->device, order->index, emulated_block->thread, size, address,
                      address % alignment ? "misaligned" : "not memory that the device may access");
    known[0] = range;
}

static void fiber_main(void)
{
    struct fibers *fibers = running();

    fibers->order->kernel->run(fibers->order->argument);
    fibers->ended++;
    turn_end(fibers);
}

/* Kernels' shared variables are this library's zeroed thread storage. */
static int shared_find(struct dl_phdr_info *library, size_t size, void *context)
{
    struct fibers *fibers = context;
    (void)size;

    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[i];
        if (part->p_type == PT_TLS &&
            (uintptr_t)&emulated_block - (uintptr_t)library->dlpi_tls_data < part->p_memsz) {
            fibers->shared = (char *)library->dlpi_tls_data + part->p_filesz;
            fibers->shared_bytes = part->p_memsz - part->p_filesz;
        }
    }
    return fibers->shared != NULL;
}

static struct fibers *fibers_new(void)
{
    struct fibers *fibers = mmap(NULL, sizeof(*fibers), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (fibers == MAP_FAILED)
        standin_abort("no memory for a block's stacks");
    madvise(fibers, sizeof(*fibers), MADV_NOHUGEPAGE);
    emulated_block = &fibers->block;
    if (!dl_iterate_phdr(shared_find, fibers))
        standin_abort("cannot find the kernels' shared memory");
    return fibers;
}

void fibers_free(struct fibers *fibers)
{
    if (fibers)
        munmap(fibers, sizeof(*fibers));
}

void block_run(struct fibers **kept, const struct block_order *order)
{
    struct fibers *fibers = *kept ? *kept : (*kept = fibers_new());

    memset(fibers->shared, POISON, fibers->shared_bytes);
    memset(fibers->dynamic, POISON, order->dynamic_bytes);
    emulated_block = &fibers->block;
    fibers->order = order;
    fibers->random = order->seed;
    fibers->turn = fibers->passed = fibers->ended = fibers->idle_barriers = fibers->rests = 0;
    for (uint32_t thread = 0; thread < order->threads; thread++) {
        void **top = (void **)(fibers->stacks[thread] + STACK_BYTES);
        top[-1] = NULL;
        top[-2] = (void *)fiber_main;
        fibers->saved[thread] = (void *)(top - 2 - SAVED_REGISTERS);
    }
    turns_deal(fibers);
    fibers->block = (struct emulated_block){.thread = fibers->turns[0],
                                            .index = order->index,
                                            .threads = order->threads,
                                            .blocks = order->blocks,
                                            .dynamic_bytes = order->dynamic_bytes,
                                            .dynamic = fibers->dynamic,
                                            .late_signals = order->late_signals};
    stack_switch(&fibers->home, fibers->saved[fibers->block.thread]);
}
