/* The declaration of the settings is whole, and the manual matches it. */
#include <criterion/criterion.h>

#include "ipc/settings_table.h"

__asm__(".pushsection .rodata\n"
        "manual: .incbin \"docs/reference/settings.md\"\n.byte 0\n"
        "fresh_manual: .incbin \"" FRESH_MANUAL "\"\n.byte 0\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const char manual[], fresh_manual[];

TestSuite(manual, .timeout = 30);

Test(manual, is_up_to_date)
{
    cr_assert(strstr(fresh_manual, "| `FERRY_BACKEND` |"));
    cr_assert_str_eq(manual, fresh_manual, "docs/reference/settings.md is stale: run `make docs`");
}

Test(manual, every_setting_has_help_and_a_valid_default)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_row *row = &setting_rows[setting];
        long long value;
        cr_assert(row->name && row->help, "setting %d has no row", setting);
        cr_expect(!row->fallback || setting_parse(row, row->fallback, &value), "%s", row->name);
    }
}
