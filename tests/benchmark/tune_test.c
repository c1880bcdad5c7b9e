/* ferry-bench tune writes a file that the library follows, and loses nothing that was in it. */
#include "tests/benchmark/bench.h"
#include "tests/support/check.h"

#include <criterion/criterion.h>
#include <string.h>

#define TUNE "cd $FERRY_RUNTIME_DIR && $BENCH tune --ranks 3" QUICK

TestSuite(tune, .timeout = 90);

Test(tune, the_library_follows_what_it_writes)
{
    const struct command *command = shell(0, TUNE "--sizes 64K,1K");
    CHECK_CONTAINS(command->out, "# Tuning 3 ranks: arch cpu, links memory");
    CHECK_CONTAINS(command->out, "# scatter");
    CHECK_CONTAINS(command->out, "/ferry-tuning.txt\n");
    CHECK(!strstr(command->out, " ring ") ||
          strstr(command->out, " ring ") > strstr(command->out, "# all_gather"));
    CHECK_EQ(strlen(command->err), 0);

    /* The log has the table as rows. Those of the file start at 0, and the first of each collective must
     * agree. */
    command = shell(0, "cd $FERRY_RUNTIME_DIR && FERRY_TUNING_FILE=ferry-tuning.txt NCCL_DEBUG=INFO "
                       "NCCL_DEBUG_SUBSYS=TUNING $BENCH all --ranks 3 --sizes 1K" QUICK "> log && "
                       "awk '$5 ~ /^0-/ { print $4 \" .* \" $6 \" *\" $7 }' ferry-tuning.txt | "
                       "while read -r row; do grep -c -m1 \" $row\" log; done");
    cr_expect_str_eq(command->out, "1\n1\n1\n1\n1\n1\n1\n1\n");
}

Test(tune, it_replaces_only_the_rows_that_it_measured)
{
    const struct command *command = shell(
        0,
        "cd $FERRY_RUNTIME_DIR && printf '%s\\n' 'ferry-tuning 1' '# mine' 'cpu memory 3 gather 0-1K * * 77' "
        "'cpu memory 4 gather 0-1K * * 78' 'cpu memory 3 gather 1K-1G * * 79' > real && chmod 640 real && "
        "ln -s real link && " TUNE "gather --sizes 1K --to link > /dev/null && " TUNE
        "gather --sizes 1K --to link > /dev/null && test -L link && stat -c %a real* && tr -s ' ' < real | "
        "sed 's/oneshot [A-Za-z]*/CHOICE/'");
    cr_expect_str_eq(command->out,
                     "640\nferry-tuning 1\n# arch links ranks collective sizes algorithm protocol channels\n"
                     "cpu memory 3 Gather 0-1K CHOICE *\n# mine\ncpu memory 4 gather 0-1K * * 78\n"
                     "cpu memory 3 gather 1K-1G * * 79\n");
}

Test(tune, a_row_covers_the_call_that_was_measured)
{
    CHECK_CONTAINS(shell(0, TUNE "gather --sizes 64K > /dev/null && cat ferry-tuning.txt")->out,
                   " 65520-64K ");
}

Test(tune, settings_that_outrank_the_file_do_not_decide_its_rows)
{
    const struct command *command =
        shell(0, "export NCCL_PROTO=Simple FERRY_PACKET_BYTES=0 NCCL_CONF_FILE=$FERRY_RUNTIME_DIR/conf && "
                 "echo NCCL_ALGO=Ring > $NCCL_CONF_FILE && " TUNE "all_reduce --sizes 16");
    CHECK_CONTAINS(command->out, " 16  oneshot   LL ");
    CHECK(!strstr(command->out, " ring "));
}

Test(tune, it_refuses_before_measuring_what_it_could_not_save)
{
    CHECK_CONTAINS(shell(2, "echo notes > $FERRY_RUNTIME_DIR/notes && " TUNE "--to notes")->err,
                   "notes:1: a tuning file starts with");
    cr_expect_str_eq(shell(0, "cat $FERRY_RUNTIME_DIR/notes")->out, "notes\n");
    CHECK_CONTAINS(shell(2, TUNE "--to absent/file")->err, "cannot write absent/file: No such file");
    CHECK_CONTAINS(shell(2, TUNE "--nodes 2")->err, "tune cannot go with");
    CHECK_CONTAINS(shell(2, TUNE "sendrecv")->err, "tune is for collectives");
    CHECK_CONTAINS(shell(2, "$BENCH all_reduce --to file")->err, "are for tune");
}

Test(tune, a_terminal_gets_a_progress_bar)
{
    const struct command *command =
        shell(0, "python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' sh -c '" TUNE
                 "gather --sizes 16,32' < /dev/null");
    CHECK_CONTAINS(command->out, "[###                           ]  12%");
}
