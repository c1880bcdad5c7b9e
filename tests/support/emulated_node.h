/* Nodes whose daemon has emulated NICs (tests/emulated_nic/device.h). The suite must depend on
 * `emulated_nic`. */
#pragma once

/* Starts a node's daemon with these EMULATED_NICS. It moves payloads if EMULATED_NIC_COPY is set. */
void emulated_node_start(int node, const char *nics);
