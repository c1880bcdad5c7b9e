#include "libclient/algo/algorithm.h"

const struct algorithm *const algorithms[] = {
#define ALGORITHM(name) &(name),
#include "libclient/algo/algorithms.def"
#undef ALGORITHM
    NULL,
};

uint32_t team_along_ring(const struct team *team, uint32_t steps)
{
    uint32_t place = 0;

    while (team->ring[place] != team->me)
        place++;
    return team->ring[(place + steps) % team->size];
}
