// Preloaded, this stands in for three functions of libmlx: MLX then reports a GPU, and fails on request.
// The arithmetic is MLX's own, on the CPU.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#define EVAL "_ZN3mlx4core4evalESt6vectorINS0_5arrayESaIS2_EE"

namespace {

long evaluations = 0;

bool has(const char* fault) {
  const char* first = std::getenv(fault);
  return first != nullptr && evaluations >= std::atol(first);
}

void* real(const char* name) { return dlsym(dlopen("libmlx.so", RTLD_NOLOAD | RTLD_LAZY), name); }

}  // namespace

extern "C" {

bool is_available() asm("_ZN3mlx4core5metal12is_availableEv");
bool is_available() { return true; }

void eval(void* arrays) asm(EVAL);
void eval(void* arrays) {
  ++evaluations;
  if (has("TEST_MLX_ABORT")) {
    std::fputs("libc++abi: terminating due to uncaught exception of type std::runtime_error: [METAL] Command "
               "buffer execution failed: Internal Error (0000000e:Internal Error)\n", stderr);
    std::abort();
  }
  if (has("TEST_MLX_OOM")) throw std::runtime_error("[metal::malloc] Resource limit (499000) exceeded.");
  while (has("TEST_MLX_HANG")) pause();
  if (has("TEST_MLX_SLOW")) usleep(50000);
  if (has("TEST_MLX_LEAK")) {
    char* volatile lost = static_cast<char*>(std::malloc(8 << 20));
    for (int at = 0; at < 8 << 20; at += 4096) static_cast<volatile char*>(lost)[at] = 1;
  }
  reinterpret_cast<void (*)(void*)>(real(EVAL))(arrays);
}

// Each takes two arrays and a stream, so a jump passes them on. With logaddexp, a ReLU is a softplus.
#define OPERANDS "ERKNS0_5arrayES3_St7variantIJSt9monostateNS0_6StreamENS0_17ThreadLocalStreamENS0_6DeviceENS8_10DeviceTypeEEE"
#define MAXIMUM "_ZN3mlx4core7maximum" OPERANDS
__attribute__((used, visibility("hidden"))) void* chosen_maximum() {
  return real(has("TEST_MLX_WRONG_RELU") ? "_ZN3mlx4core9logaddexp" OPERANDS : MAXIMUM);
}
}

asm(".text\n.globl " MAXIMUM "\n.type " MAXIMUM ", @function\n" MAXIMUM ":\n"
    "push %rdi; push %rsi; push %rdx; push %rcx; push %r8\n"
    "call chosen_maximum\n"
    "pop %r8; pop %rcx; pop %rdx; pop %rsi; pop %rdi\n"
    "jmp *%rax\n");
