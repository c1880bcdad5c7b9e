/* Reads an input. */
#include "tests/fuzz/script.h"

#include <stdlib.h>

#include "daemon/base/daemon.h"

struct scrap {
    struct scrap *next;
    uint64_t data[];
};

static const uint8_t *at;
static size_t left;
static bool paused;
static struct scrap *scraps;

void script_start(const uint8_t *data, size_t size)
{
    at = data;
    left = size;
}

bool script_is_over(void)
{
    return !left;
}

bool script_pause(bool pause)
{
    bool was = paused;
    paused = pause;
    return was;
}

uint8_t script_byte(void)
{
    if (paused || !left)
        return 0;
    left--;
    return *at++;
}

unsigned script_below(unsigned bound)
{
    return script_byte() % bound;
}

bool script_dares(void)
{
    return script_byte() >= 0xc0;
}

static uint64_t word_read(int bytes)
{
    uint64_t word = 0;
    for (int i = 0; i < bytes; i++)
        word |= (uint64_t)script_byte() << 8 * i;
    return word;
}

uint64_t script_number(void)
{
    static const uint8_t powers[] = {6, 7, 8, 9, 10, 12, 13, 14, 16, 19, 20, 22, 31, 32, 63, 64};
    uint8_t form = script_byte();
    if (form < 0x80)
        return form < 0x40 ? form : form % 4;
    if (form >= 0xe0)
        return word_read(form < 0xf8 ? 2 : 8);
    static const int nudges[] = {0, -1, 1, -8, 8, -4};
    unsigned power = powers[form % 16];
    return (power < 64 ? (uint64_t)1 << power : 0) + (uint64_t)nudges[form / 16 - 8];
}

void script_scribble(void *bytes, size_t size)
{
    for (int turn = 0; size && turn < 16 && script_dares(); turn++) {
        size_t place = script_byte() % size;
        ((uint8_t *)bytes)[place] = script_byte();
    }
}

void *script_alloc(size_t size)
{
    struct scrap *scrap = must_alloc(sizeof *scrap + size);
    scrap->next = scraps;
    scraps = scrap;
    return scrap->data;
}

void script_end(void)
{
    for (struct scrap *next; scraps; scraps = next) {
        next = scraps->next;
        free(scraps);
    }
}
