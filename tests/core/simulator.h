// Drives the scheduler as the loop does, on a simulated clock, with a toy model in place of the device.
//
// The toy keeps a number in each cache cell and draws from a hash of every cell that a sequence can see. So a page
// that is shared wrongly, given back early or not filled again after a preemption changes the reply.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>

#include "scheduler.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::exit(1);                                                        \
    }                                                                      \
  } while (false)

namespace omni {

constexpr int32_t kEndToken = 0, kCodecEnd = 0, kOpeningCode = -7;

inline uint64_t mix(uint64_t a, uint64_t b) {
  a = (a ^ b) * 0x9E3779B97F4A7C15 + 1;
  return a ^ a >> 29;
}

inline int32_t toy_draw(uint64_t seen, int32_t key, bool may_end) {
  const int32_t drawn = mix(seen, static_cast<uint32_t>(key)) % 31;
  return drawn == 0 && !may_end ? 31 : drawn;
}

struct Caller {
  RequestSpec spec;
  std::vector<int32_t> prompt;
  std::shared_ptr<OutputQueue> output;
  double arrival = 0;
  std::vector<int32_t> tokens;
  std::vector<float> samples;
  std::vector<size_t> packet_sizes;
  std::optional<RequestSummary> summary;
};

// The Talker's prompt is a copy of the start of the Thinker's, read from the Thinker's pages.
inline Caller make_caller(uint64_t id, std::vector<int32_t> prompt, int talker_rows, const EngineLimits& limits) {
  Caller caller;
  caller.spec.id = caller.spec.seed = id;
  caller.spec.end_tokens = {kEndToken};
  caller.spec.thinker.prompt_rows = static_cast<int>(prompt.size());
  caller.spec.talker.prompt_rows = talker_rows;
  uint64_t chain = 0;
  for (int row = 0; row < static_cast<int>(prompt.size()); ++row) {
    chain = mix(chain, prompt[row]);
    if ((row + 1) % limits.page_size != 0) continue;
    caller.spec.thinker.keys.push_back({chain, 0});
    if (row < talker_rows) caller.spec.talker.keys.push_back({chain, 0});
  }
  caller.prompt = std::move(prompt);
  return caller;
}

class Simulator {
 public:
  using Cost = std::function<double(const Step&)>;

  Simulator(const EngineLimits& limits, Cost cost, double host_seconds)
      : scheduler(limits), limits_(limits), cost_(std::move(cost)), host_seconds_(host_seconds) {
    for (Cache* cache : {&thinker_, &talker_}) {
      cache->cells.resize((std::max(limits.thinker_pages, limits.talker_pages) + 1) * limits.page_size);
      cache->table.resize((limits.slots + 1) * limits.table_width);
      cache->last.resize(limits.slots + 1);
    }
  }

  Scheduler scheduler;
  std::map<uint64_t, Caller> callers;
  std::vector<StepShape> launched;
  double now = 1;

  bool submit(Caller caller) {
    caller.output = std::make_shared<OutputQueue>();
    caller.arrival = now;
    if (!scheduler.request_pool.add(caller.spec, caller.output, now)) return false;
    callers.emplace(caller.spec.id, std::move(caller));
    return true;
  }

  bool idle() const { return scheduler.request_pool.requests.empty() && flights_.empty() && !host_; }

  // Launches what it can, then moves to the next event, or a millisecond on.
  void tick() {
    while (flights_.size() < 2) {
      std::optional<Step> step = scheduler.schedule(now);
      if (!step) break;
      if (step->on_host()) {
        CHECK(!host_);
        host_ = std::move(step);
        host_done_at_ = now + host_seconds_;
      } else {
        launch(std::move(*step));
      }
    }
    scheduler.request_pool.departed.clear();
    now = std::min(host_ ? host_done_at_ : kNever, flights_.empty() ? now + 0.001 : flights_.front().done_at);
    if (!flights_.empty() && flights_.front().done_at <= now) {
      scheduler.collect(flights_.front().step, flights_.front().step.shape, flights_.front().results.data(), now);
      flights_.pop_front();
    } else if (host_ && host_done_at_ <= now) {
      finish_host_step();
    }
    for (auto& [id, caller] : callers) {
      if (caller.output) read(caller);
    }
  }

 private:
  struct Cache {
    std::vector<uint64_t> cells;
    std::vector<int> table;
    std::vector<int32_t> last;
  };
  struct Flight {
    Step step;
    std::vector<int32_t> results;
    double done_at;
  };

  static void read(Caller& caller) {
    OutputBatch outputs = caller.output->take();
    caller.tokens.insert(caller.tokens.end(), outputs.tokens.begin(), outputs.tokens.end());
    for (auto& packet : outputs.packets) {
      caller.samples.insert(caller.samples.end(), packet.begin(), packet.end());
      caller.packet_sizes.push_back(packet.size());
    }
    if ((caller.summary = outputs.summary)) caller.output.reset();
  }

