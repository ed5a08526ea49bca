// A device named GPU on host memory. Everything is synchronous, so streams and events do nothing.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "faults.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

namespace {

constexpr int64_t kMemory = int64_t{8} << 30;
constexpr auto kNothing = [](auto...) {};
constexpr auto kWait = [](auto...) { Wait(); };

void* Aligned(uint64_t size) { return aligned_alloc(64, (size / 64 + 1) * 64); }

void FillMemory(SP_StreamExecutor* e) {
  e->allocate = [](auto, uint64_t size, auto, SP_DeviceMemoryBase* memory) {
    *memory = {SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, nullptr, Aligned(size), size, 0};
  };
  e->deallocate = [](auto, SP_DeviceMemoryBase* memory) { free(memory->opaque); };
  e->host_memory_allocate = [](auto, uint64_t size) { return Aligned(size); };
  e->host_memory_deallocate = [](auto, void* block) { free(block); };
  e->get_allocator_stats = [](auto...) -> TF_Bool { return false; };
  e->device_memory_usage = [](auto, int64_t* free, int64_t* total) -> TF_Bool {
    *free = *total = kMemory;
    return true;
  };
}

void ToHost(void* to, const SP_DeviceMemoryBase* from, uint64_t size) {
  Count("copies"), Wait();
  memcpy(to, from->opaque, size);
}

void ToDevice(SP_DeviceMemoryBase* to, const void* from, uint64_t size) {
  Count("copies");
  memcpy(to->opaque, from, size);
}

void FillCopies(SP_StreamExecutor* e) {
  e->memcpy_dtoh = [](auto, auto, auto to, auto from, auto n, auto) { ToHost(to, from, n); };
  e->memcpy_htod = [](auto, auto, auto to, auto from, auto n, auto) { ToDevice(to, from, n); };
  e->memcpy_dtod = [](auto, auto, auto to, auto from, auto n, auto) { memcpy(to->opaque, from->opaque, n); };
  e->sync_memcpy_dtoh = [](auto, auto to, auto from, auto n, auto) { ToHost(to, from, n); };
  e->sync_memcpy_htod = [](auto, auto to, auto from, auto n, auto) { ToDevice(to, from, n); };
  e->sync_memcpy_dtod = [](auto, auto to, auto from, auto n, auto) { memcpy(to->opaque, from->opaque, n); };
  e->mem_zero = [](auto, auto, auto at, auto n, auto) { memset(at->opaque, 0, n); };
  e->memset = [](auto, auto, auto at, auto byte, auto n, auto) { memset(at->opaque, byte, n); };
  e->memset32 = [](auto, auto, auto at, auto word, auto n, auto) {
    for (uint64_t i = 0; i < n / 4; ++i) static_cast<uint32_t*>(at->opaque)[i] = word;
  };
}

void FillStreams(SP_StreamExecutor* e) {
  static char token;
  e->create_stream = [](auto, SP_Stream* stream, auto) { *stream = reinterpret_cast<SP_Stream>(&token); };
  e->create_event = [](auto, SP_Event* event, auto) { *event = reinterpret_cast<SP_Event>(&token); };
  e->get_event_status = [](auto...) { return SE_EVENT_COMPLETE; };
  e->host_callback = [](auto, auto, SE_StatusCallbackFn callback, void* argument) -> TF_Bool {
    TF_Status* status = TF_NewStatus();
    callback(argument, status);
    TF_DeleteStatus(status);
    return true;
  };
  e->destroy_stream = kNothing;
  e->create_stream_dependency = kNothing;
  e->get_stream_status = kNothing;
  e->destroy_event = kNothing;
  e->record_event = kNothing;
  e->wait_for_event = kNothing;
  e->create_timer = kNothing;
  e->destroy_timer = kNothing;
  e->start_timer = kNothing;
  e->stop_timer = kNothing;
  e->block_host_for_event = kWait;
  e->block_host_until_done = kWait;
  e->synchronize_all_activity = kWait;
}

}  // namespace

void SE_InitPlugin(SE_PlatformRegistrationParams* params, TF_Status*) {
  if (Strikes("LOAD_ABORT")) {
    fputs("F tensorflow/c/experimental/stream_executor/stream_executor.cc:808] Non-OK-status: "
          "RegisterPlatform(std::move(cplatform)) status: INTERNAL: platform is already registered "
          "with name: \"METAL\"\n", stderr);
    abort();
  }
  SP_Platform* platform = params->platform;
  platform->struct_size = SP_PLATFORM_STRUCT_SIZE;
  platform->name = "TEST_DEVICE";
  platform->type = "GPU";
  params->destroy_platform = kNothing;
  params->destroy_platform_fns = kNothing;

  SP_PlatformFns* f = params->platform_fns;
  f->struct_size = SP_PLATFORM_FNS_STRUCT_SIZE;
  f->get_device_count = [](auto, int* count, auto) { *count = 1; };
  f->create_device = [](auto, SE_CreateDeviceParams* p, auto) {
    p->device->struct_size = SP_DEVICE_STRUCT_SIZE;
    p->device->ordinal = p->ordinal;
    p->device->hardware_name = "Test device";
  };
  f->create_device_fns = [](auto, auto p, auto) { p->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE; };
  f->create_stream_executor = [](auto, SE_CreateStreamExecutorParams* p, auto) {
    p->stream_executor->struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE;
    FillMemory(p->stream_executor);
    FillCopies(p->stream_executor);
    FillStreams(p->stream_executor);
  };
  f->create_timer_fns = [](auto, SP_TimerFns* timer, auto) {
    timer->struct_size = SP_TIMER_FNS_STRUCT_SIZE;
    timer->nanoseconds = [](auto) { return uint64_t{0}; };
  };
  f->destroy_device = kNothing;
  f->destroy_device_fns = kNothing;
  f->destroy_stream_executor = kNothing;
  f->destroy_timer_fns = kNothing;
}
