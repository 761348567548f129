// Continuous batching: builds each step afresh from the requests that are ready for it, so that they join and leave
// the batch between any two steps. Building a step commits to launching it.
#pragma once

#include <functional>

#include "request_pool.h"

namespace omni {

// The random key of one sample: SplitMix64 of the seed and the sample's number, so that no state outlives a step.
inline int32_t sampling_key(uint64_t seed, bool talker, int number) {
  auto mix = [](uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  };
  return static_cast<int32_t>(mix(mix(seed) + (2ull * number + (talker ? 2 : 1)) * 0x9E3779B97F4A7C15) >> 32);
}

class Batcher {
 public:
  Batcher(RequestPool& request_pool, const EngineLimits& limits) : request_pool_(request_pool), limits_(limits) {}

  // One more token for every request that can take one. `step` may already hold a staged prefill, whose pass they
  // share.
  std::optional<Step> think(double now, Step step = {}) {
    step.shape.kind = StepKind::Think;
    for (Request* member : step.members) member->staged = false;
    if (step.shape.thinker_rows > 0 || !step.shape.prefills()) add_decode_rows(step, &Request::thinker, now);
    for (PrefillChunk& chunk : step.thinker_chunks) {
      Request& r = *request_pool_.find(chunk.id);
      advance(r.thinker, r.spec.thinker, request_pool_.thinker_cache.device, chunk);
      const bool samples = !r.thinker.prefilling() && !r.thinker.ended && r.spec.thinker.max_tokens > 0;
      step.first_samples.push_back(
          samples ? sampling_row(r, &Request::thinker, r.thinker.filled - r.spec.thinker.prompt_rows) : Row{});
      step.scored |= samples && r.spec.scored;
    }
    for (PrefillChunk& chunk : step.talker_chunks) {
      Request& r = *request_pool_.find(chunk.id);
      advance(r.talker, r.spec.talker, request_pool_.talker_cache.device, chunk);
      if (!r.thinker.pages.empty()) r.thinker.last_step = r.talker.last_step;  // for its media rows
    }
    return commit(std::move(step));
  }

  std::optional<Step> talk(double now) {
    Step step;
    step.shape.kind = StepKind::Talk;
    add_decode_rows(step, &Request::talker, now);
    return commit(std::move(step));
  }

  // A packet for each stream that `frames_due` gives one, those that run dry soonest first.
  std::optional<Step> vocode(const std::function<int(const Request&)>& frames_due) {
    std::vector<Request*> due;
    for (Request& r : request_pool_.requests) {
      if (frames_due(r) > 0) due.push_back(&r);
    }
    auto deadline = [](const Request* r) {
      if (!r->hurried()) return kNever;
      return r->packets > 0 ? r->playback.dry_at : 0.0;
    };
    std::stable_sort(due.begin(), due.end(), [&](auto* a, auto* b) { return deadline(a) < deadline(b); });
    Step step;
    step.shape.kind = StepKind::Vocode;
    for (Request* r : due) {
      const int count = frames_due(*r), frames = std::max(step.shape.frames, count);
      if (rounded_up(step.shape.rows + 1) * rounded_up(frames) > limits_.vocode_frames) continue;
      Row& row = add_row(step, *r, Row{r, {}, {}});
      row.fields[kSlot] = r->slot;
      row.fields[kIndex] = r->vocoded;
      row.fields[kCount] = count;
      row.fields[kParity] = r->packets++ % 2;
      auto first = r->codes.begin() + r->vocoded * limits_.codebooks;
      row.codes.assign(first, first + count * limits_.codebooks);
      r->vocoded += count;
      step.shape.frames = frames;
    }
    return commit(std::move(step));
  }

  // Chunked prefill. The host's next piece of work on prompts: an encode if one of the next pass's chunks needs it,
  // else that pass's staging. This alone commits to nothing: see `enlist`.
  std::optional<Step> prompt_work(bool quick) const {
    std::vector<Request*> queue;
    for (Request& r : request_pool_.requests) {
      if (r.prefilling() && r.quick == quick && !r.awaits_steering()) queue.push_back(&r);
    }
    if (queue.empty()) return std::nullopt;
    auto place = [](const Request* r) { return std::pair(r->rank(), r->prefill_due); };
    std::stable_sort(queue.begin(), queue.end(), [&](auto* a, auto* b) { return place(a) < place(b); });
    queue.resize(std::min<size_t>(queue.size(), kMaxChunks));
    const int budget = request_pool_.requests.size() == 1 ? limits_.lone_chunk : limits_.shared_chunk;
    Step step;
    step.shape.kind = StepKind::Stage;
    for (Request* r : queue) {
      const int left = r->thinker.unfilled();
      const int rows = std::min(left, budget - step.shape.thinker_rows);
      // A prompt that has to be cut waits for a pass of its own, and so does not delay those before it.
      if (rows < left && !step.members.empty()) break;
      if (rows > 0 && r->encoded_end < std::min(r->thinker.filled + rows, r->spec.media_end)) {
        Step encode;
        encode.shape = {StepKind::Encode, 0, rows, 0, 0};
        encode.thinker_chunks.push_back({r->spec.id, r->slot, r->thinker.filled, rows, {}, {}, {}, {}});
        encode.members.push_back(r);
        return encode;
      }
      const int talker_left = rows == left ? r->talker.unfilled() : 0;
      const int talker_rows = std::min(talker_left, budget - step.shape.talker_rows);
      if (rows > 0) step.thinker_chunks.push_back({r->spec.id, r->slot, r->thinker.filled, rows, {}, {}, {}, {}});
      if (talker_rows > 0)
        step.talker_chunks.push_back({r->spec.id, r->slot, r->talker.filled, talker_rows, {}, {}, {}, {}});
      if (rows + talker_rows > 0) step.members.push_back(r);
      step.shape.thinker_rows += rows;
      step.shape.talker_rows += talker_rows;
    }
    return step;
  }

