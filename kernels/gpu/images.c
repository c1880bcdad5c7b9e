/* Embeds the code objects that kernels/build.mk lists, as IMAGE(backend, arch), in GPU_IMAGES. */
#include "kernels/gpu/images.h"

#define IMAGE(backend, arch)                                                                                 \
    __asm__(".pushsection .rodata\n.balign 4096\nimage_" #backend #arch ":\n"                                \
            ".incbin \"" GPU_IMAGE_FOLDER "/" #backend #arch ".image\"\nend_" #backend #arch                 \
            ":\n.popsection");                                                                               \
    __attribute__((visibility("hidden"))) extern const char image_##backend##arch[], end_##backend##arch[];
GPU_IMAGES
#undef IMAGE

#define IMAGE(backend, arch) {#backend, #arch, image_##backend##arch, end_##backend##arch},
const struct gpu_image gpu_images[] = {GPU_IMAGES{0}};
