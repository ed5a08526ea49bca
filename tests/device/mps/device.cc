// PyTorch's real "mps" device, supplied on Linux. Its tensors lie in host memory and the CPU's kernels compute them.
// It fails as the environment asks: see __init__.py. The variables are read at each op, so a script can switch them.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>

namespace {

using at::Tensor;
using Sizes = at::IntArrayRef;
template <class T> using Maybe = std::optional<T>;

const c10::Device kMps(c10::kMPS, 0);

// ---------------------------------------------------------------- counts and faults

std::string state_file(const std::string& name) {
  const char* folder = getenv("TEST_MPS_STATE");
  return std::string(folder ? folder : "/tmp") + "/" + name;
}

struct Counts {
  int64_t allocations, launches;
};

// In a mapped file, so that the counts outlive a crash.
Counts& counts() {
  static Counts* mapped = [] {
    int file = open(state_file("counts-" + std::to_string(getpid())).c_str(), O_CREAT | O_RDWR, 0600);
    TORCH_CHECK(file >= 0 && ftruncate(file, sizeof(Counts)) == 0, "The test device cannot write its counts.");
    return static_cast<Counts*>(mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  return *mapped;
}

// A fault's variable is "always", or "once" for a fault that strikes only in the first process that meets it.
bool has_fault(const std::string& name) {
  if (!getenv("TEST_MPS_FAULTS")) return false;
  const char* setting = getenv(("TEST_MPS_" + name).c_str());
  if (!setting) return false;
  if (strcmp(setting, "once") != 0) return true;
  static std::map<std::string, bool> is_ours;
  if (!is_ours.count(name)) is_ours[name] = open(state_file(name).c_str(), O_CREAT | O_EXCL, 0600) >= 0;
  return is_ours[name];
}

void launch() {
  counts().launches++;
  if (has_fault("ABORT")) {
    fputs("MPSNDArray.mm:788: failed assertion `[MPSNDArray initWithDevice:descriptor:] Error: buffer is not large enough'\n",
          stderr);
    abort();
  }
  while (has_fault("HANG")) pause();
  if (has_fault("SLOW")) usleep(1000);
  if (has_fault("LEAK")) {
    constexpr size_t kBytes = 64 << 10;
    memset(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, kBytes);
  }
  static bool has_dropped_work = false;
  if (!has_dropped_work && has_fault("COMMAND_BUFFER")) {
    has_dropped_work = true;
    fputs("Error: command buffer exited with error status.\n\tInternal Error (0000000e:Internal Error)\n", stderr);
  }
}

// Changes each value by up to 1e-5 of itself, differently in each call.
void add_noise(const Tensor& result) {
  if (!has_fault("NOISE") || !result.defined() || result.scalar_type() != at::kFloat) return;
  static at::Generator generator = at::detail::createCPUGenerator(getpid());
  result.mul_(at::empty(result.sizes(), at::kFloat).uniform_(1 - 1e-5, 1 + 1e-5, generator));
}

// ---------------------------------------------------------------- memory

std::atomic<int64_t> live_buffers = 0;

struct HostMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    counts().allocations++;
    live_buffers++;
    void* data = aligned_alloc(64, (bytes / 64 + 1) * 64);
    return {data, data, [](void* data) { live_buffers--, free(data); }, kMps};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }
} allocator;
REGISTER_ALLOCATOR(c10::kMPS, &allocator)

// A CPU tensor over the same bytes.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_mps()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Tensor on_device(const Tensor& tensor) { return tensor.defined() ? tensor.to(kMps) : tensor; }

at::ScalarType refuse_doubles(Maybe<at::ScalarType> type) {
  TORCH_CHECK_TYPE(type != at::kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
                   "Please use float32 instead.");
  return c10::dtype_or_default(type);
}

Tensor allocate(Sizes sizes, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>,
                Maybe<at::MemoryFormat> format) {
  const c10::DispatchKeySet keys(c10::DispatchKey::MPS);
  return at::detail::empty_generic(sizes, &allocator, keys, refuse_doubles(type), format);
}

Tensor allocate_strided(Sizes sizes, Sizes strides, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device>,
                        Maybe<bool>) {
  const c10::DispatchKeySet keys(c10::DispatchKey::MPS);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, refuse_doubles(type));
}

Tensor& copy_into(Tensor& target, const Tensor& source, bool) {
  if (target.numel() > 0) on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  Tensor written = target;
  return copy_into(written, source, false);
}

Tensor resize_and_copy_from(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.sizes() == source.sizes() ? target : target.resize_(source.sizes()), false);
}

const Tensor& resize(const Tensor& tensor, Sizes sizes, Maybe<at::MemoryFormat> format) {
  return at::native::resize_(tensor, sizes, format);
}

at::Scalar read_scalar(const Tensor& tensor) { return on_host(tensor).item(); }

// ---------------------------------------------------------------- kernels

