// A unit of work, and how it is laid out for the device.
#pragma once

#include <cstring>
#include <tuple>

#include "request.h"

namespace omni {

// Encode and Stage are done by the host worker, in Python. Stage uploads the inputs of the prefill that follows it.
enum class StepKind { Think, Talk, Vocode, Encode, Stage, Score };

// A plan is int32 [kFields, columns], then a Vocode step's codes or a Think step's masks. The first kMaxChunks columns
// are for the samples that end a prompt; decode rows follow. kMask counts the masks from 1, and 0 is none.
enum PlanField { kSlot, kIndex, kPosition, kTableEntry, kPage, kKey, kMayEnd, kText, kCount, kParity, kMask, kFields };
constexpr int kMaxChunks = 12;

// A Think result row is the token, its log-probability, and the ids and log-probabilities of the likeliest.
constexpr int kTopScores = 20;
constexpr int kThinkWords = 2 + 2 * kTopScores;

// The sizes of the engine and the few facts of the model that the core needs.
struct EngineLimits {
  int slots = 1;  // the spare slot comes after these
  int waiting = 0;
  int page_size = 16;
  int table_width = 0;
  int thinker_pages = 0, talker_pages = 0;
  int lone_chunk = 0, shared_chunk = 0;      // prompt rows in a pass, for a request alone and among others
  int packet_frames = 1, vocode_frames = 1;  // in one packet, and in one pass over all streams
  int codebooks = 0, frame_samples = 0, trimmed_samples = 0, sample_rate = 1;
  int mask_words = 0;
  int32_t codec_end = 0, text_end = 0, text_pad = 0;

  double frame_seconds() const { return static_cast<double>(frame_samples) / sample_rate; }
  int columns() const { return kMaxChunks + (slots + 3) / 4 * 4; }
  int plan_words() const { return kFields * columns() + std::max(vocode_frames * codebooks, slots * mask_words); }
  int result_words() const {
    return std::max({columns() * kThinkWords, columns() * codebooks, vocode_frames * frame_samples});
  }
};

// One request's column of the plan.
struct Row {
  Request* request = nullptr;  // null for a chunk that does not end its prompt
  std::array<int32_t, kFields> fields{};
  std::vector<int32_t> codes;
  std::vector<int32_t> mask = {};
  uintptr_t logits = 0;  // where they go, if the host chooses its tokens. kText then has the last choice
};

// Consecutive prompt rows of one request, with all that the host worker needs to stage them.
struct PrefillChunk {
  uint64_t id;
  int slot, start, rows;
  std::vector<int> pages, thinker_pages;
  std::vector<int32_t> tokens, codes;  // of the rows after the prompt, which a preemption lost
  bool opens = false;                  // the first of its model in this slot, which is to be set up for it
};

// The sizes that select a captured step. `rows` are decode rows, or the streams of a Vocode step.
struct StepShape {
  StepKind kind = StepKind::Think;
  int rows = 0, thinker_rows = 0, talker_rows = 0, frames = 0;

  bool covers(const StepShape& need) const {
    auto fits = [](int have, int want) { return have >= want && (have > 0) == (want > 0); };
    return kind == need.kind && fits(rows, need.rows) && fits(thinker_rows, need.thinker_rows) &&
           fits(talker_rows, need.talker_rows) && fits(frames, need.frames);
  }
  auto key() const { return std::tuple(kind, rows, thinker_rows, talker_rows, frames); }
  bool prefills() const { return thinker_rows + talker_rows > 0; }
};

// One batch of work, from its scheduling until its results are collected.
struct Step {
  StepShape shape;
  std::vector<Row> first_samples;  // one for each Thinker chunk
  std::vector<Row> rows;
  std::vector<PrefillChunk> thinker_chunks,
      talker_chunks;              // an Encode step has one Thinker chunk: the rows to make ready
  std::vector<Request*> members;  // each counted once in `in_flight` for each time it is listed
  bool scored = false;
  double began = 0;

  bool on_host() const { return shape.kind == StepKind::Encode || shape.kind == StepKind::Stage; }
};

// Fills `plan` for a captured step of `shape`, and returns the words used. Padding rows get the spare slot and page.
inline int write_plan(const Step& step, const StepShape& shape, const EngineLimits& limits, int32_t* plan) {
  const int columns = limits.columns(), row_codes = shape.frames * limits.codebooks;
  int words = kFields * columns + shape.rows * row_codes;
  std::fill_n(plan, words, 0);
  std::fill_n(plan + kSlot * columns, columns, limits.slots);
  std::fill_n(plan + kTableEntry * columns, columns, limits.slots * limits.table_width);
  int masks = 0;
  auto write = [&](const std::vector<Row>& rows, int first_column) {
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!rows[i].request) continue;
      for (int field = 0; field < kFields; ++field) plan[field * columns + first_column + i] = rows[i].fields[field];
      std::copy(rows[i].codes.begin(), rows[i].codes.end(), plan + kFields * columns + i * row_codes);
      if (rows[i].mask.empty()) continue;
      plan[kMask * columns + first_column + i] = ++masks;
      std::copy(rows[i].mask.begin(), rows[i].mask.end(), plan + words);
      words += limits.mask_words;
    }
  };
  write(step.first_samples, 0);
  write(step.rows, kMaxChunks);
  return words;
}

// The words between one row's results and the next's.
inline int result_stride(const StepShape& shape, const EngineLimits& limits) {
  if (shape.kind == StepKind::Vocode) return shape.frames * limits.frame_samples;
  return shape.kind == StepKind::Talk ? limits.codebooks : kThinkWords;
}

// The row of results at which decode rows start.
inline int first_result(const StepShape& shape) { return shape.kind == StepKind::Think ? kMaxChunks : 0; }

}  // namespace omni
