#include "faults.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

std::atomic<int64_t> steps{0}, relus{0};
std::atomic<bool> ruined{false}, busy{false};

const char* Setting(const char* name) { return getenv((std::string("TEST_DEVICE_") + name).c_str()); }

std::string StatePath(const std::string& name) {
  const char* folder = Setting("STATE");
  return std::string(folder ? folder : ".") + "/" + name;
}

double Field(const char* setting, const std::string& key, double fallback) {
  const char* at = strstr(setting, (key + "=").c_str());
  return at ? atof(at + key.size() + 1) : fallback;
}

// Only the first `times` processes to get here win a marker file.
bool Claim(const std::string& name, int times) {
  static std::mutex mutex;
  static std::map<std::string, bool> claims;
  std::lock_guard lock(mutex);
  auto [claim, first] = claims.try_emplace(name, false);
  for (int i = 0; first && i < times && !claim->second; ++i) {
    int file = open(StatePath("struck-" + name + "-" + std::to_string(i)).c_str(), O_CREAT | O_EXCL, 0644);
    claim->second = file >= 0 && close(file) == 0;
  }
  return claim->second;
}

void Leak(double megabytes) {
  size_t bytes = megabytes * (1 << 20);
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block != MAP_FAILED) memset(block, 1, bytes);
}

bool LeaksByRelu() { return IsSet("LEAK") && strstr(Setting("LEAK"), "relu="); }

void Misbehave() {
  if (Strikes("ABORT")) {
    fputs("/AppleInternal/Library/BuildRoots/Sources/MetalPerformanceShaders/MPSCore/Utility/MPSLibrary.mm:504: "
          "failed assertion `MPSKernel MTLComputePipelineStateCache unable to load function'\n", stderr);
    abort();
  }
  if (Strikes("SEGFAULT")) raise(SIGSEGV);
  if (Strikes("HANG")) for (;;) pause();

  static std::atomic<bool> complained{false}, spammed{false};
  if (auto ruins = Strikes("COMMAND_BUFFER"); ruins && !complained.exchange(true)) {
    fputs("Error: command buffer exited with error status.\n"
          "\tThe Metal Performance Shaders operations encoded on it may not have completed.\n"
          "\tError: \n\t(null)\n\tInternal Error (0000000e:Internal Error)\n", stderr);
    ruined = *ruins != 0;
  }
  if (auto lines = Strikes("SPAM", 1000); lines && !spammed.exchange(true)) {
    for (int64_t i = 0; i < *lines; ++i)
      fputs("I tensorflow/core/grappler/optimizers/custom_graph_optimizer_registry.cc:117] "
            "Plugin optimizer for device_type GPU is enabled.\n", stderr);
  }
  if (auto milliseconds = Strikes("DELAY")) usleep(*milliseconds * 1000);
}

// A step updates each variable once from each node, so a pair that comes again begins the next.
bool BeginsStep(const std::string& node_and_variable) {
  static std::mutex mutex;
  static std::set<std::string> seen;
  std::lock_guard lock(mutex);
  bool begins = seen.empty() || seen.count(node_and_variable);
  if (begins) seen.clear(), ++steps;
  seen.insert(node_and_variable);
  return begins;
}

}  // namespace

bool IsSet(const char* name) { return Setting(name) != nullptr; }
bool Ruined() { return ruined; }

std::optional<double> Strikes(const char* name, double default_amount) {
  const char* setting = Setting(name);
  if (!setting || steps < Field(setting, "step", 0) || relus < Field(setting, "relu", 0)) return {};
  if (steps >= Field(setting, "until", 1e18)) return {};
  if (int times = Field(setting, "times", 0); times && !Claim(name, times)) return {};
  return Field(setting, "amount", default_amount);
}

void BeforeOtherKernel(const char* op) {
  Count(op);
  Launch();
  Misbehave();
}

void Launch() {
  Count("launches");
  busy = true;
  if (auto milliseconds = Strikes("LAUNCH_COST", 0.1)) {
    static std::mutex one_queue;
    std::lock_guard lock(one_queue);
    usleep(*milliseconds * 1000);
  }
}

void Wait() {
  if (busy.exchange(false)) Count("waits");
}

void BeforeRelu() {
  ++relus;
  if (LeaksByRelu())
    if (auto megabytes = Strikes("LEAK")) Leak(*megabytes);
  BeforeOtherKernel("Relu");
}

void BeforeUpdate(const char* op, const std::string& node_and_variable) {
  if (BeginsStep(node_and_variable)) {
    Count("steps");
    if (!LeaksByRelu())
      if (auto megabytes = Strikes("LEAK")) Leak(*megabytes);
  }
  BeforeOtherKernel(op);
}

void Count(const char* name) {
  struct Counter { char name[56]; int64_t calls; };
  constexpr size_t kBytes = 256 * sizeof(Counter);
  static Counter* counters = [] {
    int file = open(StatePath("calls-" + std::to_string(getpid())).c_str(), O_CREAT | O_RDWR, 0644);
    if (file < 0 || ftruncate(file, kBytes) != 0) return static_cast<Counter*>(calloc(1, kBytes));
    return static_cast<Counter*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  Counter* counter = counters;
  while (counter->name[0] && strcmp(counter->name, name) != 0) ++counter;
  if (!counter->name[0]) strncpy(counter->name, name, sizeof counter->name - 1);
  ++counter->calls;
}
