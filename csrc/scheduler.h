// Decides what runs next. It has no thread and reads no clock, so tests can drive it through simulated time.
//
// `choose` goes down four tiers, and takes the first that has work:
//   1. urgent: streams that would run dry if anything else went first
//   2. first packet: encoding, prefill, the first frame and its samples, for a request that is not yet heard
//   3. low buffer: streams with little audio in hand
//   4. spare time: text, long prompts and speech further ahead, in fixed shares, or in a crowd by turns
#pragma once

#include <map>
#include <tuple>

#include "batcher.h"
#include "results.h"
#include "waves.h"

namespace omni {

class Scheduler {
 public:
  explicit Scheduler(const EngineLimits& limits)
      : request_pool(limits), limits_(limits), batcher_(request_pool, limits) {}

  RequestPool request_pool;

  // The caller launches the step at once, or hands it to the host worker, and later collects it.
  std::optional<Step> schedule(double now) {
    request_pool.settle(now);
    const long preemptions = request_pool.preemptions;
    std::optional<Step> step = choose(now);
    if (!step) return request_pool.preemptions > preemptions ? schedule(now) : std::nullopt;
    step->began = now;
    if (step->on_host()) host_busy_since_ = now;
    backlog_until_ = std::max(backlog_until_, now) + cost(step->shape);
    return step;
  }

  // The worker has queued its work on the device. For an Encode step, the rows before `encoded_end` will be ready;
  // without a value, its request failed. Returns the step if it is still to be collected.
  std::optional<Step> host_done(Step step, std::optional<int> encoded_end) {
    host_busy_since_.reset();
    if (step.shape.kind == StepKind::Stage) {
      staged_ = std::move(step);
      return std::nullopt;
    }
    Request& r = *step.members.front();
    if (!encoded_end) abort(r, Ending::Failed);
    r.encoded_end = std::max(r.encoded_end, encoded_end.value_or(0));
    if (r.spec.encode_only && r.encoded_end >= r.spec.media_end) abort(r, Ending::Stop);
    return step;
  }

  // Steps are collected in the order that they reached the device.
  void collect(const Step& step, const StepShape& launched, const int32_t* results, double now) {
    const double took = now - std::max(step.began, last_collected_);
    Cost& known = costs_.try_emplace(cost_class(step.shape), Cost{took, took}).first->second;
    known = {std::min(took, 0.75 * known.low + 0.25 * took), std::max(took, 0.75 * known.high + 0.25 * took)};
    last_collected_ = now;
    backlog_until_ = std::min(backlog_until_, now + known.high);
    if (!step.on_host()) ++request_pool.steps_collected;
    take_results(step, launched, results, limits_, now);
  }

  void say(Request& r, const std::vector<int32_t>& tokens, bool close) {
    if (r.text_closed) return;
    r.text.insert(r.text.end(), tokens.begin(), tokens.end());
    r.text_closed = close;
    apply_speech_limits(r);
  }

  void steer(Request& r, Steering steering) {
    if (r.thinker.ended) return;
    if (!r.lapsed_at) throw std::logic_error("the request's steering has not lapsed");
    if (r.spec.logits) {
      r.tokens.back() = steering.choice.value();
      keep_token(r, nullptr);
    }
    r.spec.steering = std::move(steering);
    r.lapsed_at.reset();
  }

  bool any_lapsed_since(double time) const {
    return any([&](auto& r) { return r.awaits_steering() && *r.lapsed_at > time; });
  }

  void release(Request& r, double now) {
    if (std::exchange(r.spec.held, false) && r.timestamps.first_audio) r.playback.add(r.held_seconds, now);
  }

  void abort(Request& r, Ending ending) {
    if (!r.aborted) r.aborted = ending;
  }

  // Ends every request now, when no step will ever be collected.
  void abandon(double now) {
    staged_.reset();
    for (Request& r : request_pool.requests) {
      abort(r, Ending::Failed);
      r.in_flight = 0;
      r.staged = false;
    }
    request_pool.settle(now);
  }

 private:
  static constexpr double kSafety = 0.005;     // beyond the steps that a stream needs for its next packet
  static constexpr double kComfort = 0.4;      // audio in hand that counts as little
  static constexpr double kPatience = 0.5;     // the longest that tiers 2 and 3 may keep tier 4 out
  static constexpr double kHostGrace = 0.002;  // for which the device is kept clear for the worker's quick work
  static constexpr double kSteerGrace = 0.003;  // for which steered rows wait for one another's host
  static constexpr double kUnknownPrompt = 0.03, kUnknownStep = 0.003;

