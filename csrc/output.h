// What a request has produced and its reader has not yet taken.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

namespace omni {

enum class Ending { Stop, Length, AudioLength, SpeechCap, Cancelled, TimedOut, Failed };

// Seconds on the steady clock.
struct Timestamps {
  std::optional<double> admitted, encoded, first_token, last_token, first_frame, first_audio;
};

// How a request ended.
struct RequestSummary {
  Ending ending;
  std::optional<Ending> text_ending, speech_ending;  // of a request that ran to its end
  Timestamps timestamps;
  int cached_tokens;
  std::vector<int32_t> codes;
  double finished;
  double dry_seconds;  // for which a player that started on the first packet had nothing to play
};

// All that a request has produced since its reader last asked.
struct OutputBatch {
  std::vector<int32_t> tokens;
  std::vector<std::vector<int32_t>> scores;  // a Think result row for each token, if asked for
  bool awaits_choice = false;  // its logits are on the host
  bool text_ended = false;
  std::vector<std::vector<float>> packets;
  std::optional<Ending> speech_ending;    // with the last packet or after it, unless the summary comes first
  std::optional<RequestSummary> summary;  // in the last batch only
};

// The descriptor is readable while there are outputs, so a thread and an event loop can wait on it alike, and the
// step loop wakes them without the GIL.
class OutputQueue {
 public:
  OutputQueue() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  OutputQueue(const OutputQueue&) = delete;
  ~OutputQueue() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  template <class Change>
  void post(Change change) {
    std::lock_guard lock(mutex_);
    change(outputs_);
    if (!std::exchange(signalled_, true)) eventfd_write(descriptor_, 1);
  }

  OutputBatch take() {
    std::lock_guard lock(mutex_);
    eventfd_t ignored;
    if (std::exchange(signalled_, false)) eventfd_read(descriptor_, &ignored);
    return std::exchange(outputs_, {});
  }

 private:
  const int descriptor_;
  std::mutex mutex_;
  OutputBatch outputs_;
  bool signalled_ = false;
};

}  // namespace omni
