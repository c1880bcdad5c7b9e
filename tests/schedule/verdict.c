/* Records a fault and leaves the run. */
#include "tests/schedule/verdict.h"

#include <stdarg.h>
#include <stdio.h>

void verdict_reject(struct verdict *verdict, enum fault fault, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(verdict->reason, sizeof(verdict->reason), format, arguments);
    va_end(arguments);
    verdict->fault = fault;
    longjmp(verdict->escape, 1);
}
