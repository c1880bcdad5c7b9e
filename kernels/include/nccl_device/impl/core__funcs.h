/* Programs that want only teams and windows include this by NCCL's name for it. */
#include "../ptr.h"
