/* Prints the declared settings as the Markdown table of docs/reference/settings.md. */
#include "ipc/settings_table.h"

#include <stdio.h>

int main(void)
{
    puts("\n| Setting | Values | Default | Meaning |\n|---|---|---|---|");
    enum setting list[SETTING_COUNT];
    settings_list(list);
    for (int i = 0; i < SETTING_COUNT; i++) {
        const struct setting_row *row = &setting_rows[list[i]];
        char values[256];
        setting_describe(row, values, sizeof values);
        printf("| `%s` | %s | %s | %s |\n", row->name, values, row->fallback ? row->fallback : "unset",
               row->help);
    }
    return fflush(stdout) != 0;
}
