/* Programs that want only the host's calls include this by NCCL's name for it. */
#include "core.h"