  uint64_t& cell(Cache& cache, int slot, int index) {
    const int page = cache.table[slot * limits_.table_width + index / limits_.page_size];
    return cache.cells[page * limits_.page_size + index % limits_.page_size];
  }

  uint64_t seen(Cache& cache, int slot, int rows) {
    uint64_t chain = 0;
    for (int index = 0; index < rows; ++index) chain = mix(chain, cell(cache, slot, index));
    return chain;
  }

  void finish_host_step() {
    Step step = *std::exchange(host_, std::nullopt);
    for (auto [cache, runs] : {std::pair{&thinker_, &step.thinker_chunks}, {&talker_, &step.talker_chunks}}) {
      for (PrefillChunk& run : *runs)
        std::copy(run.pages.begin(), run.pages.end(), &cache->table[run.slot * limits_.table_width]);
    }
    // An encode makes up to 500 rows ready.
    std::optional<int> ready;
    if (step.shape.kind == StepKind::Encode) ready = step.members[0]->encoded_end + 500;
    if (auto encode = scheduler.host_done(std::move(step), ready)) launch(std::move(*encode));
  }

  void launch(Step step) {
    launched.push_back(step.shape);
    const int chunk = step.shape.rows > 0 ? limits_.shared_chunk : limits_.lone_chunk;
    for (int rows : {step.shape.thinker_rows, step.shape.talker_rows}) CHECK(0 <= rows && rows <= chunk);
    std::vector<int32_t> results(limits_.result_words());
    if (!step.on_host()) compute(step, results);
    const double done_at = std::max(now, flights_.empty() ? 0 : flights_.back().done_at) + cost_(step);
    flights_.push_back({std::move(step), std::move(results), done_at});
  }

  void compute(const Step& step, std::vector<int32_t>& results) {
    std::vector<int32_t> plan(limits_.plan_words());
    CHECK(write_plan(step, step.shape, limits_, plan.data()) <= limits_.plan_words());
    auto field = [&](PlanField which, int column) { return plan[which * limits_.columns() + column]; };
    const int stride = result_stride(step.shape, limits_);
    auto draw = [&](Cache& cache, int column, int rows) {
      const int slot = field(kSlot, column);
      return cache.last[slot] = toy_draw(seen(cache, slot, rows), field(kKey, column), field(kMayEnd, column));
    };
    for (size_t i = 0; i < step.thinker_chunks.size(); ++i) {
      const PrefillChunk& run = step.thinker_chunks[i];
      const Request& request = *scheduler.request_pool.find(run.id);
      CHECK(request.encoded_end >= std::min(run.start + run.rows, request.spec.media_end));
      std::vector<int32_t> tokens = callers.at(run.id).prompt;
      tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
      for (int row = run.start; row < run.start + run.rows; ++row) cell(thinker_, run.slot, row) = tokens.at(row);
      if (field(kSlot, i) != limits_.slots) results[i * stride] = draw(thinker_, i, run.start + run.rows);
    }
    for (const PrefillChunk& run : step.talker_chunks) {
      const int prompt = callers.at(run.id).spec.talker.prompt_rows, size = limits_.page_size;
      if (run.codes.empty()) talker_.last[run.slot] = kOpeningCode;
      for (int row = run.start; row < run.start + run.rows; ++row) {
        const int frame = row - prompt;
        cell(talker_, run.slot, row) = frame < 0
                                           ? thinker_.cells[run.thinker_pages.at(row / size) * size + row % size]
                                           : mix(run.tokens.at(frame), frame ? run.codes.at(frame - 1) : kOpeningCode);
      }
    }
    for (int row = 0; row < step.shape.rows; ++row) {
      const int column = kMaxChunks + row, slot = field(kSlot, column), index = field(kIndex, column);
      int32_t* result = &results[(first_result(step.shape) + row) * stride];
      if (step.shape.kind == StepKind::Vocode) {  // each sample is its frame's code
        for (int i = 0; i < stride; ++i) {
          const float sample = plan[kFields * limits_.columns() + row * step.shape.frames + i / limits_.frame_samples];
          std::memcpy(result + i, &sample, sizeof sample);
        }
        continue;
      }
      const bool talks = step.shape.kind == StepKind::Talk;
      Cache& cache = talks ? talker_ : thinker_;
      cache.table[field(kTableEntry, column)] = field(kPage, column);
      cell(cache, slot, index) = talks ? mix(field(kText, column), cache.last[slot]) : cache.last[slot];
      *result = draw(cache, column, index + 1);
    }
  }

  const EngineLimits limits_;
  const Cost cost_;
  const double host_seconds_;
  Cache thinker_, talker_;
  std::deque<Flight> flights_;
  std::optional<Step> host_;
  double host_done_at_ = 0;
};

}  // namespace omni
