/* The code objects of the GPU executor, embedded when the library is built. */
#pragma once

struct gpu_image {
    const char *backend; /* "cuda" or "hip" */
    const char *arch;    /* such as "gfx942"; empty if the image serves every device of its back end */
    const void *data, *end;
};

/* Ends with a row of zeros. */
extern const struct gpu_image gpu_images[];
