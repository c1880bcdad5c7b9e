/* A made-up sysfs, whose root is the sandbox's folder. Paths are relative to it. */
#pragma once

/* Writes a file, and makes the folders above it. */
__attribute__((format(printf, 3, 4))) void sysfs_write(const char *folder, const char *name,
                                                       const char *format, ...);
void sysfs_link(const char *path, const char *target);

/* `place` is a root complex, bridges and the function: "0000:00/0000:00:01.1/0000:01:00.0". Its folder is
 * "devices/pci" and then that. */
void sysfs_add_pci(const char *place, int socket);
