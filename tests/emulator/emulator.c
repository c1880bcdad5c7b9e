/* Settings, and the few services that the driver and the GPU share. */
#include "tests/emulator/emulator.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static struct settings settings;

void fatal(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "GPU emulator [%d]: %s\n", getpid(), text);
    _exit(99);
}

static int variable_number(const char *name, int fallback, int least, int most)
{
    const char *text = getenv(name);
    if (!text)
        return fallback;
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        fatal("%s is \"%s\", and must be from %d to %d", name, text, least, most);
    return (int)value;
}

static void settings_read(void)
{
    const char *dropped = getenv("EMULATOR_DROP");
    settings = (struct settings){
        .gpus = variable_number("EMULATOR_GPUS", MAX_GPUS, 1, MAX_GPUS),
        .compute_units = variable_number("EMULATOR_COMPUTE_UNITS", 4, 1, 64),
        .peers = variable_number("EMULATOR_PEERS", 1, 0, 1),
        .cut = variable_number("EMULATOR_CUT", 0, 0, 1),
        .dropped = dropped ? dropped : "",
        .seed = (uint32_t)variable_number("EMULATOR_SEED", 1, 0, INT32_MAX),
        .stalls = (uint32_t)variable_number("EMULATOR_STALLS", 0, 0, INT32_MAX),
    };
}

const struct settings *settings_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, settings_read);
    return &settings;
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        fatal("out of memory");
    return memory;
}

void *reallocate(void *memory, size_t count, size_t size)
{
    memory = reallocarray(memory, count, size);
    if (!memory)
        fatal("out of memory");
    return memory;
}

uint64_t nanoseconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Knuth's linear congruential generator. */
uint32_t random_below(uint32_t bound)
{
    static uint64_t state;
    state = (state + settings.seed) * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 32) * bound >> 32);
}

bool gpus_are_linked(int gpu, int other)
{
    return settings_get()->peers && !(settings_get()->cut && gpu + other == 1);
}
