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

void emit_stage_blocks(struct builder *builder, const struct team *team)
{
    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++)
        emit_input(builder, team_after(team, step), team_after(team, step), team_after(team, step));
}

void emit_push_blocks(struct builder *builder, const struct team *team)
{
    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, own(builder, BUFFER_IN, peer), NOWHERE, pushed_to(peer, peer, team->me));
    }
}

void emit_gather_inputs(struct builder *builder, const struct team *team)
{
    emit_move(builder, MOVE_COPY, 1);
    for (uint32_t step = 1; step <= team->size; step++) {
        uint32_t member = team_after(team, step);
        emit_operand(builder, pulled_from(BUFFER_IN, 0, member, 0), own(builder, BUFFER_OUT, member),
                     NOWHERE);
    }
}
