// The step loop, and the calls by which other threads reach it.
//
// One thread sits in `run`. With graphs it never needs the GIL, so no Python thread can stall speech. Work that needs
// Python goes to a second thread, the host worker, and the loop carries on while it waits. Both queue their work on one
// stream, whose order is the only ordering that the device needs. With a host tier, a third thread copies pages on a
// stream of its own, and a fourth pins memory for them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>

#include "executor.h"
#include "scheduler.h"

namespace omni {

// One more than kDepth: the worker may finish an encode while the device is full.
constexpr int kHostBufferCount = kDepth + 1;

constexpr int kHostPagesAhead = 256;

// For which a busy device's next step is kept back, so that a steered row can join it. Every step takes longer.
constexpr double kLingerSeconds = 0.0003;

inline double clock_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// What the host worker is woken for: a step to encode or stage, and the requests that it may forget.
struct HostWork {
  std::optional<Step> step;
  std::vector<uint64_t> departed;
};

class StepLoop {
 public:
  explicit StepLoop(const EngineLimits& limits) : mask_words_(limits.mask_words), scheduler_(limits) {}

  // Null if the queue is full. After `stop`, the request ends at once.
  std::shared_ptr<OutputQueue> submit(RequestSpec spec) {
    if (spec.steering) check(*spec.steering);
    auto output = std::make_shared<OutputQueue>();
    bool accepted = false;
    change([&] {
      accepted = scheduler_.request_pool.add(std::move(spec), output, clock_seconds());
      if (left_) scheduler_.abandon(clock_seconds());
    });
    return accepted ? output : nullptr;
  }

  void cancel(uint64_t id) {
    with(id, [&](Request& r) { scheduler_.abort(r, Ending::Cancelled); });
  }
  void release(uint64_t id) {
    with(id, [&](Request& r) { scheduler_.release(r, clock_seconds()); });
  }
  void stop_text(uint64_t id) {
    with(id, [](Request& r) { end_text(r, Ending::Stop); });
  }
  void say(uint64_t id, const std::vector<int32_t>& tokens, bool close) {
    with(id, [&](Request& r) { scheduler_.say(r, tokens, close); });
  }
  void steer(uint64_t id, Steering steering) {
    check(steering);
    with(id, [&](Request& r) { scheduler_.steer(r, std::move(steering)); });
  }

  EngineStats stats() {
    std::lock_guard lock(mutex_);
    return scheduler_.request_pool.stats();
  }

  // Blocks the worker until there is something for it; nothing at all means that the loop has stopped.
  std::optional<HostWork> await_host_work() {
    std::unique_lock lock(mutex_);
    worker_wake_.wait(lock,
                      [&] { return stopped_ || host_step_offered_ || !scheduler_.request_pool.departed.empty(); });
    if (stopped_) return std::nullopt;
    HostWork work{std::nullopt, std::exchange(scheduler_.request_pool.departed, {})};
    if (std::exchange(host_step_offered_, false)) work.step = host_step_;
    return work;
  }

  void host_done(std::optional<int> encoded_end) {
    change([&] { host_result_.emplace(encoded_end); });
  }

  // Until `stop`: copies pages between the tiers.
  void copy_pages(const PageCopier& copier) {
    RequestPool& pool = scheduler_.request_pool;
    std::unique_lock lock(mutex_);
    while (true) {
      copier_wake_.wait(lock, [&] { return stopped_ || pool.copying(); });
      if (stopped_) return;
      Transfer transfer = *pool.next_transfer();
      for (const PagePair& pair : transfer.pairs) transfer.host_addresses.push_back(host_addresses_[pair.host]);
      lock.unlock();
      copier.run(transfer);
      change([&] { pool.landed(transfer); });
      lock.lock();
    }
  }

  // Blocks until the host tier should grow. False means that the loop has stopped.
  bool await_host_shortage() {
    std::unique_lock lock(mutex_);
    pinner_wake_.wait(lock, [&] { return stopped_ || host_is_short(); });
    return !stopped_;
  }

  // Each page has room for one of the Thinker's and one of the Talker's.
  void add_host_pages(const std::vector<uintptr_t>& addresses) {
    std::lock_guard lock(mutex_);
    host_addresses_.insert(host_addresses_.end(), addresses.begin(), addresses.end());
    scheduler_.request_pool.thinker_cache.host.add_pages(static_cast<int>(addresses.size()));
    scheduler_.request_pool.talker_cache.host.add_pages(static_cast<int>(addresses.size()));
  }

  void stop() {
    change([&] { stopped_ = true; });
    for (auto* wake : {&worker_wake_, &copier_wake_, &pinner_wake_}) wake->notify_all();
  }

