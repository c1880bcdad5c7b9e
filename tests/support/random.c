/* Seeds the generator and shapes its output. */
#include "tests/support/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

uint64_t random_seed(void)
{
    const char *text = getenv("TEST_SEED");
    return text && *text ? strtoull(text, NULL, 0) : 1;
}

struct random random_open(uint64_t stream)
{
    return (struct random){random_mix(random_mix(random_seed()) + stream)};
}

uint64_t random_below(struct random *random, uint64_t bound)
{
    return random_next(random) % bound;
}

uint64_t random_between(struct random *random, uint64_t low, uint64_t high)
{
    return low + random_below(random, high - low + 1);
}

uint64_t random_size(struct random *random, uint64_t low, uint64_t high)
{
    double fraction = (double)(random_next(random) >> 11) * 0x1p-53;
    double from = (double)low + 1, to = (double)high + 2;
    uint64_t size = (uint64_t)(from * pow(to / from, fraction)) - 1;
    return size > high ? high : size;
}

void random_fill(struct random *random, void *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
        uint64_t word = random_next(random);
        memcpy((char *)bytes + done, &word, size - done < sizeof(word) ? size - done : sizeof(word));
    }
}
