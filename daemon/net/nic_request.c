/* Reads the settings that a rank passes to the transports. */
#include <string.h>

#include "daemon/net/transport.h"
#include "ipc/settings_table.h"

const char *nic_request_text(const struct nic_request *request, const char *name)
{
    size_t length = strlen(name);
    for (size_t i = 0; i < request->setting_count; i++)
        if (strncmp(request->settings[i], name, length) == 0 && request->settings[i][length] == '=')
            return request->settings[i] + length + 1;
    return NULL;
}

/* The rank has already validated its settings, so a bad value counts as unset. */
int nic_request_number(const struct nic_request *request, enum setting setting)
{
    const struct setting_row *row = &setting_rows[setting];
    const char *text = nic_request_text(request, row->name);
    long long value = -1;
    if (!(text && setting_parse(row, text, &value)) && row->fallback)
        setting_parse(row, row->fallback, &value);
    return (int)value;
}