// PyTorch chooses a convolution by the type of device, so these two never come to `run_any_op`.
Tensor convolve(const Tensor& input, const Tensor& weight, const Maybe<Tensor>& bias, Sizes stride, Sizes padding,
                Sizes dilation, bool transposed, Sizes output_padding, int64_t groups) {
  launch();
  Tensor result = at::convolution(on_host(input), on_host(weight), on_host(bias.value_or(Tensor())), stride, padding,
                                  dilation, transposed, output_padding, groups);
  // pytorch/pytorch#188335: a depthwise convolution is right only for a batch's first example.
  if (groups > 1 && has_fault("DEPTHWISE")) result.slice(0, 1).mul_(0.5);
  add_noise(result);
  return on_device(result);
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(const Tensor& gradient, const Tensor& input, const Tensor& weight,
                                                     at::OptionalIntArrayRef bias_sizes, Sizes stride, Sizes padding,
                                                     Sizes dilation, bool transposed, Sizes output_padding,
                                                     int64_t groups, std::array<bool, 3> wanted) {
  launch();
  auto [of_input, of_weight, of_bias] =
      at::convolution_backward(on_host(gradient), on_host(input), on_host(weight), bias_sizes, stride, padding,
                               dilation, transposed, output_padding, groups, wanted);
  for (const Tensor& result : {of_input, of_weight, of_bias}) add_noise(result);
  return {on_device(of_input), on_device(of_weight), on_device(of_bias)};
}

// A build without MPS cannot choose an attention kernel for it.
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Maybe<Tensor>& mask, double dropout,
              bool is_causal, Maybe<double> scale, bool has_groups) {
  Maybe<Tensor> added = mask;
  if (mask && mask->scalar_type() == at::kBool) added = at::where(*mask, 0.0, -INFINITY).to(query.scalar_type());
  return std::get<0>(
      at::_scaled_dot_product_attention_math(query, key, value, added, dropout, is_causal, {}, scale, has_groups));
}

void spoil(const std::string& op, const Tensor& input, const Tensor& result) {
  if (op == "aten::relu" && has_fault("WRONG_RELU")) result.copy_(input);
  // pytorch/pytorch#175188: a backward kernel reads a strided gradient as if it were dense.
  const bool is_backward = op == "aten::tanh_backward" || op == "aten::sigmoid_backward" || op == "aten::threshold_backward";
  if (is_backward && !input.is_contiguous() && has_fault("STRIDED"))
    result.copy_(result.reshape(-1).flip(0).view(result.sizes()));
  // pytorch/pytorch#177116: the gradients explode, under a right loss, once the batch has another size.
  if (op == "aten::threshold_backward") {
    static const int64_t first_rows = input.size(0);
    if (input.size(0) != first_rows && has_fault("SHORT_BATCH")) result.mul_(1000);
  }
  for (const char* sums : {"aten::mm", "aten::bmm", "aten::addmm", "aten::sum", "aten::mean", "aten::_softmax", "aten::tanh"})
    if (op == sums) add_noise(result);
}

void run_any_op(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const std::string& op = handle.schema().name();
  launch();
  TORCH_CHECK_NOT_IMPLEMENTED(!((op == "aten::relu" || op == "aten::linalg_qr") && has_fault("MISSING")), "The operator '",
                              op, "' is not currently implemented for the MPS device.");
  TORCH_CHECK(!(op == "aten::mm" && has_fault("OOM")),
              "MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 210.0 MiB, max allowed: 18.1 GiB).");
  const size_t count = handle.schema().arguments().size();
  const c10::IValue first = count ? torch::jit::peek(*stack, 0, count) : c10::IValue();
  at::native::cpu_fallback(handle, stack);
  if (first.isTensor() && !stack->empty() && stack->back().isTensor())
    spoil(op, on_host(first.toTensor()), on_host(stack->back().toTensor()));
}

// ---------------------------------------------------------------- what PyTorch asks of any device

struct OneDevice final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kMPS; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kMps; }
  c10::Device exchangeDevice(c10::Device) const override { return kMps; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kMps); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(kMps); }
  c10::Stream exchangeStream(c10::Stream) const override { return getStream(kMps); }
  // All work is done by the time that its op returns, so there is never anything to wait for.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(MPS, OneDevice)

}  // namespace

namespace at {

struct MPSHooks final : MPSHooksInterface {
  void init() const override {}
  void deviceSynchronize() const override {}
  void emptyCache() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasMPS() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  size_t getCurrentAllocatedMemory() const override { return live_buffers * 64; }
  size_t getDriverAllocatedMemory() const override { return getCurrentAllocatedMemory(); }
  size_t getRecommendedMaxMemory() const override { return size_t{16} << 30; }
  // The CPU's own generators, so that a run here can be held to the CPU's numbers.
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_MPS_HOOKS(MPSHooks);

}  // namespace at

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy_into);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", resize_and_copy_from);
  library.impl("_local_scalar_dense", read_scalar);
  library.impl("convolution", convolve);
  library.impl("convolution_backward", convolve_backward);
  // Views change no bytes, so the CPU's code serves as it is.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
TORCH_LIBRARY_IMPL(aten, AutogradMPS, library) { library.impl("scaled_dot_product_attention", attend); }
TORCH_LIBRARY_IMPL(_, MPS, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_any_op>()); }
