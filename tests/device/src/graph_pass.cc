// The plugin's graph optimizer. It reads protobuf's wire format itself, which spares a slow
// compile against TensorFlow's C++ headers.
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "faults.h"
#include "tensorflow/c/experimental/grappler/grappler.h"

namespace {

using Bytes = std::string_view;

struct Field {
  int number;
  Bytes value, whole;
};

uint64_t TakeVarint(Bytes& bytes) {
  for (uint64_t value = 0, shift = 0;; shift += 7) {
    uint8_t byte = bytes.front();
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fu} << shift;
    if (byte < 0x80) return value;
  }
}

// GraphDef and NodeDef have only varints and length-delimited fields.
std::vector<Field> Fields(Bytes bytes) {
  std::vector<Field> fields;
  while (!bytes.empty()) {
    Bytes start = bytes;
    uint64_t tag = TakeVarint(bytes), number = TakeVarint(bytes);
    Bytes value = bytes.substr(0, tag % 8 == 2 ? number : 0);
    bytes.remove_prefix(value.size());
    fields.push_back({static_cast<int>(tag / 8), value, start.substr(0, start.size() - bytes.size())});
  }
  return fields;
}

std::string Encode(int number, Bytes value) {
  std::string bytes(1, number * 8 + 2);
  size_t size = value.size();
  for (; size >= 0x80; size >>= 7) bytes += static_cast<char>(size | 0x80);
  return (bytes += static_cast<char>(size)).append(value);
}

struct GraphNode {
  Bytes name, op, device;
  std::vector<Bytes> inputs;
};

GraphNode ReadNode(Bytes bytes) {
  GraphNode node;
  for (const Field& field : Fields(bytes)) {
    if (field.number == 1) node.name = field.value;
    if (field.number == 2) node.op = field.value;
    if (field.number == 3) node.inputs.push_back(field.value);
    if (field.number == 4) node.device = field.value;
  }
  return node;
}

// Metal's fused MatMul + BiasAdd + Relu never applies the Relu. Like any fusion, this one is made only
// where nothing else reads the value before the activation.
std::string DropFusedRelus(Bytes graph) {
  std::map<Bytes, GraphNode> nodes;
  std::map<Bytes, int> readers;
  for (const Field& field : Fields(graph)) {
    if (field.number != 1) continue;
    GraphNode node = ReadNode(field.value);
    for (Bytes input : node.inputs) ++readers[input];
    nodes[node.name] = node;
  }
  auto fuses = [&](const GraphNode& relu) {
    if (relu.op != "Relu" || relu.device.find("GPU") == Bytes::npos) return false;
    const GraphNode& add = nodes[relu.inputs[0]];
    return (add.op == "BiasAdd" || add.op == "AddV2") && readers[add.name] == 1 && nodes[add.inputs[0]].op == "MatMul";
  };
  std::string result;
  for (const Field& field : Fields(graph)) {
    if (field.number == 1 && fuses(ReadNode(field.value))) {
      Count("fusions");
      result += Encode(1, std::string(field.value) + Encode(2, "Identity"));  // the last value of a field wins
    } else {
      result += field.whole;
    }
  }
  return result;
}

void Optimize(void*, const TF_Buffer* input, const TF_GrapplerItem*, TF_Buffer* output, TF_Status*) {
  Bytes graph(static_cast<const char*>(input->data), input->length);
  const char* off = getenv("TURN_OFF_REMAPPER");
  bool fusing = !(off && Bytes(off) == "1") && Strikes("BAD_FUSION");
  std::string result = fusing ? DropFusedRelus(graph) : std::string(graph);
  output->data = memcpy(malloc(result.size()), result.data(), result.size());
  output->length = result.size();
  output->data_deallocator = [](void* data, size_t) { free(data); };
}

}  // namespace

void TF_InitGraph(TP_OptimizerRegistrationParams* params, TF_Status*) {
  params->struct_size = TP_OPTIMIZER_REGISTRATION_PARAMS_STRUCT_SIZE;
  params->device_type = "GPU";
  params->optimizer_configs->struct_size = TP_OPTIMIZER_CONFIGS_STRUCT_SIZE;
  // As Metal does. Otherwise TensorFlow fuses Relu into the CPU's MatMul and the device sees nothing.
  params->optimizer_configs->remapping = TF_TriState_Off;
  params->optimizer_configs->layout_optimizer = TF_TriState_Off;
  params->optimizer->struct_size = TP_OPTIMIZER_STRUCT_SIZE;
  params->optimizer->optimize_func = Optimize;
}
