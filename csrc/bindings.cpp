// runtime._core. The types that Python sees are declared in runtime/_core.pyi.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "loop.h"

namespace py = pybind11;
using namespace omni;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

#define READ(Type, name) def_readonly(#name, &Type::name)
#define WRITE(Type, name) def_readwrite(#name, &Type::name)
#define ARRAY(Type, name) def_property_readonly(#name, [](const Type& self) { return as_array(self.name); })

namespace {

template <class T>
py::array_t<T> as_array(const std::vector<T>& values) {
  return py::array_t<T>(static_cast<py::ssize_t>(values.size()), values.data());
}

template <class T>
py::list as_arrays(const std::vector<std::vector<T>>& lists) {
  py::list arrays;
  for (const auto& values : lists) arrays.append(as_array(values));
  return arrays;
}

// A struct that Python builds from keyword arguments. _core.pyi declares it as a dataclass, so mypy checks them.
template <class T>
py::class_<T> record(py::module_& module, const char* name) {
  return py::class_<T>(module, name).def(py::init([](const py::kwargs& fields) {
    T value;
    py::object view = py::cast(&value, py::return_value_policy::reference);
    for (auto [field, setting] : fields) py::setattr(view, field, setting);
    return value;
  }));
}

void set_keys(SequenceSpec& sequence_spec, const py::bytes& joined) {
  const std::string_view bytes = joined;
  sequence_spec.keys.resize(bytes.size() / sizeof(PageKey));
  std::copy_n(bytes.data(), sequence_spec.keys.size() * sizeof(PageKey), reinterpret_cast<char*>(sequence_spec.keys.data()));
}

Steering make_steering(const py::bytes& mask, std::optional<int32_t> until, std::optional<int32_t> choice) {
  const std::string_view bytes = mask;
  Steering steering{std::vector<int32_t>((bytes.size() + 3) / 4), until, choice};
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(steering.mask.data()));
  return steering;
}

}  // namespace

