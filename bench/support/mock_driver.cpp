// Stands in for libcuda. Work is queued and done only when an event is asked after, and then late, so a caller that
// reads a result early or reuses a host buffer too soon gets wrong data. Strided copies are a second stream, with no
// order against the first. Their destination holds NaNs until that stream is synchronised.
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace {
std::recursive_mutex mutex;
std::deque<std::function<void()>> queue;
std::map<uintptr_t, bool> pending;
void (*run_graph)(uintptr_t) = nullptr;
std::atomic<long> launches{0}, stall_at{LONG_MAX};
int queries = 0, most_pending = 0, launch_status = 0;

// While a thread captures in global mode, CUDA refuses queries and allocations from every other thread in that mode.
constexpr int kGlobalMode = 0, kCaptureUnsupported = 900;
std::atomic<bool> capturing_globally{false};
thread_local int capture_mode = kGlobalMode;
int capture_status() { return capturing_globally && capture_mode == kGlobalMode ? kCaptureUnsupported : 0; }

// CUDA_MEMCPY2D, as cuda.h has it.
struct Copy2D {
  struct Side {
    size_t x, y;
    int memory_type;
    char *host, *device;
    void* array;
    size_t pitch;
    char* row(size_t index) const { return (memory_type == 1 ? host : device) + (y + index) * pitch + x; }
  } from, to;
  size_t width, height;
};
constexpr int kInvalidValue = 1, kOutOfMemory = 2;
std::mutex copy_mutex;
std::vector<Copy2D> copies;
std::map<char*, size_t, std::greater<>> pinned;
std::atomic<size_t> pin_limit{SIZE_MAX};
std::atomic<bool> copies_stalled{false};

bool is_pinned(char* begin, char* end) {
  const auto block = pinned.lower_bound(begin);
  return block != pinned.end() && end <= block->first + block->second;
}

int enqueue(std::function<void()> work) {
  std::lock_guard lock(mutex);
  queue.push_back(std::move(work));
  return 0;
}

void run_one() {
  auto work = std::move(queue.front());
  queue.pop_front();
  work();
}
}  // namespace

extern "C" {
int cuGraphLaunch(uintptr_t graph, uintptr_t) {
  ++launches;
  return launch_status ? launch_status : enqueue([=] { run_graph ? run_graph(graph) : void(); });
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, uintptr_t) {
  return enqueue([=] { std::memcpy(to, from, bytes); });
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, uintptr_t) {
  return enqueue([=] { std::memcpy(to, from, bytes); });
}
int cuEventRecord(uintptr_t event, uintptr_t) {
  std::lock_guard lock(mutex);
  pending[event] = true;
  int count = 0;
  for (auto& entry : pending) count += entry.second;
  most_pending = std::max(most_pending, count);
  return enqueue([=] { pending[event] = false; });
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}
int cuEventQuery(uintptr_t event) {
  if (const int status = capture_status()) return status;
  std::lock_guard lock(mutex);
  if (++queries % 5 == 0 && launches < stall_at) {
    while (pending[event]) run_one();
  }
  return pending[event] ? 600 : 0;
}
int cuMemcpy2DAsync_v2(const Copy2D* copy, uintptr_t) {
  std::lock_guard lock(copy_mutex);
  const Copy2D::Side& host = copy->from.memory_type == 1 ? copy->from : copy->to;
  if (copy->from.memory_type + copy->to.memory_type != 3) return kInvalidValue;
  if (!is_pinned(host.row(0), host.row(copy->height - 1) + copy->width)) return kInvalidValue;
  for (size_t row = 0; row < copy->height; ++row) std::memset(copy->to.row(row), 0xFF, copy->width);
  copies.push_back(*copy);
  return 0;
}
int cuStreamSynchronize(uintptr_t) {
  if (const int status = capture_status()) return status;
  do std::this_thread::sleep_for(std::chrono::milliseconds(1));
  while (copies_stalled);
  std::lock_guard lock(copy_mutex);
  for (const Copy2D& copy : std::exchange(copies, {})) {
    for (size_t row = 0; row < copy.height; ++row) std::memcpy(copy.to.row(row), copy.from.row(row), copy.width);
  }
  return 0;
}
int cuMemHostRegister_v2(char* address, size_t bytes, unsigned) {
  if (const int status = capture_status()) return status;
  std::lock_guard lock(copy_mutex);
  if (pinned.size() >= pin_limit) return kOutOfMemory;
  pinned[address] = bytes;
  return 0;
}
int cuMemHostUnregister(char* address) {
  std::lock_guard lock(copy_mutex);
  return copies.empty() && pinned.erase(address) ? 0 : kInvalidValue;
}

void mock_stall_copies(bool stalled) { copies_stalled = stalled; }
// No more than so many blocks can be pinned; -1 lifts the limit.
void mock_limit_pinning(int blocks) { pin_limit = blocks; }
int mock_pinned_blocks() {
  std::lock_guard lock(copy_mutex);
  return static_cast<int>(pinned.size());
}
void mock_reset(void (*runner)(uintptr_t), int status) {
  std::lock_guard lock(mutex);
  queue.clear();
  pending.clear();
  run_graph = runner;
  launch_status = status;
  launches = most_pending = 0;
}
// Between these two, the caller's own work is next in the stream.
void mock_take_turn() {
  mutex.lock();
  while (!queue.empty()) run_one();
}
void mock_end_turn() { mutex.unlock(); }
void mock_capture_globally(bool on) { capturing_globally = on; }
int mock_capture_status() { return capture_status(); }
int mock_most_pending() { return most_pending; }
long mock_launches() { return launches; }
// No work finishes once there have been `count` launches.
void mock_stall_after(long count) { stall_at = count; }
// Ends the stall, and returns after `count` launches in all, or after a minute.
long mock_resume_until(long count) {
  stall_at = LONG_MAX;
  for (int waited = 0; launches < count && waited < 60'000; ++waited)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return launches;
}
}
