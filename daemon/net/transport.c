/* Lists the transports. */
#include "daemon/net/transport.h"

#include <string.h>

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
