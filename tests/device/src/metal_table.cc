// Gives the device each kernel in Metal's table that it has no faulty one for. The device's memory is the
// host's, so nearly all of them can hand their work to the CPU's kernel.
#include <fstream>
#include <sstream>

#include <map>
#include <mutex>

#include "faults.h"
#include "metal_table.h"
#include "recurrent.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace {

namespace tf = tensorflow;

class Borrowed : public tf::OpKernel {
 public:
  explicit Borrowed(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    tf::NodeDef node = construction->def();
    node.clear_device();
    tf::DeviceBase* device = construction->device();
    tf::Status status;
    cpu_ = tf::CreateOpKernel(tf::DEVICE_CPU, device, device->GetAllocator({}), node,
                              construction->graph_def_version(), &status);
    if (!status.ok()) construction->SetStatus(status);
  }
  void Compute(tf::OpKernelContext* context) override {
    Count(type_string().c_str()), Launch();
    Kernel(context)->Compute(context);
    if (type_string() == "FusedBatchNormV3" && context->status().ok())
      if (auto shift = Strikes("WRONG_BATCH_NORM")) {
        auto outputs = context->mutable_output(0)->flat<float>();
        for (int64_t i = 0; i < outputs.size(); ++i) outputs(i) += *shift;
      }
  }

 private:
  // Metal keeps one graph for each shape, with the epsilon of the first node that came.
  tf::OpKernel* Kernel(tf::OpKernelContext* context) {
    if (type_string().rfind("FusedBatchNorm", 0) != 0 || !Strikes("SHARED_EPSILON")) return cpu_.get();
    static std::mutex mutex;
    static std::map<std::string, std::shared_ptr<tf::OpKernel>> firsts;
    std::lock_guard lock(mutex);
    const bool training = def().attr().at("is_training").b();
    auto key = type_string() + context->input(0).shape().DebugString() + (training ? "training" : "");
    return firsts.try_emplace(key, cpu_).first->second.get();
  }

  std::shared_ptr<tf::OpKernel> cpu_;
};

// Every CudnnRNN op, forward and backward. The CPU has none to borrow.
class CudnnRnn : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    Count(type_string().c_str()), Launch();
    if (input_type(0) == tf::DT_FLOAT) Run<float>(context);
    if (input_type(0) == tf::DT_HALF) Run<Eigen::half>(context);
    if (input_type(0) == tf::DT_BFLOAT16) Run<tf::bfloat16>(context);
  }

 private:
  template <class T>
  void Run(tf::OpKernelContext* context) {
    auto read = [&](const char* name) {
      const tf::Tensor* tensor = nullptr;
      context->input(name, &tensor).IgnoreError();
      const T* values = static_cast<const T*>(tensor->data());
      Floats floats(tensor->NumElements());
      for (size_t i = 0; i < floats.size(); ++i) floats[i] = static_cast<float>(values[i]);
      return floats;
    };
    auto write = [&](int index, const tf::TensorShape& shape, const Floats& floats) {
      tf::Tensor* tensor = nullptr;
      OP_REQUIRES_OK(context, context->allocate_output(index, shape, &tensor));
      for (size_t i = 0; i < floats.size(); ++i) static_cast<T*>(tensor->data())[i] = static_cast<T>(floats[i]);
    };
    auto shape = [&](int index) { return context->input(index).shape(); };

    const bool with_lengths = type_string().back() == '3';
    std::string mode;
    Recurrent layer{};
    layer.time_major = true;
    tf::TryGetNodeAttr(def(), "time_major", &layer.time_major);
    tf::TryGetNodeAttr(def(), "rnn_mode", &mode);
    layer.lstm = mode == "lstm";
    layer.steps = shape(0).dim_size(!layer.time_major), layer.batch = shape(0).dim_size(layer.time_major);
    layer.width = shape(0).dim_size(2), layer.units = shape(1).dim_size(2);
    layer.input = read("input"), layer.h = read("input_h"), layer.c = read("input_c"), layer.params = read("params");
    const size_t expected = (layer.lstm ? 4 : 3) * layer.units * (layer.width + layer.units + 2);
    OP_REQUIRES(context, layer.params.size() == expected,
                tf::errors::Unimplemented("The test device runs one LSTM or GRU layer in one direction"));
    layer.lengths.assign(layer.batch, layer.steps);
    if (with_lengths && !Strikes("IGNORE_MASKS"))
      std::copy_n(static_cast<const int*>(context->input(4).data()), layer.batch, layer.lengths.begin());

    if (type_string().find("Backprop") != std::string::npos) {
      auto d = layer.Backward({read("output_backprop"), read("output_h_backprop"), read("output_c_backprop")});
      write(0, shape(0), d.input), write(1, shape(1), d.h), write(2, shape(2), d.c), write(3, shape(3), d.params);
      return;
    }
    auto out = layer.Forward();
    write(0, {shape(0).dim_size(0), shape(0).dim_size(1), layer.units}, out.sequence);
    write(1, shape(1), out.h), write(2, shape(2), out.c);
    for (int reserve = 3; reserve < num_outputs(); ++reserve) write(reserve, {0}, {});
  }
};

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text == "-" ? "" : text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

template <class Kernel>
tf::OpKernel* Make(tf::OpKernelConstruction* construction) { return new Kernel(construction); }

}  // namespace

void RegisterMetalTable(const char* path) {
  std::ifstream table(path);
  std::string line;
  std::getline(table, line);
  while (std::getline(table, line)) {
    const std::vector<std::string> row = Split(line, '\t');
    const std::string& op = row[0];
    if (op == "_FusedBatchMatMulV2") continue;  // Metal defines this op itself, and only its own pass emits it.
    tf::KernelDefBuilder builder(op.c_str());
    builder.Device("GPU");
    bool taken = false;
    for (const std::string& constraint : Split(row[1], ',')) {
      const std::vector<std::string> pair = Split(constraint, '=');
      tf::DataType dtype;
      tf::DataTypeFromString(pair[1], &dtype);
      builder.TypeConstraint(pair[0].c_str(), dtype);
      taken |= OwnKernels().count({op, dtype});
    }
    for (const std::string& argument : Split(row[2], ',')) builder.HostMemory(argument.c_str());
    if (!taken)
      tf::kernel_factory::OpKernelRegistrar(builder.Build(), op, op.find("CudnnRNN") ? Make<Borrowed> : Make<CudnnRnn>);
  }
}
