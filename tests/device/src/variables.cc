// Assignments, which Keras's own optimizers are made of, and the fused updates of the legacy ones.
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "faults.h"
#include "kernel.h"

namespace {

void Updating(const Call& call, const char* op) {
  TF_Buffer* handle = TF_NewBuffer();
  TF_GetSerializedResourceHandleProto(call.context, 0, handle, call.status);
  std::string variable(static_cast<const char*>(handle->data), handle->length);
  TF_DeleteBuffer(handle);
  BeforeUpdate(op, call.node.name + variable);
}

void Assign(const Call& call) {
  TF_AssignVariable(call.context, 0, 1, false, CopyTensor, call.status);
  call.Check();
}

void UnfusedFaults() {
  if (Strikes("UNFUSED_CRASH")) {
    fputs("MPSGraphUtilities.mm:748: failed assertion `Error: input types are not broadcast compatible'\n", stderr);
    abort();
  }
  if (Strikes("UNFUSED_ERROR")) throw OpError{TF_INTERNAL, "Failed to encode the variable update"};
  if (auto milliseconds = Strikes("UNFUSED_DELAY")) usleep(*milliseconds * 1000);
}

template <class T, int Sign>
void AssignAdd(const Call& call) {
  Tensor change = call.Input(1);
  double scale = Sign;
  // Metrics and BatchNorm keep scalars and vectors, so a matrix can only be the optimizer's doing.
  if (change.shape().size() >= 2) {
    Updating(call, Sign > 0 ? "AssignAddVariableOp" : "AssignSubVariableOp");
    UnfusedFaults();
    scale *= 1 + Strikes("WRONG_UPDATE", 0.5).value_or(0);
  } else {
    Launch();
  }
  Tensor variable = call.Variable(0);
  if (variable.size() != change.size()) throw OpError{TF_INVALID_ARGUMENT, "Cannot update variable: shapes differ"};
  T* value = variable.data<T>();
  const T *delta = change.data<T>(), factor = scale;
  for (int64_t i = 0, size = change.size(); i < size; ++i) value[i] += factor * delta[i];
}

// Calls `rule(gradient, variable, slots...)` on each element. The inputs begin with `Slots + 1` variables.
template <int... Slots, class Rule>
void Apply(const Call& call, const char* op, int gradient_index, Rule rule) {
  Updating(call, op);
  if (Strikes("FUSED_CRASH")) {
    fputs("MPSGraphUtilities.mm:748: failed assertion `Error: the fused update cannot be built'\n", stderr);
    abort();
  }
  const float scale = 1 + Strikes("WRONG_FUSED_UPDATE", 0.5).value_or(0);
  Tensor gradient = call.Input(gradient_index);
  Tensor variables[] = {call.Variable(Slots)...};
  float* data[] = {variables[Slots].data()...};
  const float* g = gradient.data();
  for (int64_t i = 0, size = gradient.size(); i < size; ++i) rule(scale * g[i], data[Slots][i]...);
}

void GradientDescent(const Call& call) {
  float rate = call.Scalar(1);
  Apply<0>(call, "ResourceApplyGradientDescent", 2, [=](float g, float& w) { w -= rate * g; });
}

void Momentum(const Call& call) {
  float rate = call.Scalar(2), momentum = call.Scalar(4);
  Apply<0, 1>(call, "ResourceApplyKerasMomentum", 3, [&](float g, float& w, float& m) {
    m = m * momentum - rate * g;
    w += call.node.nesterov ? m * momentum - rate * g : m;
  });
}

void Adam(const Call& call) {
  float rate = call.Scalar(5) * std::sqrt(1 - call.Scalar(4)) / (1 - call.Scalar(3));
  float b1 = call.Scalar(6), b2 = call.Scalar(7), epsilon = call.Scalar(8);
  Apply<0, 1, 2>(call, "ResourceApplyAdam", 9, [&](float g, float& w, float& m, float& v) {
    m += (g - m) * (1 - b1);
    v += (g * g - v) * (1 - b2);
    w -= (call.node.nesterov ? g * (1 - b1) + b1 * m : m) * rate / (std::sqrt(v) + epsilon);
  });
}

void Amsgrad(const Call& call) {
  float rate = call.Scalar(6) * std::sqrt(1 - call.Scalar(5)) / (1 - call.Scalar(4));
  float b1 = call.Scalar(7), b2 = call.Scalar(8), epsilon = call.Scalar(9);
  Apply<0, 1, 2, 3>(call, "ResourceApplyAdamWithAmsgrad", 10, [=](float g, float& w, float& m, float& v, float& top) {
    m += (g - m) * (1 - b1);
    v += (g * g - v) * (1 - b2);
    top = std::fmax(top, v);
    w -= m * rate / (std::sqrt(top) + epsilon);
  });
}

void RmsProp(const Call& call) {
  float rate = call.Scalar(3), rho = call.Scalar(4), momentum = call.Scalar(5), epsilon = call.Scalar(6);
  Apply<0, 1, 2>(call, "ResourceApplyRMSProp", 7, [=](float g, float& w, float& square, float& m) {
    square += (g * g - square) * (1 - rho);
    m = m * momentum + g * rate / std::sqrt(square + epsilon);
    w -= m;
  });
}

void CenteredRmsProp(const Call& call) {
  float rate = call.Scalar(4), rho = call.Scalar(5), momentum = call.Scalar(6), epsilon = call.Scalar(7);
  Apply<0, 1, 2, 3>(call, "ResourceApplyCenteredRMSProp", 8, [=](float g, float& w, float& mean, float& square, float& m) {
    square += (g * g - square) * (1 - rho);
    mean += (g - mean) * (1 - rho);
    m = m * momentum + g * rate / std::sqrt(square - mean * mean + epsilon);
    w -= m;
  });
}

template <bool V2>
void Adagrad(const Call& call) {
  float rate = call.Scalar(2), epsilon = V2 ? call.Scalar(3) : 0;
  Apply<0, 1>(call, V2 ? "ResourceApplyAdagradV2" : "ResourceApplyAdagrad", 3 + V2, [=](float g, float& w, float& sum) {
    sum += g * g;
    w -= rate * g / (std::sqrt(sum) + epsilon);
  });
}

void Adadelta(const Call& call) {
  float rate = call.Scalar(3), rho = call.Scalar(4), epsilon = call.Scalar(5);
  Apply<0, 1, 2>(call, "ResourceApplyAdadelta", 6, [=](float g, float& w, float& square, float& moved) {
    square = square * rho + g * g * (1 - rho);
    float update = std::sqrt(moved + epsilon) / std::sqrt(square + epsilon) * g;
    w -= update * rate;
    moved = moved * rho + update * update * (1 - rho);
  });
}

template <class T>
void RegisterArithmetic(TF_DataType dtype) {
  Register<AssignAdd<T, 1>>("AssignAddVariableOp", "dtype", dtype, {"resource"});
  Register<AssignAdd<T, -1>>("AssignSubVariableOp", "dtype", dtype, {"resource"});
}

}  // namespace

