/* Ranks that come and give up at random must all get the same result of each vote, and the same offers. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <sched.h>

#include "libclient/exec/copy_vote.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

TestSuite(vote, .timeout = 120);

enum { VOTERS = 3, VOTES = 3000, PATIENT_EVERY = 10 };

static struct copy_ballot ballot;
static uint64_t offers[VOTERS][2];
static enum vote results[VOTERS][VOTES];

static void *voter_run(void *argument)
{
    size_t me = (size_t)((enum vote(*)[VOTES])argument - results);
    struct random random = random_open(me);
    struct copy_voter voter = {0};

    for (uint64_t number = 0; number < VOTES; number++) {
        bool is_patient = number % PATIENT_EVERY == 0;
        offers[me][voter.agreements % 2] = number;
        vote_cast(&ballot, &voter, is_patient || random_below(&random, 8),
                  is_patient ? 100000000 : (uint32_t)random_below(&random, 100));
        while ((results[me][number] = vote_count(&ballot, &voter, VOTERS)) == VOTE_OPEN)
            sched_yield();
        for (size_t other = 0; results[me][number] == VOTE_ZERO_COPY && other < VOTERS; other++)
            CHECK_EQ(offers[other][(voter.agreements - 1) % 2], number);
    }
    return NULL;
}

Test(vote, all_ranks_get_one_result)
{
    pthread_t threads[VOTERS];
    unsigned agreed = 0;

    for (size_t index = 0; index < VOTERS; index++)
        CHECK(!pthread_create(&threads[index], NULL, voter_run, results[index]));
    for (size_t index = 0; index < VOTERS; index++)
        CHECK(!pthread_join(threads[index], NULL));
    for (size_t number = 0; number < VOTES; number++) {
        agreed += results[0][number] == VOTE_ZERO_COPY;
        CHECK(number % PATIENT_EVERY || results[0][number] == VOTE_ZERO_COPY);
        for (size_t index = 1; index < VOTERS; index++)
            CHECK_EQ(results[index][number], results[0][number]);
    }
    CHECK(agreed < VOTES);
}
