#pragma once

#include <set>
#include <string>
#include <utility>

// The op and the type of each kernel that the device computes itself, so that faults can strike in it.
inline std::set<std::pair<std::string, int>>& OwnKernels() {
  static std::set<std::pair<std::string, int>> kernels;
  return kernels;
}

void RegisterMetalTable(const char* path);