  // Commits to a step from `prompt_work`, and copies in what the worker may not read from the requests.
  Step enlist(Step step) {
    for (Request* member : step.members) ++member->in_flight;
    if (step.shape.kind == StepKind::Encode) return step;
    for (Request* member : step.members) member->staged = true;
    for (PrefillChunk& chunk : step.thinker_chunks) {
      Request& r = *request_pool_.find(chunk.id);
      chunk.opens = !std::exchange(r.thinker.opened, true);
      chunk.pages = r.thinker.pages;
      chunk.tokens = r.tokens;
    }
    for (PrefillChunk& chunk : step.talker_chunks) {
      Request& r = *request_pool_.find(chunk.id);
      chunk.opens = !std::exchange(r.talker.opened, true);
      chunk.pages = r.talker.pages;
      chunk.thinker_pages = r.thinker.pages;
      chunk.codes = r.codes;
      for (int frame = 0; frame < r.frames; ++frame) chunk.tokens.push_back(text_for(r, frame));
    }
    return step;
  }

 private:
  static int rounded_up(int count) { return count <= 1 ? 1 : 2 * rounded_up((count + 1) / 2); }

  std::optional<Step> commit(Step step) {
    if (step.members.empty()) return std::nullopt;
    ++request_pool_.steps_built;
    return step;
  }

  static Row& add_row(Step& step, Request& r, Row row) {
    ++r.in_flight;
    ++step.shape.rows;
    step.members.push_back(&r);
    return step.rows.emplace_back(std::move(row));
  }

  static Row sampling_row(Request& r, Sequence Request::*which, int number) {
    const bool talker = which == &Request::talker;
    Row row{&r, {}, {}};
    row.fields[kSlot] = r.slot;
    row.fields[kKey] = sampling_key(r.spec.seed, talker, number);
    if (!talker && r.spec.steering) row.mask = r.spec.steering->mask;
    if (!talker) row.logits = r.spec.logits;
    // A mask may allow nothing but the end, so it overrules the least length.
    row.fields[kMayEnd] = !row.mask.empty() || number >= (talker ? r.spec.talker : r.spec.thinker).min_tokens;
    return row;
  }

  // The text ends with one end row, and pads follow.
  int32_t text_for(const Request& r, int frame) const {
    const int length = static_cast<int>(r.text.size());
    return frame < length ? r.text[frame] : frame == length ? limits_.text_end : limits_.text_pad;
  }

  void add_decode_rows(Step& step, Sequence Request::*which, double now) {
    const bool talker = which == &Request::talker;
    for (Request& r : request_pool_.requests) {
      if (!(talker ? r.can_talk() : r.can_think()) || !request_pool_.grow(which, r, now)) continue;
      Sequence& sequence = r.*which;
      sequence.last_step = request_pool_.steps_built + 1;
      const SequenceSpec& sequence_spec = talker ? r.spec.talker : r.spec.thinker;
      const int index = sequence.filled++, generated = index - sequence_spec.prompt_rows,
                page = index / limits_.page_size;
      // The Thinker's first token came with its prefill.
      Row& row = add_row(step, r, sampling_row(r, which, talker ? generated : generated + 1));
      const float position = generated == 0 ? sequence_spec.first_position
                                            : sequence_spec.second_position + static_cast<float>(generated - 1);
      std::memcpy(&row.fields[kPosition], &position, sizeof position);
      row.fields[kIndex] = index;
      row.fields[kTableEntry] = r.slot * limits_.table_width + page;
      row.fields[kPage] = sequence.pages[page];
      if (talker) row.fields[kText] = text_for(r, generated);
      if (row.logits) row.fields[kText] = r.tokens.back();
      step.scored |= !talker && r.spec.scored;
    }
  }

  void advance(Sequence& sequence, const SequenceSpec& sequence_spec, PagePool& pool, const PrefillChunk& chunk) const {
    sequence.filled = chunk.start + chunk.rows;
    sequence.last_step = request_pool_.steps_built + 1;
    const int full = std::min<int>(sequence.filled / limits_.page_size, static_cast<int>(sequence_spec.keys.size()));
    for (int page = chunk.start / limits_.page_size; page < full; ++page)
      pool.publish(sequence.pages[page], sequence_spec.keys[page]);
  }

  RequestPool& request_pool_;
  const EngineLimits limits_;
};

}  // namespace omni
