// Runs steps: uploads the plan, launches a graph or calls back, and fetches the results into pinned memory.
#pragma once

#include <functional>

#include "driver.h"
#include "step.h"

namespace omni {

// Steps on the device at once: the next is launched before the last one's result is read.
constexpr int kDepth = 2;

// A step of a fixed shape, as start-up captured it.
struct CapturedStep {
  StepShape shape;
  Driver::Handle graph = 0;  // 0 runs it through the callback
};

// Host memory and an event for one step in flight. The caller owns them.
struct HostBuffers {
  uintptr_t plan = 0, results = 0;
  Driver::Handle event = 0;
};

// The Thinker's tensors on the device that a row needs if the host chooses its tokens.
struct ChoiceBuffers {
  uintptr_t logits = 0;       // float32 [columns, vocab], which every pass overwrites
  uintptr_t last_tokens = 0;  // int32 [slots], from which a decode row takes its input
  size_t vocab = 0;
};

class Executor {
 public:
  // `captured_steps` are in order of size. With none, the callback gets each step's exact shape.
  // Without a driver the "device" is this process's memory, and a step is over when the callback returns.
  Executor(const EngineLimits& limits, std::vector<CapturedStep> captured_steps,
           std::function<void(const StepShape&)> callback, uintptr_t plan, uintptr_t results,
           std::vector<HostBuffers> host_buffers, std::optional<Driver> driver, ChoiceBuffers choices = {})
      : limits_(limits),
        captured_steps_(std::move(captured_steps)),
        callback_(std::move(callback)),
        plan_(plan),
        results_(results),
        host_buffers_(std::move(host_buffers)),
        driver_(std::move(driver)),
        choices_(choices) {}

  size_t host_buffer_count() const { return host_buffers_.size(); }

  // Returns the shape of the captured step that runs. An Encode step is on the device already, and only needs its
  // event.
  StepShape launch(const Step& step, size_t index) const {
    const HostBuffers& buffers = host_buffers_[index];
    StepShape shape = step.shape;
    if (!step.on_host()) {
      const CapturedStep captured = select(step.shape);
      shape = captured.shape;
      auto* plan = reinterpret_cast<int32_t*>(buffers.plan);
      const size_t plan_bytes = sizeof(int32_t) * write_plan(step, shape, limits_, plan);
      upload(plan_, plan, plan_bytes);
      upload_choices(step.rows, plan);
      run(captured);
      download_logits(step.first_samples, 0);
      download_logits(step.rows, kMaxChunks);
      if (step.scored) run(select({StepKind::Score, kMaxChunks + step.shape.rows}));
      auto* results = reinterpret_cast<void*>(buffers.results);
      const size_t bytes = sizeof(int32_t) * (first_result(shape) + step.rows.size()) * result_stride(shape, limits_);
      download(results, results_, bytes);
    }
    if (driver_) driver_->record(buffers.event);
    return shape;
  }

  bool finished(size_t index) const { return !driver_ || driver_->reached(host_buffers_[index].event); }
  const int32_t* results(size_t index) const { return reinterpret_cast<const int32_t*>(host_buffers_[index].results); }

 private:
  CapturedStep select(const StepShape& need) const {
    if (captured_steps_.empty()) return {need};
    for (const CapturedStep& captured : captured_steps_) {
      if (captured.shape.covers(need)) return captured;
    }
    throw std::logic_error("no captured step is large enough for a step");
  }

  void run(const CapturedStep& captured) const {
    if (captured.graph) return driver_->launch(captured.graph);
    callback_(captured.shape);
  }

  void upload_choices(const std::vector<Row>& rows, const int32_t* plan) const {
    const int32_t* tokens = plan + kText * limits_.columns() + kMaxChunks;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!rows[i].logits) continue;
      upload(choices_.last_tokens + sizeof(int32_t) * rows[i].fields[kSlot], tokens + i, sizeof(int32_t));
    }
  }

  // Queued right behind their pass, so that the next cannot overwrite them first.
  void download_logits(const std::vector<Row>& rows, size_t first_column) const {
    const size_t bytes = sizeof(float) * choices_.vocab;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!rows[i].logits) continue;
      download(reinterpret_cast<void*>(rows[i].logits), choices_.logits + (first_column + i) * bytes, bytes);
    }
  }

  void upload(uintptr_t to, const void* from, size_t bytes) const {
    if (driver_) return driver_->upload(to, from, bytes);
    std::memcpy(reinterpret_cast<void*>(to), from, bytes);
  }

  void download(void* to, uintptr_t from, size_t bytes) const {
    if (driver_) return driver_->download(to, from, bytes);
    std::memcpy(to, reinterpret_cast<void*>(from), bytes);
  }

  const EngineLimits limits_;
  const std::vector<CapturedStep> captured_steps_;
  const std::function<void(const StepShape&)> callback_;
  const uintptr_t plan_, results_;
  const std::vector<HostBuffers> host_buffers_;
  const std::optional<Driver> driver_;
  const ChoiceBuffers choices_;
};

}  // namespace omni
