// Every live request, and the slots and KV cache pages that they hold: admission, preemption and release.
#pragma once

#include <list>
#include <stdexcept>

#include "page_copier.h"
#include "step.h"

namespace omni {

// What `Omni.health()` returns.
struct EngineStats {
  int running = 0, waiting = 0, preempted = 0, free_slots = 0;
  int thinker_pages_held = 0, thinker_pages_cached = 0, talker_pages_held = 0, talker_pages_cached = 0;
  int host_pages = 0, host_pages_cached = 0;  // the Thinker's; the Talker has as many
  long preemptions = 0;
  long device_hit_tokens = 0, host_hit_tokens = 0;  // prompt tokens found in each tier of the prefix cache
};

// A slot is a row of each per-request table on the device. However a request ends, it leaves by `settle`.
class RequestPool {
 public:
  explicit RequestPool(const EngineLimits& limits)
      : thinker_cache(limits.thinker_pages), talker_cache(limits.talker_pages), limits_(limits) {
    for (int slot = limits.slots; slot-- > 0;) free_slots_.push_back(slot);
  }

  std::list<Request> requests;  // in order of arrival
  TieredCache thinker_cache, talker_cache;
  std::vector<uint64_t> departed;             // for the host worker to forget
  long steps_built = 0, steps_collected = 0;  // those that use pages, which the device runs in order
  long preemptions = 0;

  // False if the queue is full. Each rank has a queue of its own.
  bool add(RequestSpec spec, std::shared_ptr<OutputQueue> output, double now) {
    auto fits = [&](const SequenceSpec& sequence_spec, const PagePool& pool, int undrawn_rows) {
      int pages = pages_for(sequence_spec.prompt_rows + std::max(0, sequence_spec.max_tokens - undrawn_rows));
      return pages <= std::min(pool.usable(), limits_.table_width);
    };
    // So that a request alone can always finish.
    if (!fits(spec.thinker, thinker_cache.device, 1) || !fits(spec.talker, talker_cache.device, 0)) {
      throw std::invalid_argument("the request cannot fit the cache");
    }
    Request request;
    if (spec.thinker.prompt_rows == 0) request.thinker.ended = Ending::Stop;
    if (spec.talker.prompt_rows == 0) request.talker.ended = Ending::Stop;
    request.spec = std::move(spec);
    request.output = std::move(output);
    request.arrival = now;
    if (count([&](auto& r) { return r.rank() == request.rank(); }) >= limits_.slots + limits_.waiting) return false;
    requests.push_back(std::move(request));
    worth_admitting_ = true;
    return true;
  }

  Request* find(uint64_t id) {
    auto found = std::find_if(requests.begin(), requests.end(), [&](const Request& r) { return r.spec.id == id; });
    return found == requests.end() ? nullptr : &*found;
  }

  template <class Test>
  int count(Test test) const {
    return static_cast<int>(std::count_if(requests.begin(), requests.end(), test));
  }

  // Takes back what is no longer used, sees finished requests out, and lets waiting ones in.
  void settle(double now) {
    for (auto request = requests.begin(); request != requests.end();) {
      if (!request->aborted && now - request->arrival > request->spec.timeout) request->aborted = Ending::TimedOut;
      worth_admitting_ |= request->spec.logits != 0;  // its host's answer, or the lack of one, changes who may come in
      request = reclaim(*request, now) ? requests.erase(request) : std::next(request);
    }
    if (!std::exchange(worth_admitting_, false)) return;
    const long before = preemptions;
    admit_waiting(now);
    if (preemptions > before) settle(now);  // those that make way may have nothing on the device
  }

  // Makes sure of a page for the sequence's next row. If there is none, the row must wait for a preemption: of the
  // last rank, the request with the most audio in hand gives up its pages, and later gets or computes them again.
  bool grow(Sequence Request::*which, Request& request, double now) {
    Sequence& sequence = request.*which;
    TieredCache& cache = which == &Request::thinker ? thinker_cache : talker_cache;
    if (pages_for(sequence.filled + 1) <= static_cast<int>(sequence.pages.size())) return true;
    if (cache.device.available() > 0) {
      sequence.pages.push_back(cache.device.take());
      return true;
    }
    if (cache.copying()) return false;  // pages are on their way back
    auto dispensable = [&](const Request& r) { return std::pair(r.rank(), r.audio_in_hand(now)); };
    Request* victim = nullptr;
    for (Request& other : requests) {
      if ((other.*which).pages.empty()) continue;
      if (other.leaving() || (other.*which).ended) return false;  // likewise
      if (!victim || dispensable(other) >= dispensable(*victim)) victim = &other;
    }
    victim->state = Request::State::Preempting;
    ++preemptions;
    return false;
  }

