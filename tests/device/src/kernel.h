// A thin C++ coat over TensorFlow's C API for kernels.
#pragma once

#include <cstring>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "metal_table.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/kernels_experimental.h"

struct Tensor {
  explicit Tensor(TF_Tensor* tensor) : owned(tensor, TF_DeleteTensor) {}
  template <class T = float>
  T* data() const { return static_cast<T*>(TF_TensorData(owned.get())); }
  int64_t size() const { return TF_TensorElementCount(owned.get()); }
  TF_DataType dtype() const { return TF_TensorType(owned.get()); }
  std::vector<int64_t> shape() const {
    std::vector<int64_t> dims(TF_NumDims(owned.get()));
    for (size_t i = 0; i < dims.size(); ++i) dims[i] = TF_Dim(owned.get(), i);
    return dims;
  }
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> owned;
};

struct OpError {
  TF_Code code;
  std::string message;
};

struct Node {
  std::string name;
  bool nesterov = false;
  mutable uint64_t draws = 0;
};

inline void CopyTensor(TF_OpKernelContext*, TF_Tensor* from, TF_Tensor* to) {
  // TensorFlow leaves it to the callback to release both.
  Tensor source(from), target(to);
  memcpy(target.data(), source.data(), TF_TensorByteSize(from));
}

// One run of one kernel. A failure is thrown as an OpError.
struct Call {
  const Node& node;
  TF_OpKernelContext* context;
  TF_Status* status;

  void Check() const {
    if (TF_GetCode(status) != TF_OK) throw OpError{TF_GetCode(status), TF_Message(status)};
  }
  Tensor Input(int index) const {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context, index, &tensor, status);
    return Check(), Tensor(tensor);
  }
  float Scalar(int index) const { return *Input(index).data(); }
  Tensor Variable(int index) const {
    TF_Tensor* tensor = nullptr;
    TF_GetInputTensorFromVariable(context, index, false, false, false, CopyTensor, &tensor, status);
    return Check(), Tensor(tensor);
  }
  Tensor Output(TF_DataType dtype, const std::vector<int64_t>& shape) const {
    size_t bytes = TF_DataTypeSize(dtype);
    for (int64_t dim : shape) bytes *= dim;
    TF_Tensor* tensor = TF_AllocateOutput(context, 0, dtype, shape.data(), shape.size(), bytes, status);
    return Check(), Tensor(tensor);
  }
};

template <void (*Compute)(const Call&)>
void Register(const char* op, const char* type_attr, TF_DataType dtype,
              std::initializer_list<const char*> on_host = {}, const char* device = "GPU") {
  auto create = [](TF_OpKernelConstruction* construction) -> void* {
    TF_StringView name = TF_OpKernelConstruction_GetName(construction);
    TF_Status* status = TF_NewStatus();
    TF_Bool nesterov = false;
    if (TF_OpKernelConstruction_HasAttr(construction, "use_nesterov", status))
      TF_OpKernelConstruction_GetAttrBool(construction, "use_nesterov", &nesterov, status);
    TF_DeleteStatus(status);
    return new Node{{name.data, name.len}, nesterov != 0};
  };
  auto compute = [](void* node, TF_OpKernelContext* context) {
    Call call{*static_cast<Node*>(node), context, TF_NewStatus()};
    try {
      Compute(call);
    } catch (const OpError& error) {
      TF_SetStatus(call.status, error.code, error.message.c_str());
      TF_OpKernelContext_Failure(context, call.status);
    }
    TF_DeleteStatus(call.status);
  };
  auto destroy = [](void* node) { delete static_cast<Node*>(node); };
  TF_Status* status = TF_NewStatus();
  TF_KernelBuilder* builder = TF_NewKernelBuilder(op, device, create, compute, destroy);
  TF_KernelBuilder_TypeConstraint(builder, type_attr, dtype, status);
  for (const char* argument : on_host) TF_KernelBuilder_HostMemory(builder, argument);
  TF_RegisterKernelBuilder(op, builder, status);
  OwnKernels().insert({op, dtype});
  TF_DeleteStatus(status);
}

void RegisterVariableKernels();
