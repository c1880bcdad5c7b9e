/* How far a member is in its exchanges, which member.h describes. */
#pragma once

#include "libclient/session/member.h"

bool member_has_exchanged(const struct member *member);