  // Seconds that a kind of step has taken lately. Deadlines go by the high guess, as too low a one costs a gap.
  struct Cost {
    double low, high;
  };
  enum class Need { AtOnce, Soon, Ahead };
  enum Share { kTextShare, kLongShare, kAheadShare, kShares };
  static constexpr double kWeights[kShares] = {8, 6, 2};

  static std::tuple<StepKind, int> cost_class(const StepShape& shape) {
    int size = 0;
    for (int rows = std::max(shape.thinker_rows, shape.talker_rows); rows > 0; rows /= 2) ++size;
    return {shape.kind == StepKind::Stage ? StepKind::Think : shape.kind, size};
  }

  double cost(const StepShape& shape, double Cost::*guess = &Cost::high) const {
    if (shape.kind == StepKind::Stage) return 0;
    auto known = costs_.find(cost_class(shape));
    if (known != costs_.end()) return known->second.*guess;
    return shape.prefills() ? kUnknownPrompt : kUnknownStep;
  }

  template <class Test>
  bool any(Test test) const {
    return std::any_of(request_pool.requests.begin(), request_pool.requests.end(), test);
  }

  // The host steers rows one by one. A pass of only such rows waits for the rest, or each would get its own.
  std::optional<Step> think(double now) {
    auto on_device = [](auto& r) { return r.lockstep() && !r.thinker.ended && r.tokens_on_their_way() > 0; };
    const bool more_soon = any(on_device) || any_lapsed_since(now - kSteerGrace);
    if (more_soon && !any([](auto& r) { return r.can_think() && !r.lockstep(); })) return std::nullopt;
    return batcher_.think(now);
  }

  // Packets start at one frame and double while they are no longer than the audio in hand.
  int frames_due(const Request& r, bool at_once, double now) const {
    int size = r.hurried() ? 1 : limits_.packet_frames;
    while (2 * size <= limits_.packet_frames && 2 * size * limits_.frame_seconds() <= r.audio_in_hand(now)) size *= 2;
    const int waiting = r.aborted || r.slot < 0 ? 0 : r.frames - r.vocoded;
    const bool no_more_soon =
        r.talker.ended || !r.running() || r.spec.held || (r.hurried() && r.thinker.ended && !r.has_text());
    if (at_once || no_more_soon) return std::min(waiting, limits_.packet_frames);
    return waiting >= size ? size : 0;
  }

  // The next step that some `needy` stream is waiting for. Others that are ready for it come along.
  template <class Test>
  std::optional<Step> serve(Test needy, Need need, double now) {
    const bool at_once = need == Need::AtOnce;
    auto due = [&](const Request& r) { return frames_due(r, at_once && needy(r), now); };
    std::optional<Step> step;
    if (any([&](auto& r) { return needy(r) && due(r) > 0; })) return batcher_.vocode(due);
    // A frame that is on its way will do for a first packet, and for a stream about to run dry.
    auto wants = [&](const Request& r) { return needy(r) && !(at_once && r.next_frame() > r.frames); };
    // Text first: a stream that waits for it would be left out of the others' frame, and need one of its own.
    auto starved = [&](auto& r) {
      return wants(r) && !r.talker.ended && !r.has_text() && r.can_think() && r.tokens_on_their_way() <= 0;
    };
    if (need != Need::Ahead && any(starved)) step = think(now);
    if (!step && any([&](auto& r) { return wants(r) && r.can_talk(); })) step = batcher_.talk(now);
    return step;
  }

  // The staged pass, or else the worker's next piece; not committed to.
  std::optional<Step> prompt_work(bool quick) const {
    if (host_busy_since_) return std::nullopt;
    if (!staged_) return batcher_.prompt_work(quick);
    // It holds the staging buffers, so any quick prompt makes it quick work too.
    if (quick != any([](auto& r) { return r.prefilling() && r.quick; })) return std::nullopt;
    Step pass;
    pass.shape = staged_->shape;
    pass.shape.kind = StepKind::Think;
    return pass;
  }

  std::optional<Step> start(Step work, double now) {
    if (work.on_host()) return batcher_.enlist(std::move(work));
    return batcher_.think(now, *std::exchange(staged_, std::nullopt));
  }

