// Which faults are switched on, and how far the process has come. See docs/test-device.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

// The amount of the fault that TEST_DEVICE_<name> describes, if it strikes now. The environment is
// read at every call, so one process can play many scenarios.
std::optional<double> Strikes(const char* name, double default_amount = 1);
bool IsSet(const char* name);

// Kernels call these first. They keep the clocks, and crash, hang, leak or dawdle when told to.
void BeforeRelu();
void BeforeOtherKernel(const char* op);
void BeforeUpdate(const char* op, const std::string& node_and_variable);

// The host hands the device one kernel, and the host needs all that it has handed over to be done.
void Launch();
void Wait();

// Whether a failed command buffer has spoilt what the device computes from here on.
bool Ruined();

// Adds to a counter in a mapped file, which outlives an abort.
void Count(const char* name);
