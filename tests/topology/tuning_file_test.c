/* Tuning files as people and their tools write them. */
#include "libclient/algo/select.h"
#include "libclient/runtime/error.h"
#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

TestSuite(tuning_file, .timeout = 30);

#define TOP "ferry-tuning 1\n"
#define PLAIN_ROW "sm_90 switch 4-8 AllReduce 64K-1M twoshot LL 16"

static void blanks_squeeze(char *text)
{
    char *to = text;
    for (const char *from = text; *from; from++)
        if (*from != ' ' || from[1] != ' ')
            *to++ = *from;
    *to = '\0';
}

/* The only row as Ferry would write it, or the error. */
static const char *file_outcome(const char *path)
{
    static char text[256];
    struct tuning_file file;

    if (tuning_file_read(path, &file) != ncclSuccess)
        return error_text();
    CHECK_EQ(file.count, 1);
    tuning_row_format(file.rows, text, sizeof text);
    blanks_squeeze(text);
    ncclResult_t result = selection_check_file(&file);
    tuning_file_clear(&file);
    return result == ncclSuccess ? text : error_text();
}

static const char *bytes_outcome(const char *bytes, size_t size)
{
    sandbox_open();
    struct path path = sandbox_path("tuning");
    FILE *file = fopen(path.text, "w");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return file_outcome(path.text);
}

static const char *outcome(const char *text)
{
    return bytes_outcome(text, strlen(text));
}

Test(tuning_file, every_spelling_gives_the_same_row)
{
    static const char *const files[] = {
        TOP PLAIN_ROW,
        "\xef\xbb\xbf"
        "ferry-tuning 1\r\n\r\n" PLAIN_ROW "\r\n",
        "# mine\rFERRY-TUNING\t1\r  " PLAIN_ROW " # measured\r",
        TOP "SM_90\tSwitch\t4-8\tall_reduce\t65536-1048576\tTwo-Shot\tll\t16\n",
        TOP "sm_90 switch 4 - 8 all-reduce 64 KiB - 1 MiB two_shot LL 16\n",
        TOP "sm_90\u00a0switch 4\u20138 allreduce 64kb \u20131.0m twoshot LL 16.0\n",
        "ferry-tuning,1,,,,,,\narch,links,ranks,collective,sizes,algorithm,protocol,channels\n,,,,,,,\n"
        "\"sm_90\",\"switch\",\"4-8\",\"allreduce\",\"64 K-1 M\",\"twoshot\",\"LL\",16,\n",
        "\ufeff" TOP "\ufeff" TOP PLAIN_ROW,
        TOP TOP "sm_90; switch; 4-8; allreduce; 64K-1M; twoshot; LL; 16\n",
    };

    for (size_t index = 0; index < sizeof files / sizeof *files; index++)
        CHECK_CONTAINS(outcome(files[index]), PLAIN_ROW);
}

Test(tuning_file, ends_and_fields_may_be_open)
{
    cr_expect_str_eq(outcome(TOP "* * * * * * * *"), "* * * * * * * *");
    cr_expect_str_eq(outcome(TOP "gfx9* * 2 * 1M- push * *"), "gfx9* * 2 * 1M-inf push * *");
    cr_expect_str_eq(outcome(TOP "cpu * 3- gather -1000 * Simple 1"), "cpu * 3-inf Gather 0-1000 * Simple 1");
    cr_expect_str_eq(outcome(TOP "* host * * 1G - inf * * *"), "* host * * 1G-inf * * *");
}

Test(tuning_file, a_mistake_is_named_with_its_line)
{
    static const char *const cases[][2] = {
        {"", "tuning:1: a tuning file starts with `ferry-tuning 1`"},
        {"\n" PLAIN_ROW, "tuning:2: a tuning file starts with"},
        {"ferry-tuning 2\n" PLAIN_ROW, "tuning:1: its version is 2, and this release reads 1"},
        {TOP "\r\n# one short\r\n* * * * * * *", "tuning:4: a row needs 8 fields, and this has 7"},
        {TOP "* * * * 0-1,5M * * *", "and this has 9"},
        {TOP "links arch ranks collective sizes algorithm protocol channels",
         "the columns must be these, in this order"},
        {TOP "h100 * * * * * * *", "tuning:2: \"h100\" is not valid as field 1, arch; use *, or cpu"},
        {TOP "sm_90a * * * * * * *", "field 1, arch"},
        {TOP "gfx * * * * * * *", "field 1, arch"},
        {TOP "* nvlink * * * * * *", "\"nvlink\" is not valid as field 2, links; use *, or switch, mesh"},
        {TOP "* * 0 * * * * *", "field 3, ranks"},
        {TOP "* * 65 * * * * *", "field 3, ranks"},
        {TOP "* * * sendrecv * * * *", "field 4, collective"},
        {TOP "* * * * 64K * * *", "\"64K\" is not valid as field 5, sizes; use *, or a range"},
        {TOP "* * * * 1M-64K * * *", "field 5, sizes"},
        {TOP "* * * * 0-65.536 * * *", "field 5, sizes"},
        {TOP "* * * * 1.000-2.000 * * *", "field 5, sizes"},
        {TOP "* * * * 0-000000000000000000000000000000000000000000000000000000000000000001 * * *", "field 5"},
        {TOP "* * * * * * LL128 *", "field 7, protocol; use *, or LL, Simple or Copy"},
        {TOP "* * * * * * * 0", "field 8, channels"},
        {TOP "* * * * * tree * *", "tuning:2: Ferry has no algorithm \"tree\"; use oneshot, twoshot, "},
        {TOP "* * * gather * ring * *", "Gather has no algorithm \"ring\"; use oneshot, or *"},
        {TOP "* * * allreduce * ring LL *", "tuning:2: the ring algorithm of AllReduce has no LL protocol"},
    };

    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        CHECK_CONTAINS(outcome(cases[index][0]), cases[index][1]);
}

Test(tuning_file, what_is_no_text_file_is_refused)
{
    static char large[TUNING_FILE_MAX_BYTES + 1] = TOP PLAIN_ROW;

    CHECK_CONTAINS(bytes_outcome("\xff\xfe"
                                 "f\0e\0",
                                 6),
                   "save it as UTF-8");
    CHECK_CONTAINS(file_outcome(sandbox_path("absent").text), "absent: No such file");
    CHECK_CONTAINS(file_outcome(sandbox_dir()), "Is a directory");
    memset(large + strlen(large), '\n', sizeof large - strlen(large));
    cr_expect_str_eq(bytes_outcome(large, sizeof large - 1), PLAIN_ROW);
    CHECK_CONTAINS(bytes_outcome(large, sizeof large), "larger than 1 MiB");
}