void RegisterVariableKernels() {
  for (TF_DataType dtype : {TF_FLOAT, TF_DOUBLE, TF_HALF, TF_INT64, TF_BOOL})
    Register<Assign>("AssignVariableOp", "dtype", dtype, {"resource"});
  RegisterArithmetic<float>(TF_FLOAT);
  RegisterArithmetic<int64_t>(TF_INT64);
  if (!IsSet("METAL")) {
    Register<Assign>("AssignVariableOp", "dtype", TF_UINT32, {"resource"});
    RegisterArithmetic<double>(TF_DOUBLE);
  }
  Register<GradientDescent>("ResourceApplyGradientDescent", "T", TF_FLOAT, {"var"});
  Register<Momentum>("ResourceApplyKerasMomentum", "T", TF_FLOAT, {"var", "accum"});
  Register<Adam>("ResourceApplyAdam", "T", TF_FLOAT, {"var", "m", "v"});
  Register<Amsgrad>("ResourceApplyAdamWithAmsgrad", "T", TF_FLOAT, {"var", "m", "v", "vhat"});
  Register<RmsProp>("ResourceApplyRMSProp", "T", TF_FLOAT, {"var", "ms", "mom"});
  Register<CenteredRmsProp>("ResourceApplyCenteredRMSProp", "T", TF_FLOAT, {"var", "mg", "ms", "mom"});
  Register<Adagrad<false>>("ResourceApplyAdagrad", "T", TF_FLOAT, {"var", "accum"});
  Register<Adagrad<true>>("ResourceApplyAdagradV2", "T", TF_FLOAT, {"var", "accum"});
  Register<Adadelta>("ResourceApplyAdadelta", "T", TF_FLOAT, {"var", "accum", "accum_update"});
}
