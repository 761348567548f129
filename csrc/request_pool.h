// Every live request, and the slots and KV cache pages that they hold: admission, preemption and release.
#pragma once

#include <list>
#include <stdexcept>

#include "step.h"

namespace omni {

// What `Omni.health()` returns.
struct EngineStats {
  int running = 0, waiting = 0, preempted = 0, free_slots = 0;
  int thinker_pages_held = 0, thinker_pages_cached = 0, talker_pages_held = 0, talker_pages_cached = 0;
  long preemptions = 0;
};

// A slot is a row of each per-request table on the device. However a request ends, it leaves by `settle`.
class RequestPool {
 public:
  explicit RequestPool(const EngineLimits& limits)
      : thinker_pool(limits.thinker_pages), talker_pool(limits.talker_pages), limits_(limits) {
    for (int slot = limits.slots; slot-- > 0;) free_slots_.push_back(slot);
  }

  std::list<Request> requests;  // in order of arrival
  PagePool thinker_pool, talker_pool;
  std::vector<uint64_t> departed;  // for the host worker to forget

  // False if the queue is full.
  bool add(RequestSpec spec, std::shared_ptr<OutputQueue> output, double now) {
    auto fits = [&](const SequenceSpec& sequence_spec, const PagePool& pool, int undrawn_rows) {
      int pages = pages_for(sequence_spec.prompt_rows + std::max(0, sequence_spec.max_tokens - undrawn_rows));
      return pages <= std::min(pool.usable(), limits_.table_width);
    };
    // So that a request alone can always finish.
    if (!fits(spec.thinker, thinker_pool, 1) || !fits(spec.talker, talker_pool, 0)) {
      throw std::invalid_argument("the request cannot fit the cache");
    }
    if (static_cast<int>(requests.size()) >= limits_.slots + limits_.waiting) return false;
    Request& request = requests.emplace_back();
    if (spec.thinker.prompt_rows == 0) request.thinker.ended = Ending::Stop;
    if (spec.talker.prompt_rows == 0) request.talker.ended = Ending::Stop;
    request.spec = std::move(spec);
    request.output = std::move(output);
    request.arrival = now;
    worth_admitting_ = true;
    return true;
  }

  Request* find(uint64_t id) {
    auto found = std::find_if(requests.begin(), requests.end(), [&](const Request& r) { return r.spec.id == id; });
    return found == requests.end() ? nullptr : &*found;
  }

  // Takes back what is no longer used, sees finished requests out, and lets waiting ones in.
  void settle(double now) {
    for (auto request = requests.begin(); request != requests.end();) {
      if (!request->aborted && now - request->arrival > request->spec.timeout) request->aborted = Ending::TimedOut;
      request = reclaim(*request, now) ? requests.erase(request) : std::next(request);
    }
    if (!std::exchange(worth_admitting_, false)) return;
    // Strictly in order, so that a large request is not passed for ever. Preempted ones arrived first.
    for (Request& request : requests) {
      if (request.state != Request::State::Waiting || (request.thinker.ended && request.talker.ended)) continue;
      if (!admit(request, now)) break;
    }
  }

  // Makes sure of a page for the sequence's next row. If there is none, the row must wait for a preemption: the
  // request with the most audio in hand gives up its pages, and later computes them again.
  bool grow(Sequence Request::*which, Request& request, double now) {
    Sequence& sequence = request.*which;
    PagePool& pool = which == &Request::thinker ? thinker_pool : talker_pool;
    if (pages_for(sequence.filled + 1) <= static_cast<int>(sequence.pages.size())) return true;
    if (pool.available() > 0) {
      sequence.pages.push_back(pool.take());
      return true;
    }
    Request* richest = nullptr;
    for (Request& other : requests) {
      if ((other.*which).pages.empty()) continue;
      if (!other.running()) return false;  // its pages are on their way back
      if (!richest || other.audio_in_hand(now) >= richest->audio_in_hand(now)) richest = &other;
    }
    richest->state = Request::State::Preempting;
    ++preemptions_;
    return false;
  }

  EngineStats stats() const {
    EngineStats stats;
    for (const Request& r : requests) {
      if (r.state == Request::State::Running) {
        ++stats.running;
      } else {
        ++(r.slot < 0 ? stats.waiting : stats.preempted);
      }
    }
    stats.free_slots = static_cast<int>(free_slots_.size());
    stats.thinker_pages_held = thinker_pool.usable() - thinker_pool.available();
    stats.talker_pages_held = talker_pool.usable() - talker_pool.available();
    stats.thinker_pages_cached = thinker_pool.idle();
    stats.talker_pages_cached = talker_pool.idle();
    stats.preemptions = preemptions_;
    return stats;
  }

