// Collects a finished step's results into its requests, and posts them to their readers.
#pragma once

#include "step.h"

namespace omni {

// English takes three or four frames a token, and dense Chinese up to 15. A Talker that is still going after this
// many, or after the checkpoint's own limit, has lost its way.
constexpr long kCapBaseFrames = 40, kCapFramesPerToken = 25, kCapMostFrames = 4096;

inline void apply_speech_limits(Request& r) {
  if (r.talker.ended || r.spec.talker.max_tokens == 0) return;
  const long cap = std::min(kCapBaseFrames + kCapFramesPerToken * static_cast<long>(r.text.size()), kCapMostFrames);
  if (r.text_closed && r.text.empty()) {
    r.talker.ended = Ending::Stop;
  } else if (r.frames >= r.spec.talker.max_tokens) {
    r.talker.ended = Ending::AudioLength;
  } else if (r.spec.capped && r.text_closed && r.frames >= std::max<long>(cap, r.spec.talker.min_tokens)) {
    r.talker.ended = Ending::SpeechCap;
  }
}

inline void end_text(Request& r, Ending ending) {
  if (r.thinker.ended) return;
  r.thinker.ended = ending;
  r.text_closed |= r.spec.feed != TextFeed::Host;
  apply_speech_limits(r);
  r.output->post([](OutputBatch& outputs) { outputs.text_ended = true; });
}

// Steps that were launched ahead have drawn with the wrong Steering. Their tokens are dropped, and the last good one is
// prefilled, as after a preemption, which also sets the slot up again without them.
inline void lapse(Request& r, double now) {
  r.lapsed_at = now;
  r.stale_tokens = r.tokens_on_their_way();
  if (r.stale_tokens == 0) return;
  r.thinker.filled -= r.stale_tokens;
  r.thinker.prefill_end = r.thinker.filled + 1;
  r.thinker.opened = false;
  r.quick = r.hurried();
}

// The last of `tokens` is final: it goes to the reader and the Talker. `scores` is its result row, if that is wanted.
inline void keep_token(Request& r, const int32_t* scores) {
  const int32_t token = r.tokens.back();
  const auto& ends = r.spec.end_tokens;
  const bool stops = std::find(ends.begin(), ends.end(), token) != ends.end();
  const bool last = static_cast<int>(r.tokens.size()) == r.spec.thinker.max_tokens;
  const bool hands_over = static_cast<int>(r.tokens.size()) > r.spec.through_tokens || token == r.spec.through_until;
  if (hands_over && !stops) r.spec.feed = TextFeed::Host;
  const bool withheld = r.spec.feed == TextFeed::ThroughShort && last && !r.text.empty();
  if (r.spec.feed != TextFeed::Host && !stops && !withheld) r.text.push_back(token);
  r.output->post([&](OutputBatch& outputs) {
    outputs.tokens.push_back(token);
    if (scores) outputs.scores.emplace_back(scores, scores + kThinkWords);
  });
  if (stops || last) end_text(r, stops ? Ending::Stop : Ending::Length);
}

inline void take_token(Request& r, const int32_t* result, double now) {
  if (r.thinker.ended) return;  // a step that was launched ahead
  if (r.stale_tokens > 0) {
    --r.stale_tokens;
    return;
  }
  const int32_t token = result[0];
  r.tokens.push_back(token);
  r.timestamps.last_token = now;
  if (!r.timestamps.first_token) r.timestamps.first_token = now;
  if (r.spec.logits) {
    r.output->post([](OutputBatch& outputs) { outputs.awaits_choice = true; });
  } else {
    keep_token(r, r.spec.scored ? result : nullptr);
  }
  if (!r.thinker.ended && r.spec.steering && r.spec.steering->until.value_or(token) == token) lapse(r, now);
}

inline void take_frame(Request& r, const int32_t* codes, const EngineLimits& limits, double now) {
  if (r.talker.ended) return;
  if (codes[0] == limits.codec_end) {
    r.talker.ended = Ending::Stop;
    return;
  }
  r.codes.insert(r.codes.end(), codes, codes + limits.codebooks);
  ++r.frames;
  if (!r.timestamps.first_frame) r.timestamps.first_frame = now;
  apply_speech_limits(r);
}

inline void take_packet(Request& r, const Row& row, const int32_t* result, const EngineLimits& limits, double now) {
  // A request that has changed slots is vocoded again from its start, to rebuild Code2Wav's state.
  const long unwanted = std::max<long>(limits.trimmed_samples, static_cast<long>(r.delivered) * limits.frame_samples);
  r.delivered = std::max(r.delivered, row.fields[kIndex] + row.fields[kCount]);
  const int length = row.fields[kCount] * limits.frame_samples;
  const long before = static_cast<long>(row.fields[kIndex]) * limits.frame_samples;
  const int skipped = static_cast<int>(std::clamp<long>(unwanted - before, 0, length));
  if (skipped == length) return;
  std::vector<float> samples(length - skipped);
  std::memcpy(samples.data(), result + skipped, samples.size() * sizeof(float));
  const double seconds = static_cast<double>(samples.size()) / limits.sample_rate;
  if (r.spec.held) {
    r.held_seconds += seconds;
  } else if (r.spec.priority != Priority::Interactive) {
    r.playback.add(seconds, now);
  }
  if (!r.timestamps.first_audio) r.timestamps.first_audio = now;
  r.output->post([&](OutputBatch& outputs) { outputs.packets.push_back(std::move(samples)); });
}

// `shape` is that of the captured step that ran.
inline void take_results(const Step& step, const StepShape& shape, const int32_t* results, const EngineLimits& limits,
                         double now) {
  const int stride = result_stride(shape, limits);
  for (size_t i = 0; i < step.first_samples.size(); ++i) {
    if (step.first_samples[i].request) take_token(*step.first_samples[i].request, results + i * stride, now);
  }
  for (size_t i = 0; i < step.rows.size(); ++i) {
    Request& r = *step.rows[i].request;
    const int32_t* result = results + (first_result(shape) + i) * stride;
    if (shape.kind == StepKind::Think) take_token(r, result, now);
    if (shape.kind == StepKind::Talk) take_frame(r, result, limits, now);
    if (shape.kind == StepKind::Vocode) take_packet(r, step.rows[i], result, limits, now);
  }
  for (Request* r : step.members) {
    if (shape.kind == StepKind::Encode && !r->timestamps.first_token) r->timestamps.encoded = now;
    // A request that only fills the cache is over when its prompt is in.
    if (r->spec.thinker.prompt_rows > 0 && r->spec.thinker.max_tokens == 0 && r->running() && !r->prefilling()) {
      r->talker.ended = Ending::Stop;
      end_text(*r, Ending::Length);
    }
    if (r->spec.talker.prompt_rows > 0 && r->talker.ended && r->delivered == r->frames &&
        !std::exchange(r->speech_end_posted, true)) {
      r->output->post([&](OutputBatch& outputs) { outputs.speech_ending = r->talker.ended; });
    }
    --r->in_flight;
  }
}

}  // namespace omni
