/* Errors that only a rare race produces in the campaign, and whether it accepts them. */
#include "tests/campaign/campaign_rank.h"
#include "tests/conformance/conformance.h"

TestSuite(verdict, .timeout = 10);

Test(verdict, accepts_the_death_of_the_ids_creator_only_for_the_victim_in_init)
{
    static struct shared_state shared = {.rank_states = {{.pid = 100}, {.pid = 101}}};
    static const char text[] =
        "the process that made the unique id (host node0, pid 101) died before all ranks had joined";
    struct script script = {.ranks = 2, .fault = FAULT_KILL, .victim = 1};
    struct campaign_rank self = {.script = &script, .shared = &shared};

    CHECK(fault_explains(&self, ncclRemoteError, text));
    CHECK(!fault_explains(&self, ncclSystemError, text));
    self.step = 1;
    CHECK(!fault_explains(&self, ncclRemoteError, text));
    self.step = script.victim = 0;
    CHECK(!fault_explains(&self, ncclRemoteError, text));
}
