/* Has the daemons that start from now on load tests/fabric_shim, which acts as that provider. */
#pragma once

#include <stdlib.h>

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

static inline void shim_use(const char *provider)
{
    CHECK(!setenv("LD_LIBRARY_PATH", build_path("tests/fabric_shim").text, 1) &&
          !unsetenv("TEST_LIBFABRIC") && !setenv("FABRIC_SHIM", provider, 1) &&
          !setenv("FI_PROVIDER", "cxi,efa", 1));
}
