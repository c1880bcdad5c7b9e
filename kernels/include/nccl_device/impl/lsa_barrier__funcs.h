/* Programs that want only the LSA barrier include this by NCCL's name for it. */
#include "../lsa_barrier.h"
