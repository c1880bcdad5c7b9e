/* What `make install` leaves, used from outside the tree. */
#include "tests/service/service.h"

#include "ipc/version.h"

#define MAKE "env -u MAKEFLAGS make -s -C \"$SOURCES\" BUILD=\"$(realpath \"$TREE\")\" BACKENDS=host"
#define JOB(run) "touch stop && rm -f id && { " run " . 1 2 & " run " . 0 2 && wait $!; }"

static void install_open(void)
{
#ifdef __SANITIZE_ADDRESS__
    cr_skip_test("programs without a sanitizer cannot load this build of the library");
#endif
    service_open();
    shell(0, MAKE " install-built PREFIX=\"$PWD/prefix\" && cp \"$SOURCES/tests/vm/rank.c\" .");
}

TestSuite(install, .timeout = TEST_SECONDS, .init = install_open);

Test(install, a_program_builds_with_pkg_config_and_starts_the_installed_daemon)
{
    CHECK(!setenv("PKG_CONFIG_PATH", sandbox_path("prefix/lib/pkgconfig").text, 1));
    CHECK_CONTAINS(shell(0, "pkg-config --modversion ferry"), FERRY_VERSION);
    shell(0, "cc rank.c -o rank $(pkg-config --cflags --libs ferry) -Wl,-rpath,$(pkg-config "
             "--variable=libdir ferry)");
    CHECK_CONTAINS(shell(0, "nm -D rank"), "ncclAllReduce@FERRY_0.1");
    CHECK_CONTAINS(shell(0, JOB("./rank")), "rounds were right");
    CHECK_CONTAINS(shell(0, "readlink /proc/%d/exe", ferryctl_daemon_pid()), "/prefix/bin/ferryd");
}

Test(install, a_library_that_was_copied_alone_finds_the_daemon_on_the_path)
{
    shell(0, "mkdir -p other/lib && cp prefix/lib/ferry/libnccl.so.2 other/lib && "
             "cc rank.c -Iprefix/include/ferry other/lib/libnccl.so.2 -o rank -Wl,-rpath,$PWD/other/lib");
    CHECK_CONTAINS(shell(1, "PATH=/nowhere ./rank . 0 1"), "or put it on PATH");
    CHECK_CONTAINS(shell(0, "PATH=$PWD/prefix/bin:$PATH; " JOB("./rank")), "rounds were right");
    CHECK_CONTAINS(shell(0, "readlink /proc/%d/exe", ferryctl_daemon_pid()), "/prefix/bin/ferryd");
}

Test(install, a_program_builds_with_cmake)
{
    program_require("cmake");
    shell(0, "printf '%%s\\n' 'cmake_minimum_required(VERSION 3.16)' 'project(rank C)' 'find_package(Ferry "
             "0.1 REQUIRED)' "
             "'add_executable(rank rank.c)' 'target_link_libraries(rank Ferry::ferry)' >CMakeLists.txt");
    shell(0, "cmake -B out -DCMAKE_PREFIX_PATH=\"$PWD/prefix\" && cmake --build out");
    CHECK_CONTAINS(shell(0, JOB("out/rank")), "rounds were right");
}

/* Like the originals, the stub has no symbol versions, and the program finds it by RPATH. */
Test(install, run_puts_ferry_in_place_of_the_library_that_a_program_was_linked_against)
{
    static const char *const sonames[] = {"libnccl.so.2", "librccl.so.1"};
    shell(0, "cc -c rank.c -Iprefix/include/ferry && nm -u rank.o | awk '/ nccl/ { print \"char *\" $2 "
             "\"(void) { return \\\"the original\\\"; }\" }' >original.c");
    for (int i = 0; i < 2; i++) {
        shell(0,
              "name=%s; cc -shared -fPIC original.c -o $name -Wl,-soname,$name && "
              "cc rank.o ./$name -o rank -Wl,--disable-new-dtags,-rpath,$PWD",
              sonames[i]);
        CHECK_CONTAINS(shell(1, "./rank . 0 1"), "the original");
        CHECK_CONTAINS(shell(0, JOB("prefix/bin/ferryctl run -- ./rank")), "rounds were right");
        shell(
            0,
            "PATH=$PWD:$PATH LD_DEBUG=libs prefix/bin/ferryctl run rank 2>&1 | grep 'init: .*/lib/ferry/%s'",
            sonames[i]);
    }
}

