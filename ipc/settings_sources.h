/* Walks the assignments in the environment and the conf files. */
#pragma once

struct assignment {
    const char *name;
    const char *value;  /* without blanks or quotes around it; NULL if the line has a name but no `=` */
    const char *origin; /* "the environment", or "FILE:LINE" */
};

struct settings_visitor {
    void (*assignment)(void *context, const struct assignment *assignment);
    /* Optional. A conf file exists or was asked for by name, but gave the errno `error`: EILSEQ if it is not
     * 8-bit text. */
    void (*unreadable)(void *context, const char *path, int error);
    void *context;
};

/* What these pass to the visitor lasts only for each call. */

void settings_visit_environment(const struct settings_visitor *visitor);

/* One variable of the environment, if it is there. */
void settings_visit_variable(const struct settings_visitor *visitor, const char *name);

/* The conf files, from the strongest to the weakest. */
void settings_visit_files(const struct settings_visitor *visitor);