  // Ends every request. Call it after `run` has returned or thrown.
  void abandon() {
    std::lock_guard lock(mutex_);
    left_ = true;
    scheduler_.abandon(clock_seconds());
  }

  // Until `stop`: schedule a step, run it, and collect the oldest step's results once they are on the host.
  void run(const Executor& executor) {
    std::deque<InFlight> in_flight;
    size_t launched = 0;
    std::unique_lock lock(mutex_);
    while (!stopped_) {
      changed_ = false;
      const bool lingers = !in_flight.empty() && scheduler_.any_lapsed_since(clock_seconds() - kLingerSeconds);
      const double linger_until = clock_seconds() + kLingerSeconds;
      std::optional<Step> step = schedule(in_flight.size() < kDepth && !lingers);
      if (!step && in_flight.empty()) {
        sleep_until_changed(lock);
        continue;
      }

      lock.unlock();
      if (step) {
        const size_t buffers = launched++ % executor.host_buffer_count();
        const StepShape shape = executor.launch(*step, buffers);
        in_flight.push_back({std::move(*step), shape, buffers});
      }
      // With nothing to launch it spins: a sleeping thread wakes too late for a step of a millisecond or two.
      const InFlight& oldest = in_flight.front();
      bool finished = false;
      auto worth_scheduling = [&] { return step || changed_ || (lingers && clock_seconds() > linger_until); };
      while (!(finished = executor.finished(oldest.buffers)) && !worth_scheduling()) std::this_thread::yield();
      lock.lock();

      if (finished) {
        scheduler_.collect(oldest.step, oldest.shape, executor.results(oldest.buffers), clock_seconds());
        in_flight.pop_front();
      }
    }
  }

 private:
  struct InFlight {
    Step step;
    StepShape shape;  // as launched, with its padding
    size_t buffers;
  };

  void check(const Steering& steering) const {
    if (!steering.mask.empty() && steering.mask.size() != mask_words_)
      throw std::invalid_argument("a mask must have a bit for each id, in whole words");
  }

  // The next step for the device, if there is one. Steps for the host worker are handed to it on the way.
  std::optional<Step> schedule(bool device_has_room) {
    if (host_result_) {
      auto encode = scheduler_.host_done(std::move(*host_step_), *std::exchange(host_result_, std::nullopt));
      if (encode) return encode;
    }
    while (device_has_room) {
      std::optional<Step> step = scheduler_.schedule(clock_seconds());
      if (!scheduler_.request_pool.departed.empty()) worker_wake_.notify_one();
      if (scheduler_.request_pool.copying()) copier_wake_.notify_one();
      if (host_is_short()) pinner_wake_.notify_one();
      if (!step || !step->on_host()) return step;
      host_step_ = std::move(step);
      host_step_offered_ = true;
      worker_wake_.notify_one();
    }
    return std::nullopt;
  }

  // The tier grows ahead of its use, so that every page that is held now can be saved without evicting another.
  bool host_is_short() const {
    auto is_short = [](const TieredCache& cache) {
      return cache.host.free() < cache.device.usable() - cache.device.available() + kHostPagesAhead;
    };
    return is_short(scheduler_.request_pool.thinker_cache) || is_short(scheduler_.request_pool.talker_cache);
  }

  // While there are requests it wakes every millisecond, as deadlines and timeouts come due with no other sign.
  void sleep_until_changed(std::unique_lock<std::mutex>& lock) {
    const std::chrono::milliseconds longest(scheduler_.request_pool.requests.empty() ? 3'600'000 : 1);
    loop_wake_.wait_for(lock, longest, [&] { return changed_.load(); });
  }

  template <class Change>
  void change(Change apply) {
    {
      std::lock_guard lock(mutex_);
      apply();
      changed_ = true;
    }
    loop_wake_.notify_one();
  }

  template <class Change>
  void with(uint64_t id, Change apply) {
    change([&] {
      if (Request* request = scheduler_.request_pool.find(id)) apply(*request);
    });
  }

  const size_t mask_words_;
  std::mutex mutex_;  // guards all below; never held during a driver call or a callback
  std::condition_variable loop_wake_, worker_wake_, copier_wake_, pinner_wake_;
  std::atomic<bool> changed_ = false;
  Scheduler scheduler_;
  std::vector<uintptr_t> host_addresses_{0};  // by page, from the spare one
  std::optional<Step> host_step_;
  bool host_step_offered_ = false;
  std::optional<std::optional<int>> host_result_;
  bool stopped_ = false, left_ = false;
};

}  // namespace omni