  // The next pages to copy between the tiers. Loads come first, as a request waits for them.
  std::optional<Transfer> next_transfer() const {
    for (Direction direction : {Direction::Load, Direction::Save}) {
      for (const TieredCache* cache : {&thinker_cache, &talker_cache}) {
        std::vector<PagePair> pairs = cache->next(direction, kTransferPages);
        if (!pairs.empty()) return Transfer{cache == &talker_cache, direction, std::move(pairs)};
      }
    }
    return std::nullopt;
  }

  void landed(const Transfer& transfer) {
    (transfer.talker ? talker_cache : thinker_cache).landed(transfer.direction, transfer.pairs.size());
    for (Request& r : requests) {
      if (r.state == Request::State::Loading && !awaits_pages(r)) r.state = Request::State::Running;
    }
    worth_admitting_ = true;
  }

  bool copying() const { return thinker_cache.copying() || talker_cache.copying(); }

  EngineStats stats() const {
    EngineStats stats;
    for (const Request& r : requests) {
      if (r.state == Request::State::Running || r.state == Request::State::Loading) {
        ++stats.running;
      } else {
        ++(r.timestamps.admitted ? stats.preempted : stats.waiting);
      }
    }
    stats.free_slots = static_cast<int>(free_slots_.size());
    stats.thinker_pages_held = thinker_cache.held();
    stats.talker_pages_held = talker_cache.held();
    stats.thinker_pages_cached = thinker_cache.cached();
    stats.talker_pages_cached = talker_cache.cached();
    stats.host_pages = thinker_cache.host.usable();
    stats.host_pages_cached = stats.host_pages - thinker_cache.host.free();
    stats.preemptions = preemptions;
    stats.device_hit_tokens = device_hit_tokens_;
    stats.host_hit_tokens = host_hit_tokens_;
    return stats;
  }

 private:
  // A prompt may pass one that came this much earlier for each row that it is shorter.
  static constexpr double kSecondsPerRow = 50e-6;
  // Few, since a step's plan and results, and any load, may have to wait for the copy engine to finish them.
  static constexpr int kTransferPages = 8;
  // For which a request that waits for its host's choice may keep others out.
  static constexpr double kChoicePatience = 0.05;

  int pages_for(int rows) const { return (rows + limits_.page_size - 1) / limits_.page_size; }

  bool awaits_pages(const Request& r) const {
    return thinker_cache.any_arriving(r.thinker.pages) || talker_cache.any_arriving(r.talker.pages);
  }

  void release(Sequence& sequence, TieredCache& cache) {
    worth_admitting_ |= !sequence.pages.empty();
    cache.release(sequence.pages);
    sequence.filled = sequence.prefill_end = 0;
  }

  // True if the request is over. No page goes while a launched step uses it: see tiered_cache.h.
  bool reclaim(Request& r, double now) {
    if (r.staged) return false;
    const bool over = r.in_flight == 0 && (r.aborted || (r.thinker.ended && !r.speaking()));
    const bool all = over || (r.in_flight == 0 && r.leaving());
    auto done_with = [&](const Sequence& sequence) { return sequence.ended && sequence.last_step <= steps_collected; };
    if (all || done_with(r.talker)) release(r.talker, talker_cache);
    // The Talker's prefill reads media rows from the Thinker's pages.
    if (all || (done_with(r.thinker) && !r.talker.prefilling())) release(r.thinker, thinker_cache);
    if (all && !over && r.state == Request::State::Yielding) give_up_slot(r);
    if (all) r.state = Request::State::Waiting;
    if (!over) return false;
    if (r.slot >= 0) free_slots_.push_back(r.slot);
    worth_admitting_ = true;
    departed.push_back(r.spec.id);
    r.output->post([&](OutputBatch& outputs) {
      outputs.summary =
          RequestSummary{r.ending(), r.thinker.ended, r.talker.ended, r.timestamps, r.cached_tokens, std::move(r.codes),
                         now,        r.playback.gaps};
    });
    return true;
  }

  // The next slot is set up afresh from its tokens and codes.
  void give_up_slot(Request& r) {
    free_slots_.push_back(std::exchange(r.slot, -1));
    worth_admitting_ = true;
    r.thinker.opened = r.talker.opened = false;
    if (r.speaking()) r.vocoded = r.packets = 0;
  }

