// One request: what was asked, and how far each stage has come.
#pragma once

#include <algorithm>
#include <memory>

#include "output.h"
#include "page_pool.h"
#include "playback.h"

namespace omni {

// How far a held request runs: enough to play from while the rest catches up.
constexpr int kHeldTokens = 32, kHeldFrames = 4;

// Who is waiting for a request, which decides how it is scheduled.
enum class Priority {
  Realtime,     // a listener plays it as it comes: its first packet is hurried, and the later ones have deadlines
  Interactive,  // a caller waits for the whole of it: its first packet is hurried, and the later ones are full
  Offline,      // nobody listens: all its packets are full, its prompt waits like a long one, and it gives way
};

// What the Thinker or the Talker is asked for. The Talker's tokens are frames.
struct SequenceSpec {
  int prompt_rows = 0;  // 0 if the request does not use this model
  std::vector<PageKey> keys;
  float first_position = 0;   // of the first row after the prompt
  float second_position = 0;  // each later row adds one
  int min_tokens = 0;         // before an end id is allowed
  int max_tokens = 0;         // 0 only fills the cache
};

enum class TextFeed {
  Through,       // the Talker speaks the Thinker's tokens as they come
  ThroughShort,  // likewise, but not the token that reaches the limit, as in transformers
  Host,          // it speaks what `say` brings
};

// How the host steers a request's text. Each one lapses, and the Thinker then draws nothing until the next has come.
struct Steering {
  std::vector<int32_t> mask;     // a bit for each id that may be drawn; empty allows all
  std::optional<int32_t> until;  // it lapses once this token is drawn; without one, after a single token
  std::optional<int32_t> choice;  // the host's token, in place of the draw at which the last one lapsed
};

// What `submit` is asked for. Python builds it, and it names no tensor: the core sees only counts, ids and keys.
struct RequestSpec {
  uint64_t id = 0;
  uint64_t seed = 0;
  SequenceSpec thinker, talker;
  int media_begin = 0, media_end = 0;  // the prompt rows between which encoders are needed
  std::vector<int32_t> end_tokens;
  TextFeed feed = TextFeed::Through;
  int through_tokens = std::numeric_limits<int>::max();  // a text that runs on past this many is fed by the host
  std::optional<int32_t> through_until;                  // and so is a text from this token on
  std::optional<Steering> steering;                      // the one in force; `steer` brings the next
  // Pinned memory that gets each draw's logits. The draw is then held back, for the next Steering's `choice`.
  uintptr_t logits = 0;
  Priority priority = Priority::Realtime;
  bool scored = false;       // report log-probabilities
  bool capped = true;        // speech is cut off at a length tied to the text's
  bool held = false;         // it runs only a little ahead, and its player starts at `release`
  bool encode_only = false;  // it is over once its media are encoded
  double timeout = kNever;
};

// One model's progress through a request. Rows count as filled once their step is launched: later steps run after it.
struct Sequence {
  std::vector<int> pages;
  int filled = 0;
  int prefill_end = 0;  // after a preemption, the generated rows are prefilled too
  long last_step = 0;   // the number of the latest step that uses its pages
  bool opened = false;  // its part of the slot is set up
  std::optional<Ending> ended;

  int unfilled() const { return std::max(0, prefill_end - filled); }
  bool prefilling() const { return unfilled() > 0; }
};

// A request inside the core, from `submit` until its summary is posted.
struct Request {
  // A request that is Loading waits for pages from the host. One that is Yielding gives up its slot as well as its
  // pages.
  enum class State { Waiting, Loading, Running, Preempting, Yielding };

  RequestSpec spec;
  std::shared_ptr<OutputQueue> output;
  double arrival = 0;
  State state = State::Waiting;
  int slot = -1;        // kept through a preemption, and with it the vocoder's state and the penalties
  int in_flight = 0;    // steps planned and not yet collected
  bool staged = false;  // its pages are named in a prefill that is not launched yet
  std::optional<Ending> aborted;
  Timestamps timestamps;

  Sequence thinker, talker;
  int cached_tokens = 0;
  int encoded_end = 0;     // prompt rows before this need no more encoding
  bool quick = false;      // its prefill counts as work toward a first packet
  double prefill_due = 0;  // prompts are served in order of this

  std::optional<double> lapsed_at;  // set while it waits for its next Steering
  int stale_tokens = 0;             // on their way from steps that were launched ahead of a lapse

  std::vector<int32_t> tokens;
  std::vector<int32_t> text;  // for the Talker
  bool text_closed = false;
  std::vector<int32_t> codes;
  int frames = 0, vocoded = 0, packets = 0;
  int delivered = 0;  // frames whose samples are posted
  bool speech_end_posted = false;
  PlaybackClock playback;
  double held_seconds = 0;  // of the packets made while it was held

  bool hurried() const { return spec.priority <= Priority::Interactive; }
  // Lower goes first. Filling the cache is done for a reply that someone is about to wait for.
  int rank() const {
    if (hurried()) return 0;
    return spec.thinker.prompt_rows > 0 && spec.thinker.max_tokens == 0 ? 1 : 2;
  }
  bool leaving() const { return aborted || state == State::Preempting || state == State::Yielding; }
  bool running() const { return state == State::Running && !aborted; }
  bool prefilling() const { return running() && (thinker.prefilling() || talker.prefilling()); }
  bool speaking() const { return !aborted && (!talker.ended || vocoded < frames); }
  int next_frame() const { return talker.filled - spec.talker.prompt_rows; }

  int drawn() const { return thinker.filled - spec.thinker.prompt_rows + 1; }  // tokens on their way included
  int tokens_on_their_way() const { return drawn() - static_cast<int>(tokens.size()); }
  bool lockstep() const { return spec.steering && !spec.steering->until; }
  bool awaits_steering() const { return lapsed_at && !thinker.ended; }
  bool awaits_choice() const { return spec.logits && awaits_steering(); }

  bool can_think() const {
    if (awaits_steering() || (lockstep() && tokens_on_their_way() > 0)) return false;
    return running() && !thinker.ended && !thinker.prefilling() && drawn() < spec.thinker.max_tokens &&
           !(spec.held && drawn() >= kHeldTokens);
  }

  bool has_text() const { return next_frame() < static_cast<int>(text.size()) || text_closed; }

  bool can_talk() const {
    return running() && !talker.ended && !talker.prefilling() && has_text() && next_frame() < spec.talker.max_tokens &&
           !(spec.held && next_frame() >= kHeldFrames);
  }

  // Of a request that is over.
  Ending ending() const {
    if (aborted) return *aborted;
    return *talker.ended != Ending::Stop ? *talker.ended : *thinker.ended;
  }

  // Its prompt is in, and its listener has heard nothing yet.
  bool opening() const { return hurried() && running() && speaking() && !prefilling() && !timestamps.first_audio; }

  // Packets that nobody plays yet have no deadline, so their request is never short of audio.
  double audio_in_hand(double now) const {
    if (!timestamps.first_audio) return 0;
    return playback.started() ? playback.in_hand(now) : kNever;
  }
};

}  // namespace omni
