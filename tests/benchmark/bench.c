/* Runs ferry-bench and reads its JSON. */
#include "tests/benchmark/bench.h"

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const struct command *shell(int status, const char *line)
{
    static struct command command;
    sandbox_open();
    setenv("FERRY_BACKEND", "host", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("BENCH", build_path("bin/ferry-bench").text, 1);
    setenv("FAULTY", build_path("lib/ferry-bench/faulty.so").text, 1);
    command_free(&command);
    command = command_run((const char *const[]){"sh", "-c", line, NULL});
    CHECKF(command.status == status, "status %d, not %d, from: %s\n%s%s", command.status, status, line,
           command.err, command.out);
    return &command;
}

const json_t *shell_json(int status, const char *line)
{
    static json_t *rows;
    const char *text = shell(status, line)->out;
    json_error_t error;
    json_decref(rows);
    rows = json_loads(text, 0, &error);
    CHECKF(json_is_array(rows), "%s in: %s", error.text, text);
    return rows;
}

double row_number(const json_t *row, const char *place, const char *key)
{
    const json_t *value = json_object_get(place ? json_object_get(row, place) : row, key);
    CHECKF(json_is_number(value), "no number %s in %s", key, json_dumps(row, 0));
    return json_number_value(value);
}

void rows_check_right(const json_t *rows, size_t count)
{
    CHECK_EQ(json_array_size(rows), count);
    for (size_t i = 0; i < count; i++) {
        CHECK(row_number(json_array_get(rows, i), "out_of_place", "time_us") > 0);
        CHECK_EQ(row_number(json_array_get(rows, i), "out_of_place", "wrong"), 0);
    }
}

void port_choose(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && !bind(fd, (struct sockaddr *)&address, size));
    CHECK(!getsockname(fd, (struct sockaddr *)&address, &size));
    close(fd);
    char port[8];
    snprintf(port, sizeof(port), "%d", ntohs(address.sin_port));
    setenv("PORT", port, 1);
}