// clang-format off
PYBIND11_MODULE(_core, m) {
  m.attr("MAX_CHUNKS") = kMaxChunks;
  m.attr("HOST_BUFFER_COUNT") = kHostBufferCount;
  m.attr("TOP_SCORES") = kTopScores;
  m.attr("THINK_WORDS") = kThinkWords;

  py::enum_<PlanField>(m, "PlanField")
      .value("SLOT", kSlot).value("INDEX", kIndex).value("POSITION", kPosition).value("TABLE_ENTRY", kTableEntry)
      .value("PAGE", kPage).value("KEY", kKey).value("MAY_END", kMayEnd).value("TEXT", kText).value("COUNT", kCount)
      .value("PARITY", kParity).value("MASK", kMask).value("END", kFields);
  py::enum_<StepKind>(m, "StepKind")
      .value("THINK", StepKind::Think).value("TALK", StepKind::Talk).value("VOCODE", StepKind::Vocode)
      .value("ENCODE", StepKind::Encode).value("STAGE", StepKind::Stage).value("SCORE", StepKind::Score);
  py::enum_<TextFeed>(m, "TextFeed")
      .value("THROUGH", TextFeed::Through).value("THROUGH_SHORT", TextFeed::ThroughShort).value("HOST", TextFeed::Host);
  py::enum_<Priority>(m, "Priority")
      .value("REALTIME", Priority::Realtime).value("INTERACTIVE", Priority::Interactive)
      .value("OFFLINE", Priority::Offline);
  py::enum_<Ending>(m, "Ending")
      .value("STOP", Ending::Stop).value("LENGTH", Ending::Length).value("AUDIO_LENGTH", Ending::AudioLength)
      .value("SPEECH_CAP", Ending::SpeechCap).value("CANCELLED", Ending::Cancelled)
      .value("TIMED_OUT", Ending::TimedOut).value("FAILED", Ending::Failed);

  record<EngineLimits>(m, "EngineLimits")
      .WRITE(EngineLimits, slots).WRITE(EngineLimits, waiting).WRITE(EngineLimits, page_size).WRITE(EngineLimits, table_width)
      .WRITE(EngineLimits, thinker_pages).WRITE(EngineLimits, talker_pages).WRITE(EngineLimits, lone_chunk).WRITE(EngineLimits, shared_chunk)
      .WRITE(EngineLimits, packet_frames).WRITE(EngineLimits, vocode_frames).WRITE(EngineLimits, codebooks).WRITE(EngineLimits, frame_samples)
      .WRITE(EngineLimits, trimmed_samples).WRITE(EngineLimits, sample_rate).WRITE(EngineLimits, codec_end).WRITE(EngineLimits, text_end)
      .WRITE(EngineLimits, text_pad).WRITE(EngineLimits, mask_words).def_property_readonly("columns", &EngineLimits::columns)
      .def_property_readonly("plan_words", &EngineLimits::plan_words)
      .def_property_readonly("result_words", &EngineLimits::result_words);
  record<SequenceSpec>(m, "SequenceSpec")
      .WRITE(SequenceSpec, prompt_rows).def_property("keys", nullptr, &set_keys).WRITE(SequenceSpec, first_position)
      .WRITE(SequenceSpec, second_position).WRITE(SequenceSpec, min_tokens).WRITE(SequenceSpec, max_tokens);
  py::class_<Steering>(m, "Steering")
      .def(py::init(&make_steering), py::kw_only(), py::arg("mask") = py::bytes(), py::arg("until") = py::none(),
           py::arg("choice") = py::none());
  record<RequestSpec>(m, "RequestSpec")
      .WRITE(RequestSpec, id).WRITE(RequestSpec, seed).WRITE(RequestSpec, thinker).WRITE(RequestSpec, talker).WRITE(RequestSpec, media_begin)
      .WRITE(RequestSpec, media_end).WRITE(RequestSpec, end_tokens).WRITE(RequestSpec, feed).WRITE(RequestSpec, scored)
      .WRITE(RequestSpec, priority).WRITE(RequestSpec, capped).WRITE(RequestSpec, held).WRITE(RequestSpec, encode_only)
      .WRITE(RequestSpec, through_tokens).WRITE(RequestSpec, through_until).WRITE(RequestSpec, steering).WRITE(RequestSpec, timeout)
      .WRITE(RequestSpec, logits);
  record<StepShape>(m, "StepShape")
      .WRITE(StepShape, kind).WRITE(StepShape, rows).WRITE(StepShape, thinker_rows).WRITE(StepShape, talker_rows).WRITE(StepShape, frames)
      .def("__eq__", [](const StepShape& self, const StepShape& other) { return self.key() == other.key(); }, py::is_operator())
      .def("__hash__", [](const StepShape& self) { return py::hash(py::cast(self.key())); });
  record<CapturedStep>(m, "CapturedStep").WRITE(CapturedStep, shape).WRITE(CapturedStep, graph);
  record<HostBuffers>(m, "HostBuffers").WRITE(HostBuffers, plan).WRITE(HostBuffers, results).WRITE(HostBuffers, event);
  record<ChoiceBuffers>(m, "ChoiceBuffers").WRITE(ChoiceBuffers, logits).WRITE(ChoiceBuffers, last_tokens).WRITE(ChoiceBuffers, vocab);
  record<PagedTensor>(m, "PagedTensor")
      .WRITE(PagedTensor, talker).WRITE(PagedTensor, address).WRITE(PagedTensor, rows).WRITE(PagedTensor, pages).WRITE(PagedTensor, width)
      .WRITE(PagedTensor, host_offset);

  py::class_<PrefillChunk>(m, "PrefillChunk")
      .READ(PrefillChunk, id).READ(PrefillChunk, slot).READ(PrefillChunk, start).READ(PrefillChunk, rows).READ(PrefillChunk, opens)
      .ARRAY(PrefillChunk, pages).ARRAY(PrefillChunk, thinker_pages).ARRAY(PrefillChunk, tokens).ARRAY(PrefillChunk, codes);
  py::class_<Step>(m, "Step").READ(Step, shape).READ(Step, thinker_chunks).READ(Step, talker_chunks);
  py::class_<HostWork>(m, "HostWork").READ(HostWork, step).READ(HostWork, departed);
  py::class_<Timestamps>(m, "Timestamps")
      .READ(Timestamps, admitted).READ(Timestamps, encoded).READ(Timestamps, first_token).READ(Timestamps, last_token)
      .READ(Timestamps, first_frame).READ(Timestamps, first_audio);
  py::class_<RequestSummary>(m, "RequestSummary")
      .READ(RequestSummary, ending).READ(RequestSummary, timestamps).READ(RequestSummary, cached_tokens).ARRAY(RequestSummary, codes)
      .READ(RequestSummary, text_ending).READ(RequestSummary, speech_ending).READ(RequestSummary, finished).READ(RequestSummary, dry_seconds);
  py::class_<OutputBatch>(m, "OutputBatch")
      .READ(OutputBatch, tokens).READ(OutputBatch, text_ended).READ(OutputBatch, speech_ending).READ(OutputBatch, summary)
      .READ(OutputBatch, awaits_choice)
      .def_property_readonly("scores", [](const OutputBatch& outputs) { return as_arrays(outputs.scores); })
      .def_property_readonly("packets", [](const OutputBatch& outputs) { return as_arrays(outputs.packets); });
  py::class_<EngineStats>(m, "EngineStats")
      .def("__repr__", [](const py::object& self) {
        py::list fields;
        for (py::handle name : py::type::of(self).attr("__dict__")) {
          if (name.cast<std::string>()[0] != '_') fields.append(py::str("{}={}").format(name, self.attr(name)));
        }
        return py::str("EngineStats({})").format(py::str(", ").attr("join")(fields));
      })
      .READ(EngineStats, running).READ(EngineStats, waiting).READ(EngineStats, preempted).READ(EngineStats, free_slots).READ(EngineStats, preemptions)
      .READ(EngineStats, thinker_pages_held).READ(EngineStats, thinker_pages_cached)
      .READ(EngineStats, talker_pages_held).READ(EngineStats, talker_pages_cached)
      .READ(EngineStats, host_pages).READ(EngineStats, host_pages_cached).READ(EngineStats, device_hit_tokens).READ(EngineStats, host_hit_tokens);
  py::class_<PlaybackClock>(m, "PlaybackClock")
      .def(py::init<>()).def("add", &PlaybackClock::add).def("in_hand", &PlaybackClock::in_hand)
      .def("played", &PlaybackClock::played).READ(PlaybackClock, received).READ(PlaybackClock, gaps);

  py::class_<OutputQueue, std::shared_ptr<OutputQueue>>(m, "OutputQueue").def("fileno", &OutputQueue::descriptor).def("take", &OutputQueue::take);
  py::class_<Driver>(m, "Driver").def(py::init<std::string, Driver::Handle>())
      .def("ignore_other_threads_captures", &Driver::ignore_other_threads_captures)
      .def("pin", &Driver::pin, WithoutGil()).def("unpin", &Driver::unpin, WithoutGil());
  py::class_<PageCopier>(m, "PageCopier").def(py::init<std::vector<PagedTensor>, std::optional<Driver>>());
  py::class_<Executor>(m, "Executor")
      .def(py::init<EngineLimits, std::vector<CapturedStep>, std::function<void(StepShape)>, uintptr_t, uintptr_t, std::vector<HostBuffers>,
                    std::optional<Driver>, ChoiceBuffers>());
  py::class_<StepLoop>(m, "StepLoop")
      .def(py::init<EngineLimits>()).def("submit", &StepLoop::submit).def("cancel", &StepLoop::cancel)
      .def("release", &StepLoop::release).def("stop_text", &StepLoop::stop_text).def("say", &StepLoop::say).def("stats", &StepLoop::stats)
      .def("steer", &StepLoop::steer)
      .def("await_host_work", &StepLoop::await_host_work, WithoutGil()).def("host_done", &StepLoop::host_done)
      .def("copy_pages", &StepLoop::copy_pages, WithoutGil()).def("await_host_shortage", &StepLoop::await_host_shortage, WithoutGil())
      .def("add_host_pages", &StepLoop::add_host_pages)
      .def("run", &StepLoop::run, WithoutGil()).def("stop", &StepLoop::stop).def("abandon", &StepLoop::abandon);
}