Test(install, run_sets_the_environment_and_passes_the_status_on)
{
    const char *show = "sh -c 'echo $LD_PRELOAD $VLLM_NCCL_SO_PATH; exit 7'";
    char expected[3 * PATH_MAX];
    struct path form = sandbox_path("prefix/lib/ferry/librccl.so.1");
    snprintf(expected, sizeof expected, "libm.so.6:%s %s\n", form.text, form.text);
    CHECK_CONTAINS(shell(7, "LD_PRELOAD=libm.so.6 prefix/bin/ferryctl run --as rccl %s", show), expected);
    CHECK_CONTAINS(shell(7, "FERRY_BACKEND=hip prefix/bin/ferryctl run -- %s", show), "librccl.so.1");
    CHECK_CONTAINS(shell(7, "FERRY_BACKEND=cuda prefix/bin/ferryctl run -- %s", show), "libnccl.so.2");
    CHECK_CONTAINS(shell(127, "ferryctl run ./absent"), "cannot run `./absent`");
    CHECK_CONTAINS(shell(126, "ferryctl run ./rank.c"), "Permission denied");
    CHECK_CONTAINS(shell(1, "mv prefix 'a b' && 'a b/bin/ferryctl' run true"), "has a space");
}

Test(install, nothing_is_shadowed_settings_are_kept_and_uninstall_removes_the_rest)
{
    shell(0,
          MAKE " install-built PREFIX=/usr DESTDIR=\"$PWD/root\" && echo edited >root/etc/ferry/ferryd.conf");
    shell(0,
          MAKE " install-built PREFIX=/usr DESTDIR=\"$PWD/root\" && grep edited root/etc/ferry/ferryd.conf");
    shell(1, "cd root && find . -name '*[nr]ccl*' | grep -v -e ^./usr/lib/ferry/ -e ^./usr/include/ferry/");
    shell(1, "grep -rIE \"@[A-Z]+@|$PWD\" root");
    shell(0, MAKE " uninstall PREFIX=/usr DESTDIR=\"$PWD/root\"");
    cr_assert_str_eq(shell(0, "find root ! -type d"), "root/etc/ferry/ferryd.conf\n");
    CHECK_CONTAINS(shell(2, MAKE " install-built PREFIX=relative DESTDIR=\"$PWD/root\""), "absolute");
}

Test(install, the_units_are_valid_and_score_2_or_better)
{
    program_require("systemd-analyze");
    shell(
        0,
        "cd prefix/lib/systemd/system && grep '=/run/ferry/ferryd" PROTOCOL_SUFFIX ".sock$' ferryd.socket && "
        "grep '=/run/ferry/%%i.sock$' ferryd@.socket && grep '^Requires=ferryd@%%i.socket' ferryd@.service");
    shell(0, "sed -i \"s|=/opt/ferry/%%i/|=$PWD/prefix/|\" prefix/lib/systemd/system/ferryd@.service");
    cr_assert_str_empty(
        shell(0, "systemd-analyze verify --man=no --recursive-errors=no prefix/lib/systemd/system/*"));
    shell(0,
          "systemd-analyze security --offline=true --threshold=20 prefix/lib/systemd/system/ferryd.service");
}

/* Each word that the command prints heads an entry of the page. */
static void page_check(const char *page, const char *words)
{
    cr_assert_str_empty(
        shell(0,
              "text=$(tr -d '\\\\' <prefix/share/man/%s); words=$(%s) && for word in $words; do "
              "grep -qE -- \"^\\.B.* $word\\b\" <<<$text || echo $word; done",
              page, words));
}

static const char *completion_of(const char *words)
{
    return shell(0,
                 "source prefix/share/bash-completion/completions/ferryctl; COMP_WORDS=(ferryctl %s); "
                 "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _ferryctl ferryctl; echo ${COMPREPLY[*]}",
                 words);
}

Test(install, the_manuals_and_the_completion_know_the_commands_and_options)
{
    page_check("man1/ferryctl.1", "ferryctl --help | grep -oE '^  [a-z]+ |--[a-z]+'");
    page_check("man8/ferryd.8",
               "ferryd --help | grep -oE -- '--[a-z]+' && ferryctl settings | grep -o '^FERRY_USER\\w*'");
    cr_assert_str_eq(completion_of("d"), "doctor drain\n");
    cr_assert_str_eq(completion_of("--json buffers --p"), "--pid\n");
    cr_assert_str_eq(completion_of("run --as r"), "rccl\n");
}
