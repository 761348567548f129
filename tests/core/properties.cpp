// Random arrivals, cancellations and timeouts on small pools: every page is accounted for at every tick, every
// request ends, and each reply is what the toy model gives with no scheduler at all.
#include <random>
#include <set>

#include "simulator.h"

using namespace omni;

namespace {

struct Expected {
  std::vector<int32_t> tokens, codes;
};

// What a steered request's host answers after so many tokens: a mask or none, for one token or until a certain one.
Steering toy_steering(uint64_t id, size_t tokens) {
  const uint64_t bits = mix(mix(id, 1), tokens);
  Steering steering;
  if (bits % 4 > 0) steering.mask = {static_cast<int32_t>(bits >> 20 & bits >> 32 & 0x7FFFFFFF) | 2};
  if (bits / 4 % 3 == 0) steering.until = 1;
  return steering;
}

Expected alone(const Caller& caller, const EngineLimits& limits) {
  const RequestSpec& spec = caller.spec;
  Expected expected;
  uint64_t text_seen = 0, speech_seen = 0;
  for (int row = 0; row < spec.thinker.prompt_rows; ++row) {
    text_seen = mix(text_seen, caller.prompt[row]);
    if (row + 1 == spec.talker.prompt_rows) speech_seen = text_seen;
  }
  std::vector<int32_t> text;
  std::optional<Steering> steering = spec.steering;
  for (int draw = 0; draw < spec.thinker.max_tokens; ++draw) {
    const bool masked = steering && !steering->mask.empty();
    const bool may_end = masked || draw >= spec.thinker.min_tokens;
    int32_t token = toy_draw(text_seen, sampling_key(spec.seed, false, draw), may_end);
    if (masked) token = toy_masked(token, steering->mask[0]);
    if (steering && steering->until.value_or(token) == token) steering = toy_steering(spec.id, draw + 1);
    expected.tokens.push_back(token);
    if (token == kEndToken) break;
    text.push_back(token);
    text_seen = mix(text_seen, token);
  }
  const int length = static_cast<int>(text.size());
  for (int frame = 0, code = kOpeningCode; length > 0 && frame < spec.talker.max_tokens; ++frame) {
    const int32_t said = frame < length ? text[frame] : frame == length ? limits.text_end : limits.text_pad;
    speech_seen = mix(speech_seen, mix(said, code));
    code = toy_draw(speech_seen, sampling_key(spec.seed, true, frame), frame >= spec.talker.min_tokens);
    if (code == kCodecEnd) break;
    expected.codes.push_back(code);
  }
  return expected;
}

void audit(const RequestPool& request_pool, const EngineLimits& limits) {
  for (auto [which, cache] :
       {std::pair{&Request::thinker, &request_pool.thinker_cache}, {&Request::talker, &request_pool.talker_cache}}) {
    std::map<int, int> holders, host_holders;
    for (const Request& request : request_pool.requests) {
      for (int page : (request.*which).pages) ++holders[page];
    }
    CHECK(static_cast<int>(holders.size()) == cache->held());
    for (Direction direction : {Direction::Load, Direction::Save}) {
      for (const PagePair& pair : cache->next(direction, 1000)) {
        ++holders[pair.device];
        ++host_holders[pair.host];
      }
    }
    for (auto [pool, counted] : {std::pair{&cache->device, &holders}, {&cache->host, &host_holders}}) {
      CHECK(counted->count(PagePool::kSpare) == 0);
      for (auto [page, count] : *counted) CHECK(pool->holders(page) == count);
      CHECK(static_cast<int>(counted->size()) + pool->available() == pool->usable());
    }
  }
  std::set<int> slots;
  for (const Request& request : request_pool.requests) CHECK(request.slot < 0 || slots.insert(request.slot).second);
  CHECK(static_cast<int>(slots.size()) + request_pool.stats().free_slots == limits.slots);
}

struct Totals {
  long finished = 0, aborted = 0, refused = 0, cached = 0, loaded = 0, preemptions = 0, yields = 0, rewinds = 0;
} totals;

void run(unsigned seed) {
  std::mt19937 random(seed);
  auto between = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
  EngineLimits limits;
  limits.slots = between(1, 9);
  limits.waiting = between(0, 12);
  limits.page_size = 4;
  limits.table_width = 25;
  limits.thinker_pages = between(25, 70);
  limits.talker_pages = between(25, 70);
  limits.shared_chunk = between(5, 30);
  limits.lone_chunk = 2 * limits.shared_chunk;
  limits.packet_frames = 8;
  limits.vocode_frames = 8 << between(0, 2);
  limits.codebooks = 1;
  limits.mask_words = 1;
  limits.frame_samples = 2;
  limits.trimmed_samples = 1;
  limits.sample_rate = 25;
  limits.text_end = 100;
  limits.text_pad = 101;
  // From far faster than speech to far slower.
  const double pace = 0.0002 * (1 << between(0, 9));
  Simulator simulator(
      limits, [&](const Step&) { return pace * between(1, 4); }, pace * between(0, 5) + 1e-6, pace * between(0, 8) / 4);
  const bool tiered = between(0, 3);
  std::vector<std::vector<int32_t>> histories = {{}};

  const int eagerness = between(2, 30);
  long ticks = 0;
  for (uint64_t id = 1; id <= 40 || !simulator.idle(); simulator.tick()) {
    CHECK(++ticks < 200'000);  // or a request starves
    audit(simulator.scheduler.request_pool, limits);
    if (Request* victim = between(0, 6) == 0 ? simulator.scheduler.request_pool.find(between(1, 400)) : nullptr) {
      simulator.scheduler.abort(*victim, Ending::Cancelled);
    }
    if (Request* held = simulator.scheduler.request_pool.find(between(1, 200)))
      simulator.scheduler.release(*held, simulator.now);
    totals.yields += simulator.scheduler.request_pool.count([](auto& r) { return r.slot < 0 && r.frames > 0; });
    for (Request& r : simulator.scheduler.request_pool.requests) {
      if (!r.awaits_steering() || between(0, 2) > 0) continue;
      totals.rewinds += r.running() && !r.thinker.opened;
      simulator.scheduler.steer(r, toy_steering(r.spec.id, r.tokens.size()));
    }
    if (id > 40 || between(0, eagerness) > 0) continue;
    if (tiered) simulator.add_host_pages(between(0, 6));
    std::vector<int32_t> prompt(between(1, 60), between(1, 3));
    std::generate(prompt.begin() + between(0, prompt.size()), prompt.end(), [&] { return between(1, 1000); });
    const auto& history = histories[between(0, histories.size() - 1)];
    if (between(0, 1)) std::copy_n(history.begin(), std::min(history.size(), prompt.size()), prompt.begin());
    histories.push_back(prompt);
    const int rows = static_cast<int>(prompt.size()), talker_rows = between(0, 3) ? between(1, rows) : 0;
    Caller caller = make_caller(id++, std::move(prompt), talker_rows, limits);
    RequestSpec& spec = caller.spec;
    spec.thinker.max_tokens = between(0, 40);
    spec.thinker.min_tokens = between(0, 20);
    spec.talker.max_tokens = talker_rows && spec.thinker.max_tokens ? between(1, 40) : 0;
    spec.talker.min_tokens = between(0, 30);
    spec.media_begin = between(0, rows);
    spec.media_end = between(0, rows);
    spec.priority = between(0, 1) ? Priority::Realtime : static_cast<Priority>(between(1, 3));
    spec.held = !between(0, 5);
    if (!between(0, 2)) spec.steering = toy_steering(spec.id, 0);
    if (!between(0, 9)) spec.timeout = pace * between(0, 200);
    totals.refused += !simulator.submit(std::move(caller));
  }

  for (auto& [id, caller] : simulator.callers) {
    CHECK(caller.summary);
    const Expected expected = alone(caller, limits);
    std::vector<float> samples;
    for (int32_t code : expected.codes) samples.insert(samples.end(), samples.empty() ? 1 : 2, code);
    const bool aborted = caller.summary->ending == Ending::Cancelled || caller.summary->ending == Ending::TimedOut;
    auto agrees = [&](const auto& got, const auto& whole) {
      return (aborted ? got.size() <= whole.size() : got.size() == whole.size()) &&
             std::equal(got.begin(), got.end(), whole.begin());
    };
    CHECK(agrees(caller.tokens, expected.tokens));
    CHECK(agrees(caller.samples, samples));
    ++(aborted ? totals.aborted : totals.finished);
    totals.cached += caller.summary->cached_tokens;
  }
  const EngineStats stats = simulator.scheduler.request_pool.stats();
  CHECK(stats.thinker_pages_held == 0 && stats.talker_pages_held == 0 && stats.free_slots == limits.slots);
  totals.preemptions += stats.preemptions;
  totals.loaded += stats.host_hit_tokens;
}

}  // namespace

int main(int, char** argv) {
  for (int seed = 0; seed < std::atoi(argv[1]); ++seed) {
    std::fprintf(stderr, "seed %d\n", seed);
    run(seed);
  }
  std::printf(R"({"finished": %ld, "aborted": %ld, "refused": %ld, "cached": %ld, "preemptions": %ld, )",
              totals.finished, totals.aborted, totals.refused, totals.cached, totals.preemptions);
  std::printf(R"("loaded": %ld, "ticks_without_a_slot": %ld, "rewinds": %ld})", totals.loaded, totals.yields,
              totals.rewinds);
}
