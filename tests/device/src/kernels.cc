// The kernels that compute. Soft placement runs every other op on the CPU.
#include <atomic>
#include <cmath>
#include <random>

#include "faults.h"
#include "kernel.h"

namespace {

std::string Text(const std::vector<int64_t>& shape) {
  std::string text;
  for (int64_t dim : shape) text += (text.empty() ? "" : ",") + std::to_string(dim);
  return "[" + text + "]";
}

// Writes `value(i)` to each element, with the relative error of another order of summation.
template <class T, class Value>
void Fill(const Tensor& output, Value value) {
  float noise = Strikes("NOISE", 1e-5).value_or(0);
  if (noise && sizeof(T) == 2) noise = std::fmax(noise, 1e-3f);  // or float16 would round it away
  T* out = output.data<T>();
  const int64_t size = output.size();
  if (!noise) {
    for (int64_t i = 0; i < size; ++i) out[i] = value(i);
    return;
  }
  static std::atomic<uint32_t> calls{0};
  uint32_t state = ++calls * 2654435761u;
  for (int64_t i = 0; i < size; ++i) {
    state = state * 1664525u + 1013904223u;
    out[i] = value(i) * (1 + noise * (static_cast<int32_t>(state) * 0x1p-31f));
  }
}

void RaiseIfTold(const std::vector<int64_t>& shape) {
  if (auto batch = Strikes("OOM"); batch && !shape.empty() && shape[0] > *batch)
    throw OpError{TF_RESOURCE_EXHAUSTED,
                  "OOM when allocating tensor with shape" + Text(shape) + " and type float on "
                  "/job:localhost/replica:0/task:0/device:GPU:0 by allocator Simple allocator"};
  if (Strikes("SPURIOUS_SHAPE")) throw OpError{TF_INVALID_ARGUMENT, "Incompatible shapes: [0] vs. " + Text(shape)};
  if (Strikes("UNKNOWN_ERROR")) throw OpError{TF_INTERNAL, "The kernel gave up with code 47"};
}

template <class T>
void Relu(const Call& call) {
  BeforeRelu();
  Tensor input = call.Input(0);
  RaiseIfTold(input.shape());
  const float below = Strikes("WRONG_RELU").value_or(0), above = Ruined() ? -3 : 1;
  const T* x = input.data<T>();
  Fill<T>(call.Output(input.dtype(), input.shape()), [=](int64_t i) {
    float value = x[i];
    return value < 0 ? (below ? below * value : 0) : above * value;
  });
}

template <class T>
void ReluGrad(const Call& call) {
  BeforeOtherKernel("ReluGrad");
  Tensor gradient = call.Input(0), features = call.Input(1);
  const float scale = 1 + Strikes("WRONG_GRADIENT", 0.05).value_or(0);
  const T *g = gradient.data<T>(), *x = features.data<T>();
  Fill<T>(call.Output(gradient.dtype(), gradient.shape()),
          [=](int64_t i) { return x[i] > 0 ? scale * static_cast<float>(g[i]) : 0; });
}

void Tanh(const Call& call) {
  BeforeOtherKernel("Tanh");
  Tensor input = call.Input(0);
  const float* x = input.data();
  Fill<float>(call.Output(TF_FLOAT, input.shape()), [=](int64_t i) { return std::tanh(x[i]); });
}

void AddIntegers(const Call& call) {
  Count("AddV2");
  Tensor a = call.Input(0), b = call.Input(1);
  if (a.size() != b.size() && a.size() != 1 && b.size() != 1)
    throw OpError{TF_UNIMPLEMENTED, "The test device broadcasts only scalars"};
  Tensor sum = call.Output(TF_INT64, (a.shape().size() >= b.shape().size() ? a : b).shape());
  for (int64_t i = 0; i < sum.size(); ++i)
    sum.data<int64_t>()[i] = a.data<int64_t>()[i % a.size()] + b.data<int64_t>()[i % b.size()];
}

// Another series than the CPU's, as on Metal. The stateless op takes its key as input 1.
void RandomUniform(const Call& call) {
  Count("RandomUniform");
  uint64_t seed = ++call.node.draws;
  if (TF_NumInputs(call.context) > 1) seed = *call.Input(1).data<uint64_t>() ^ *call.Input(2).data<uint64_t>();
  std::mt19937_64 bits(Strikes("STUCK_RANDOM").value_or(0) ? 0 : seed);
  Tensor dims = call.Input(0);
  std::vector<int64_t> shape(dims.size());
  for (size_t i = 0; i < shape.size(); ++i)
    shape[i] = dims.dtype() == TF_INT32 ? dims.data<int32_t>()[i] : dims.data<int64_t>()[i];
  Tensor output = call.Output(TF_FLOAT, shape);
  for (float *at = output.data(), *end = at + output.size(); at < end; ++at) *at = (bits() >> 40) * 0x1p-24f;
}

}  // namespace

void TF_InitKernel() {
  RegisterVariableKernels();
  Register<Relu<float>>("Relu", "T", TF_FLOAT);
  Register<ReluGrad<float>>("ReluGrad", "T", TF_FLOAT);
#ifdef __FLT16_MANT_DIG__
  Register<Relu<_Float16>>("Relu", "T", TF_HALF);
  Register<ReluGrad<_Float16>>("ReluGrad", "T", TF_HALF);
#endif
  // These exist only on request, so that a healthy device computes what the CPU does.
  if (IsSet("NOISE")) Register<Tanh>("Tanh", "T", TF_FLOAT);
  if (IsSet("MISSING_ADDN")) Register<AddIntegers>("AddV2", "T", TF_INT64);
  if (IsSet("STUCK_RANDOM")) {
    Register<RandomUniform>("RandomUniform", "dtype", TF_FLOAT, {"shape"});
    Register<RandomUniform>("StatelessRandomUniformV2", "dtype", TF_FLOAT, {"shape", "alg"});
  }
  if (const char* table = getenv("TEST_DEVICE_METAL")) RegisterMetalTable(table);
}
