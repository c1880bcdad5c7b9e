/* What the daemon with a gate shares with its tests. */
#pragma once

/* No job's own memory has this size. */
enum { GATED_BYTES = 77 << 16 };