 private:
  // A prompt may pass one that came this much earlier for each row that it is shorter.
  static constexpr double kSecondsPerRow = 50e-6;

  int pages_for(int rows) const { return (rows + limits_.page_size - 1) / limits_.page_size; }

  void release(Sequence& sequence, PagePool& pool) {
    worth_admitting_ |= !sequence.pages.empty();
    pool.release(sequence.pages);
    sequence.filled = sequence.prefill_end = 0;
  }

  // True if the request is over. Pages may go while launched steps still use them: their next user runs later.
  bool reclaim(Request& r, double now) {
    if (r.staged) return false;
    const bool over = r.in_flight == 0 && (r.aborted || (r.thinker.ended && !r.speaking()));
    const bool all = over || (r.in_flight == 0 && r.state == Request::State::Preempting);
    if (all || r.talker.ended) release(r.talker, talker_pool);
    // The Talker's prefill reads media rows from the Thinker's pages.
    if (all || (r.thinker.ended && !r.talker.prefilling())) release(r.thinker, thinker_pool);
    if (all) r.state = Request::State::Waiting;
    if (!over) return false;
    if (r.slot >= 0) free_slots_.push_back(r.slot);
    worth_admitting_ = true;
    departed.push_back(r.spec.id);
    r.output->post([&](OutputBatch& outputs) {
      outputs.summary = RequestSummary{r.ending(), r.thinker.ended, r.talker.ended, r.timestamps, r.cached_tokens,
                                       std::move(r.codes), now, r.playback.gaps};
    });
    return true;
  }

  bool admit(Request& r, double now) {
    if (r.slot < 0 && free_slots_.empty()) return false;
    const int generated = r.thinker.ended ? 0 : static_cast<int>(r.tokens.size());
    struct Claim {
      Sequence& sequence;
      PagePool& pool;
      const SequenceSpec& sequence_spec;
      int rows;
      std::vector<int> found = {};
    } claims[] = {
        {r.thinker, thinker_pool, r.spec.thinker, r.spec.thinker.prompt_rows + generated},
        {r.talker, talker_pool, r.spec.talker, r.talker.ended ? 0 : r.spec.talker.prompt_rows + r.frames},
    };
    for (Claim& claim : claims) {
      if (claim.rows == 0) continue;
      // At least one row is always computed: the Thinker samples from it, and its pass sets up the slot.
      claim.found = claim.pool.find(claim.sequence_spec.keys, (claim.rows - 1) / limits_.page_size);
      // Leave a page for each holder, this one too, so that letting it in does not preempt another at once.
      const auto which = &claim.pool == &thinker_pool ? &Request::thinker : &Request::talker;
      const int holders = static_cast<int>(
          std::count_if(requests.begin(), requests.end(), [&](auto& other) { return !(other.*which).pages.empty(); }));
      const int headroom = holders > 0 ? holders + 1 : 0;
      if (claim.pool.cost(claim.found, pages_for(claim.rows)) + headroom > claim.pool.available()) return false;
    }
    for (Claim& claim : claims) {
      for (int page : claim.found) claim.pool.share(page);
      claim.sequence.filled = static_cast<int>(claim.found.size()) * limits_.page_size;
      claim.sequence.prefill_end = claim.rows;
      claim.sequence.pages = std::move(claim.found);
      while (static_cast<int>(claim.sequence.pages.size()) < pages_for(claim.rows)) {
        claim.sequence.pages.push_back(claim.pool.take());
      }
    }
    if (r.slot < 0) {
      r.slot = free_slots_.back();
      free_slots_.pop_back();
      r.cached_tokens = r.thinker.filled;
      r.timestamps.admitted = now;
    }
    const int to_compute = r.thinker.unfilled();
    r.encoded_end = std::max(r.thinker.filled, r.spec.media_begin);
    r.quick = r.spec.priority != Priority::Background && to_compute <= 2 * limits_.shared_chunk;
    r.prefill_due = r.arrival + kSecondsPerRow * to_compute;
    r.state = Request::State::Running;
    return true;
  }

  const EngineLimits limits_;
  std::vector<int> free_slots_;
  bool worth_admitting_ = false;
  long preemptions_ = 0;
};

}  // namespace omni
