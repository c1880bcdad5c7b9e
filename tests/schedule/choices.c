/* Stands between the planner and select_choice(), by the linker's --wrap. */
#include "tests/schedule/choices.h"

#include "tests/support/check.h"

static struct choice forced;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
struct choice __real_select_choice(const struct planner *planner, const struct signature *signature);

struct choice __wrap_select_choice(const struct planner *planner, const struct signature *signature)
{
    return forced.algorithm ? forced : __real_select_choice(planner, signature);
}
/* NOLINTEND(bugprone-reserved-identifier) */

void choice_force(struct choice choice)
{
    forced = choice;
}

void choice_draw(struct random *random, uint32_t ranks, struct call *call)
{
    uint32_t seen = 0;

    if (call->signature.kind == OPERATION_SEND)
        call->choice.algorithm = &send_receive;
    for (const struct algorithm *const *row = algorithms; *row; row++)
        if ((*row)->kind == call->signature.kind &&
            (!(*row)->supports || (*row)->supports(&call->signature, ranks)) &&
            random_below(random, ++seen) == 0)
            call->choice.algorithm = *row;
    call->choice.ll = random_below(random, 2);
}

void planner_select_for(struct planner *planner, enum link_kind links)
{
    struct selection_key key = planner->selection.key;
    struct selection_overrides overrides = {.has_ll_limit = !planner->tuning.rows_choose_protocol};
    struct selection_notes notes;

    key.links = links;
    CHECK_EQ(selection_resolve(&key, &overrides, &planner->selection, &notes), ncclSuccess);
}

void ring_draw(struct random *random, uint32_t ranks, uint8_t *ring)
{
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint64_t place = random_below(random, rank + 1);
        ring[rank] = ring[place];
        ring[place] = (uint8_t)rank;
    }
}