  // Seconds to take a stream from a token to a packet.
  double cycle(double Cost::*guess) const {
    return cost({StepKind::Think}, guess) + cost({StepKind::Talk}, guess) + cost({StepKind::Vocode}, guess);
  }

  // A stream that runs dry before this time cannot wait for `prompt_step`.
  double danger(const std::optional<Step>& prompt_step, double now) const {
    StepShape blocker = prompt_step ? prompt_step->shape : StepShape{};
    if (blocker.kind == StepKind::Stage) blocker.kind = StepKind::Think;
    return std::max(now, backlog_until_) + cost(blocker) + 1.5 * cycle(&Cost::high) + kSafety;
  }

  // Returning no step leaves the device free for work that is about to become ready.
  std::optional<Step> choose(double now) {
    const bool overdue = now - last_spare_time_ > kPatience;
    waves_.update(request_pool, now);
    std::optional<Step> quick = prompt_work(true);
    if (quick && waves_.gathers(*quick, now)) quick.reset();
    std::optional<Step> slow = quick && !overdue ? std::nullopt : prompt_work(false);
    if (slow) quick.reset();
    auto dry_before = [](double time) {
      return [time](const Request& r) { return r.hurried() && r.speaking() && r.playback.dry_at < time; };
    };
    // A device that is slower than speech misses deadlines whatever it does, and does best with full batches.
    const bool keeps_up = cycle(&Cost::low) < limits_.frame_seconds();
    std::optional<Step> step;

    // Tier 1: urgent.
    if (keeps_up) {
      auto urgent = dry_before(danger(quick ? quick : slow, now));
      if ((step = serve(urgent, Need::AtOnce, now))) return step;
      if (any([&](auto& r) { return urgent(r) && r.in_flight > 0 && !r.prefilling(); })) return std::nullopt;
    }

    // Tier 2: first packet.
    auto opening = [](const Request& r) { return r.opening(); };
    if ((step = serve(opening, Need::AtOnce, now))) return step;
    if (any([](auto& r) { return r.opening() && r.in_flight > 0; })) return std::nullopt;
    if (quick) return start(std::move(*quick), now);
    if (host_busy_since_ && now - *host_busy_since_ < kHostGrace) return std::nullopt;

    // Tier 3: low buffer. In a crowd, that is no reason for a Thinker pass.
    const Need need = waves_.turn() == Waves::Turn::Both ? Need::Soon : Need::Ahead;
    if (keeps_up && !overdue && (step = serve(dry_before(now + kComfort), need, now))) return step;

    // Tier 4: spare time.
    last_spare_time_ = now;
    return share_out(std::move(slow), now);
  }

  // Weighted fair queueing: the share that has had the least for its weight goes first.
  std::optional<Step> share_out(std::optional<Step> slow, double now) {
    std::array<Share, kShares> order = {kTextShare, kLongShare, kAheadShare};
    std::stable_sort(order.begin(), order.end(), [&](Share a, Share b) { return served_[a] < served_[b]; });
    // No deadline protects text that does not go straight to the Talker, so that keeps its share in the Talker's turn.
    auto unprotected = [](const Request& r) {
      return r.hurried() && r.can_think() && (!r.speaking() || r.spec.feed == TextFeed::Host);
    };
    const bool text_waits = waves_.turn() == Waves::Turn::Speech && !any(unprotected);
    auto speak_ahead = [&] { return serve([](auto& r) { return r.speaking(); }, Need::Ahead, now); };
    for (Share share : order) {
      std::optional<Step> step;
      if (share == kTextShare && text_waits) step = speak_ahead();
      if (share == kTextShare && !step) step = think(now);
      if (share == kLongShare && slow) step = start(std::move(*slow), now);
      if (share == kAheadShare && waves_.turn() == Waves::Turn::Text) step = think(now);
      if (share == kAheadShare && !step) step = speak_ahead();
      if (!step) continue;
      // A share that had nothing to do saves up no credit.
      const double level = served_[share];
      for (double& served : served_) served = std::max(served, level) - level;
      served_[share] = cost(step->shape) / kWeights[share];
      return step;
    }
    return std::nullopt;
  }

  const EngineLimits limits_;
  Batcher batcher_;
  Waves waves_;
  std::optional<Step> staged_;
  std::optional<double> host_busy_since_;
  std::map<std::tuple<StepKind, int>, Cost> costs_;
  std::array<double, kShares> served_{};
  double backlog_until_ = 0, last_collected_ = 0, last_spare_time_ = 0;
};

}  // namespace omni
