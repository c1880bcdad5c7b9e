/* Lists the transports, and reads the settings that a rank passes to them. */
#include "daemon/net/transport.h"

#include <string.h>

#include "ipc/settings_table.h"

const struct transport *const transports[TRANSPORT_COUNT] = {
    [TRANSPORT_LOCAL] = &transport_local,
    [TRANSPORT_TCP] = &transport_tcp,
    [TRANSPORT_VERBS] = &transport_verbs,
};

const char *port_setting(const struct port_request *request, const char *name)
{
    size_t length = strlen(name);
    for (size_t i = 0; i < request->setting_count; i++)
        if (strncmp(request->settings[i], name, length) == 0 && request->settings[i][length] == '=')
            return request->settings[i] + length + 1;
    return NULL;
}

/* A rank has checked its settings, so a bad value here can simply count as unset. */
int port_number(const struct port_request *request, enum setting setting)
{
    const struct setting_row *row = &setting_rows[setting];
    const char *text = port_setting(request, row->name);
    long long value = -1;
    if (!(text && setting_parse(row, text, &value)) && row->fallback)
        setting_parse(row, row->fallback, &value);
    return (int)value;
}
