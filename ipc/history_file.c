/* What the writer and the reader of history files share. */
#include "ipc/history_file.h"

#include <stdio.h>
#include <stdlib.h>

/* As the XDG Base Directory Specification has it. */
bool history_user_root(char root[static PATH_MAX])
{
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && *state == '/')
        return snprintf(root, PATH_MAX, "%s/ferry", state) < PATH_MAX;
    return home && *home == '/' && snprintf(root, PATH_MAX, "%s/.local/state/ferry", home) < PATH_MAX;
}

void *packed_append(ProtobufCBinaryData *field, const ProtobufCMessage *message)
{
    uint8_t *data = realloc(field->data, field->len + protobuf_c_message_get_packed_size(message) + 1);
    if (data) {
        field->data = data;
        field->len += protobuf_c_message_pack(message, data + field->len);
    }
    return data;
}

void *packed_append_links(ProtobufCBinaryData *field, const Ferry__CommReport *piece)
{
    Ferry__HistoryLinks links = FERRY__HISTORY_LINKS__INIT;
    links.n_links = piece->n_links;
    links.links = piece->links;
    return packed_append(field, &links.base);
}
