// An op that copies its input at once on the GPU and slowly on the CPU, so that the GPU can win a race.
// It is a library of its own, because a model must still run when the plugin is kept from loading.
#include <unistd.h>

#include "kernel.h"
#include "tensorflow/c/ops.h"

namespace {

template <bool Slow>
void Crunch(const Call& call) {
  if (Slow) usleep(call.Scalar(1) * 1000);
  Tensor input = call.Input(0);
  memcpy(call.Output(TF_FLOAT, input.shape()).data(), input.data(), input.size() * sizeof(float));
}

[[maybe_unused]] const bool registered = [] {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("Crunch");
  TF_OpDefinitionBuilderAddAttr(op, "T: {float}");
  TF_OpDefinitionBuilderAddInput(op, "x: T");
  TF_OpDefinitionBuilderAddInput(op, "milliseconds: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: T");
  TF_Status* status = TF_NewStatus();
  TF_RegisterOpDefinition(op, status);
  TF_DeleteStatus(status);
  Register<Crunch<true>>("Crunch", "T", TF_FLOAT, {}, "CPU");
  Register<Crunch<false>>("Crunch", "T", TF_FLOAT);
  return true;
}();

}  // namespace
