// A model of a listener's player. The scheduler takes deadlines from it, and Python its gaps and positions.
#pragma once

#include <algorithm>
#include <limits>

namespace omni {

constexpr double kNever = std::numeric_limits<double>::infinity();

// The player starts on the first packet, plays without a break while it has audio, and waits when it has none.
struct PlaybackClock {
  double dry_at = kNever;  // when it runs out; never, until it has started
  double received = 0;     // seconds of audio
  double gaps = 0;         // seconds for which it had nothing to play

  bool started() const { return dry_at != kNever; }

  void add(double seconds, double now) {
    if (!started()) dry_at = now;
    gaps += std::max(0.0, now - dry_at);
    dry_at = std::max(dry_at, now) + seconds;
    received += seconds;
  }

  double in_hand(double now) const { return started() ? std::max(0.0, dry_at - now) : 0.0; }
  double played(double now) const { return received - in_hand(now); }
};

}  // namespace omni
