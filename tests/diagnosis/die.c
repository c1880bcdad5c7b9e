/* For the parts of ferryctl that this suite links. */
#include <stdarg.h>

#include "daemon/ctl/ctl.h"
#include "tests/support/check.h"

void die(const char *format, ...)
{
    char text[LOCATION_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    FAIL("%s", text);
}