  // Strictly by rank and then arrival, so that a large request is not passed for ever. For each hurried request that is
  // left waiting, one that is not hurried makes way.
  void admit_waiting(double now) {
    std::vector<Request*> queue;
    for (Request& r : requests) {
      const bool only_vocoding = r.slot >= 0 && r.thinker.ended && r.talker.ended;
      if (r.state == Request::State::Waiting && !only_vocoding && !r.awaits_choice()) queue.push_back(&r);
    }
    std::stable_sort(queue.begin(), queue.end(), [](auto* a, auto* b) { return a->rank() < b->rank(); });
    auto left = queue.begin();
    while (left != queue.end() && admit(**left, now)) ++left;
    if (copying() && !free_slots_.empty()) return;  // the pages may be on their way back

    if (left != queue.end()) evict_stalled(now);
    const int kept_out = static_cast<int>(std::count_if(left, queue.end(), [](auto* r) { return r->hurried(); }));
    int wanted = kept_out - count([](auto& r) { return r.state == Request::State::Yielding; });
    for (auto r = requests.rbegin(); r != requests.rend() && wanted > 0; ++r) {
      const bool in_the_way = r->slot >= 0 && (free_slots_.empty() || r->state != Request::State::Waiting);
      if (r->hurried() || !in_the_way || r->state == Request::State::Yielding) continue;
      r->state = Request::State::Yielding;
      ++preemptions;
      --wanted;
    }
  }

  // A host that chooses tokens may be stuck, or may be waiting for the very row of its batch that cannot get in.
  void evict_stalled(double now) {
    if (count([](auto& r) { return r.state == Request::State::Yielding; }) > 0) return;
    const auto stalled = std::find_if(requests.rbegin(), requests.rend(), [&](const Request& r) {
      return r.slot >= 0 && r.awaits_choice() && now - *r.lapsed_at > kChoicePatience;
    });
    if (stalled == requests.rend()) return;
    stalled->state = Request::State::Yielding;
    ++preemptions;
  }

  bool admit(Request& r, double now) {
    if (r.slot < 0 && free_slots_.empty()) return false;
    const int generated = r.thinker.ended ? 0 : static_cast<int>(r.tokens.size());
    struct Claim {
      Sequence Request::*which;
      TieredCache& cache;
      const std::vector<PageKey>& keys;
      int rows;
      int known = 0, loaded = 0;
    } claims[] = {
        {&Request::thinker, thinker_cache, r.spec.thinker.keys, r.spec.thinker.prompt_rows + generated},
        {&Request::talker, talker_cache, r.spec.talker.keys, r.talker.ended ? 0 : r.spec.talker.prompt_rows + r.frames},
    };
    for (Claim& claim : claims) {
      if (claim.rows == 0) continue;
      // At least one row is always computed: the Thinker samples from it, and its pass sets up the slot.
      claim.known = claim.cache.known(claim.keys, (claim.rows - 1) / limits_.page_size);
      // Leave a page for each holder, this one too, so that letting it in does not preempt another at once.
      const int holders = count([&](auto& other) { return !(other.*claim.which).pages.empty(); });
      const int headroom = holders > 0 ? holders + 1 : 0;
      const int cost = claim.cache.cost(claim.keys, claim.known, pages_for(claim.rows));
      if (cost + headroom > claim.cache.device.available()) return false;
    }
    for (Claim& claim : claims) {
      Sequence& sequence = r.*claim.which;
      claim.loaded = claim.cache.claim(claim.keys, claim.known, pages_for(claim.rows), sequence.pages);
      sequence.filled = claim.known * limits_.page_size;
      sequence.prefill_end = claim.rows;
    }
    if (r.slot < 0) {
      r.slot = free_slots_.back();
      free_slots_.pop_back();
    }
    if (!r.timestamps.admitted) {
      r.timestamps.admitted = now;
      r.cached_tokens = r.thinker.filled;
      host_hit_tokens_ += claims[0].loaded * limits_.page_size;
      device_hit_tokens_ += (claims[0].known - claims[0].loaded) * limits_.page_size;
    }
    const int to_compute = r.thinker.unfilled();
    r.encoded_end = std::max(r.thinker.filled, r.spec.media_begin);
    r.quick = r.hurried() && to_compute <= 2 * limits_.shared_chunk;
    r.prefill_due = r.arrival + kSecondsPerRow * to_compute;
    r.state = awaits_pages(r) ? Request::State::Loading : Request::State::Running;
    return true;
  }

  const EngineLimits limits_;
  std::vector<int> free_slots_;
  bool worth_admitting_ = false;
  long device_hit_tokens_ = 0, host_hit_tokens_ = 0;
};

}  // namespace omni
