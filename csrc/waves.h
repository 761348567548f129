// Keeps a crowd of speaking requests in step.
//
// A Thinker pass over 20 rows already reads most of the experts, so one over 64 costs little more. Left alone,
// requests drift apart, and a quarter of them want text at any time. So a crowd alternates: the Talker runs until most
// requests want text, and then the Thinker runs until those have all of theirs. Deadlines still come first.
#pragma once

#include "request_pool.h"

namespace omni {

class Waves {
 public:
  enum class Turn { Both, Text, Speech };

  Turn turn() const { return turn_; }

  void update(const RequestPool& pool, double now) {
    // Offline work is a crowd only while no hurried request would have to wait for its turns.
    const bool live = pool.count([](auto& r) { return r.hurried(); }) > 0;
    auto speaks = [&](const Request& r) { return r.hurried() == live && r.running() && r.speaking(); };
    auto wanting_text = [&](double admitted_by) {
      return pool.count([&](auto& r) { return speaks(r) && r.can_think() && *r.timestamps.admitted <= admitted_by; });
    };
    const int speakers = pool.count(speaks);
    if (!in_text_ && 4 * wanting_text(now) >= 3 * speakers) {
      in_text_ = true;
      text_began_ = now;
    }
    // Neither newcomers nor a few long replies prolong it.
    if (16 * wanting_text(text_began_) <= speakers) in_text_ = false;
    turn_ = in_text_ ? Turn::Text : Turn::Speech;
    if (speakers < kCrowd) turn_ = Turn::Both;
  }

  // In the Talker's turn a prefill would be a pass of its own, so it waits a little for more prompts to share it.
  bool gathers(const Step& work, double now) const {
    if (turn_ != Turn::Speech || work.shape.kind != StepKind::Stage || work.members.size() == kMaxChunks) return false;
    auto is_new = [&](const Request* r) { return now - *r->timestamps.admitted < kGatherSeconds; };
    return std::all_of(work.members.begin(), work.members.end(), is_new);
  }

 private:
  static constexpr int kCrowd = 48;  // with fewer, the device has time to spare, and first audio matters more
  static constexpr double kGatherSeconds = 0.2;

  Turn turn_ = Turn::Both;
  bool in_text_ = false;
  double text_began_ = 0;
};

}  // namespace omni
