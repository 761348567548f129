// Drives the scheduler as the loop does, on a simulated clock, with a toy model in place of the device.
//
// The toy keeps a number in each cache cell and draws from a hash of every cell that a sequence can see. So a page
// that is shared wrongly, given back early or not filled again after a preemption changes the reply. So does one
// that is used while it is on its way from the host, or overwritten on its way there.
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

inline int32_t toy_masked(int32_t drawn, int32_t mask) {
  while (!(mask >> drawn & 1)) drawn = (drawn + 1) % 31;
  return drawn;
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

  Simulator(const EngineLimits& limits, Cost cost, double host_seconds, double page_seconds = 0)
      : scheduler(limits),
        limits_(limits),
        cost_(std::move(cost)),
        host_seconds_(host_seconds),
        page_seconds_(page_seconds) {
    for (Cache* cache : {&thinker_, &talker_}) {
      cache->cells.resize((std::max(limits.thinker_pages, limits.talker_pages) + 1) * limits.page_size);
      cache->table.resize((limits.slots + 1) * limits.table_width);
      cache->last.resize(limits.slots + 1);
      cache->used_until.resize(cache->cells.size() / limits.page_size);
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

  void add_host_pages(int count) {
    for (TieredCache* cache : {&scheduler.request_pool.thinker_cache, &scheduler.request_pool.talker_cache})
      cache->host.add_pages(count);
  }

  bool idle() const { return scheduler.request_pool.requests.empty() && flights_.empty() && !host_ && !transfer_; }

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
    if (!transfer_ && (transfer_ = scheduler.request_pool.next_transfer())) start_transfer();
    now = std::min({host_ ? host_done_at_ : kNever, transfer_ ? transfer_done_at_ : kNever,
                    flights_.empty() ? now + 0.001 : flights_.front().done_at});
    if (!flights_.empty() && flights_.front().done_at <= now) {
      scheduler.collect(flights_.front().step, flights_.front().step.shape, flights_.front().results.data(), now);
      flights_.pop_front();
    } else if (host_ && host_done_at_ <= now) {
      finish_host_step();
    } else if (transfer_ && transfer_done_at_ <= now) {
      finish_transfer();
    }
    for (uint64_t id : std::exchange(scheduler.request_pool.departed, {})) read(callers.at(id));
  }

 private:
  struct Cache {
    std::vector<uint64_t> cells;
    std::vector<int> table;
    std::vector<int32_t> last;
    std::map<int, std::vector<uint64_t>> host_pages;
    std::vector<double> used_until;  // by page: when the last step that touches it ends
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
    caller.summary = outputs.summary;
    caller.output.reset();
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

  void start_transfer() {
    Cache& cache = transfer_->talker ? talker_ : thinker_;
    transfer_done_at_ = now;
    for (const PagePair& pair : transfer_->pairs) {
      if (!pair.differ) continue;
      transfer_done_at_ += transfer_->talker ? page_seconds_ / 5 : page_seconds_;
      if (transfer_->direction == Direction::Load) CHECK(cache.used_until[pair.device] <= now);
    }
  }

  void finish_transfer() {
    Cache& cache = transfer_->talker ? talker_ : thinker_;
    for (const PagePair& pair : transfer_->pairs) {
      if (!pair.differ) continue;
      const auto cells = cache.cells.begin() + pair.device * limits_.page_size;
      std::vector<uint64_t>& saved = cache.host_pages[pair.host];
      if (transfer_->direction == Direction::Save) saved.assign(cells, cells + limits_.page_size);
      if (transfer_->direction == Direction::Load) std::copy(saved.begin(), saved.end(), cells);
    }
    scheduler.request_pool.landed(*std::exchange(transfer_, std::nullopt));
  }

  // The toy computes a step at its launch, where a device would take until `done_at`.
  void mark_pages_used(const Step& step, double done_at) {
    auto mark = [&](Cache& cache, const std::vector<int>& pages) {
      for (int page : pages) cache.used_until[page] = done_at;
    };
    for (const PrefillChunk& run : step.thinker_chunks) mark(thinker_, run.pages);
    for (const PrefillChunk& run : step.talker_chunks) {
      mark(talker_, run.pages);
      mark(thinker_, run.thinker_pages);
    }
    for (const Row& row : step.rows) {
      if (step.shape.kind == StepKind::Think) mark(thinker_, row.request->thinker.pages);
      if (step.shape.kind == StepKind::Talk) mark(talker_, row.request->talker.pages);
    }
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
    mark_pages_used(step, done_at);
    flights_.push_back({std::move(step), std::move(results), done_at});
  }

  void compute(const Step& step, std::vector<int32_t>& results) {
    std::vector<int32_t> plan(limits_.plan_words());
    CHECK(write_plan(step, step.shape, limits_, plan.data()) <= limits_.plan_words());
    auto field = [&](PlanField which, int column) { return plan[which * limits_.columns() + column]; };
    const int stride = result_stride(step.shape, limits_);
    auto draw = [&](Cache& cache, int column, int rows) {
      const int slot = field(kSlot, column);
      const int32_t drawn = toy_draw(seen(cache, slot, rows), field(kKey, column), field(kMayEnd, column));
      const int mask = field(kMask, column);
      return cache.last[slot] = mask ? toy_masked(drawn, plan[kFields * limits_.columns() + mask - 1]) : drawn;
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
      if (run.opens) talker_.last[run.slot] = run.codes.empty() ? kOpeningCode : run.codes.back();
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
        // Code2Wav's state is that of the frames before these, of the same request.
        const uint64_t id = step.rows[row].request->spec.id;
        CHECK(index == 0 || vocoded_[slot] == std::pair(id, index));
        vocoded_[slot] = {id, index + field(kCount, column)};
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
  const double host_seconds_, page_seconds_;
  Cache thinker_, talker_;
  std::map<int, std::pair<uint64_t, int>> vocoded_;  // by slot
  std::deque<Flight> flights_;
  std::optional<Step> host_;
  std::optional<Transfer> transfer_;
  double host_done_at_ = 0, transfer_done_at_ = 0;
};

}  // namespace omni
