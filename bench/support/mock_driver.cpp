// Stands in for libcuda. Work is queued and done only when an event is asked after, and then late, so a caller that
// reads a result early or reuses a host buffer too soon gets wrong data.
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
