/* The fuzz targets, as libFuzzer calls them. Each returns 0, and aborts if the daemon does wrong. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int fuzz_client(const uint8_t *data, size_t size);
int fuzz_peer(const uint8_t *data, size_t size);
int fuzz_queue(const uint8_t *data, size_t size);
