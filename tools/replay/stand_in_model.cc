#include "replay/stand_in_model.h"

#include <algorithm>
#include <utility>

#include "common/errors.h"

namespace kvtier::tools::replay {
namespace {

// A longer step runs in pieces, as a chunked prefill does, so that the ring can stay small.
constexpr int64_t kPieceRows = 128 << 10;
constexpr int64_t kRingRows = 4 * kPieceRows;
constexpr size_t kMaxPiecesInFlight = 256;
// A piece this short, with nothing to check, takes one launch for all layers.
constexpr size_t kDecodeRows = 1024;

void RunOnCpu(const ModelPass& pass) {
  const absl::Span<const TokenRow> rows(pass.rows != nullptr ? pass.rows : pass.inline_rows,
                                        pass.row_count);
  for (int plane = pass.first_plane; plane < pass.first_plane + pass.plane_count; ++plane) {
    const PlaneRows plane_rows = pass.planes[plane];
    for (const TokenRow row : rows) {
      if (!VisitRow(row, plane_rows, plane, 0, 1) &&
          std::exchange(pass.wrong_in_step[row.page], pass.step) != pass.step) {
        ++pass.counts->mismatched_pages;
      }
      if (CountsPage(pass, row, plane)) ++pass.counts->verified_pages;
    }
  }
}

[[maybe_unused]] absl::Status FromCuda(const char* error) {
  if (error == nullptr) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the stand-in model's kernel: ", error));
}

}  // namespace

template <typename T>
absl::StatusOr<Buffer> StandInModel::ToDevice(const std::vector<T>& values) const {
  ASSIGN_OR_RETURN(Buffer buffer, device().Allocate(values.size() * sizeof(T)));
  RETURN_IF_ERROR(device().Copy(buffer.data(), values.data(), values.size() * sizeof(T), stream_));
  RETURN_IF_ERROR(device().Synchronize(stream_));
  return buffer;
}

absl::StatusOr<StandInModel> StandInModel::Create(const KvCache& cache, Stream stream,
                                                  Timeline* timeline) {
  StandInModel model(cache, stream, timeline);
  const Device& device = model.device();
#ifdef KVTIER_HAVE_CUDA
  if (device.is_cuda()) RETURN_IF_ERROR(FromCuda(PrepareCudaModel(device.cuda_ordinal())));
#endif
  for (const GroupPools& pools : cache.pools()) RETURN_IF_ERROR(model.AddGroup(pools.device));
  ASSIGN_OR_RETURN(model.host_ring_, device.AllocatePinned(kRingRows * sizeof(TokenRow)));
  ASSIGN_OR_RETURN(model.device_ring_, device.Allocate(kRingRows * sizeof(TokenRow)));
  return model;
}

absl::Status StandInModel::AddGroup(const DevicePool& pool) {
  const int index = static_cast<int>(groups_.size());
  Group& group = groups_.emplace_back(Group{GroupRows(model_.groups()[index], index)});
  std::vector<PlaneRows> planes;
  for (const PlaneSpec& spec : pool.geometry().planes()) {
    if (spec.layer == group.layer_starts.size()) group.layer_starts.push_back(planes.size());
    const PlaneView view = pool.planes()[planes.size()];
    const int64_t row_bytes = spec.page_bytes / group.rows.rows_in_a_page();
    const int64_t stride = spec.token_rows ? view.token_stride : row_bytes;
    const uint64_t bits =
        reinterpret_cast<uintptr_t>(view.base) | view.page_stride | stride | row_bytes;
    planes.push_back({view.base, view.page_stride, stride, row_bytes, bits % 16 == 0});
    group.widest_row_bytes = std::max(group.widest_row_bytes, row_bytes);
  }
  group.layer_starts.push_back(planes.size());

  ASSIGN_OR_RETURN(group.planes, ToDevice(planes));
  ASSIGN_OR_RETURN(group.wrong_in_step, ToDevice(std::vector<uint32_t>(pool.pages())));
  ASSIGN_OR_RETURN(group.counts, ToDevice(std::vector<CheckCounts>(1)));
  group.pass.planes = group.planes.as<PlaneRows>();
  group.pass.last_plane_of_group = planes.size() - 1;
  group.pass.wrong_in_step = group.wrong_in_step.as<uint32_t>();
  group.pass.counts = group.counts.as<CheckCounts>();
  return absl::OkStatus();
}

absl::Status StandInModel::Forward(const Step& step, absl::Span<const ModelInput> batch) {
  prefixes_.clear();
  for (const ModelInput& input : batch) {
    for (const absl::Span<const Token> tokens : {input.reused, input.fresh}) {
      for (const Token token : tokens)
        prefixes_.push_back(*input.prefix = Mix(*input.prefix ^ token));
    }
  }
  size_t most_rows = 1;
  for (Group& group : groups_) {
    RETURN_IF_ERROR(group.rows.List(step, batch, prefixes_));
    group.pass.step = std::max(group.pass.step + 1, 1U);
    most_rows = std::max(most_rows, group.rows.rows().size());
  }
  const size_t piece_rows = kPieceRows / groups_.size();
  for (size_t first = 0; first < most_rows; first += piece_rows) {
    if (in_flight_.size() == kMaxPiecesInFlight) RETURN_IF_ERROR(AwaitOldest());
    const int64_t ring_begin = ring_end_;
    RETURN_IF_ERROR(RunPiece(step, first, piece_rows));
    ASSIGN_OR_RETURN(Event end, device().Record(stream_));
    in_flight_.push_back({ring_begin, std::move(end)});
  }
  return absl::OkStatus();
}

absl::Status StandInModel::RunPiece(const Step& step, size_t first, size_t count) {
  bool is_decode = true;
  for (Group& group : groups_) {
    const absl::Span<const TokenRow> all = group.rows.rows();
    const absl::Span<const TokenRow> rows = all.subspan(std::min(first, all.size()), count);
    group.pass.row_count = rows.size();
    if (rows.size() <= ModelPass::kInlineRows) {
      group.pass.rows = nullptr;
      std::ranges::copy(rows, group.pass.inline_rows);
    } else {
      ASSIGN_OR_RETURN(group.pass.rows, Upload(rows));
    }
    is_decode &= rows.size() <= kDecodeRows &&
                 std::ranges::none_of(rows, [](const TokenRow& row) { return row.check; });
  }

  if (is_decode) {
    RETURN_IF_ERROR(step.Wait(stream_));
    for (int group = 0; group < std::ssize(groups_); ++group) RETURN_IF_ERROR(Launch(group, -1));
    return absl::OkStatus();
  }
  for (int layer = 0; layer < model_.layers(); ++layer) {
    for (const LayerPlace place : model_.PlacesOf(layer)) {
      // A layer that shares another's pages writes none.
      if (model_.groups()[place.group].layers[place.layer] != layer) continue;
      RETURN_IF_ERROR(step.WaitLayer(layer, stream_));
      RETURN_IF_ERROR(Launch(place.group, place.layer));
    }
  }
  return absl::OkStatus();
}

absl::Status StandInModel::AwaitOldest() {
  RETURN_IF_ERROR(in_flight_.front().end.Await());
  in_flight_.pop_front();
  return absl::OkStatus();
}

absl::StatusOr<const TokenRow*> StandInModel::Upload(absl::Span<const TokenRow> rows) {
  const int64_t room = kRingRows - ring_end_ % kRingRows;
  if (room < rows.size()) ring_end_ += room;
  const int64_t offset = ring_end_ % kRingRows;
  ring_end_ += rows.size();
  while (!in_flight_.empty() && in_flight_.front().ring_begin < ring_end_ - kRingRows) {
    RETURN_IF_ERROR(AwaitOldest());
  }

  TokenRow* on_host = host_ring_.as<TokenRow>() + offset;
  TokenRow* on_device = device_ring_.as<TokenRow>() + offset;
  std::ranges::copy(rows, on_host);
  RETURN_IF_ERROR(device().Copy(on_device, on_host, rows.size() * sizeof(TokenRow), stream_));
  return on_device;
}

absl::Status StandInModel::Launch(int group, int layer) {
  ModelPass& pass = groups_[group].pass;
  if (pass.row_count == 0) return absl::OkStatus();
  const std::vector<int>& starts = groups_[group].layer_starts;
  pass.first_plane = layer < 0 ? 0 : starts[layer];
  pass.plane_count = (layer < 0 ? starts.back() : starts[layer + 1]) - pass.first_plane;

  Event start;
  if (timeline_ != nullptr) {
    ASSIGN_OR_RETURN(start, device().Record(stream_));
  }
  if (device().is_cuda()) {
#ifdef KVTIER_HAVE_CUDA
    RETURN_IF_ERROR(
        FromCuda(LaunchCudaModel(pass, groups_[group].widest_row_bytes, stream_.native())));
#endif
  } else {
    RETURN_IF_ERROR(device().Enqueue(stream_, [pass] { RunOnCpu(pass); }));
  }
  if (timeline_ != nullptr) {
    ASSIGN_OR_RETURN(Event end, device().Record(stream_));
    timeline_->AddCompute(
        layer < 0 ? "all layers" : absl::StrCat("layer ", model_.groups()[group].layers[layer]),
        pass.row_count, std::move(start), std::move(end));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<CheckCounts>> StandInModel::ReadCounts() const {
  std::vector<CheckCounts> counts(groups_.size());
  for (size_t i = 0; i < counts.size(); ++i) {
    RETURN_IF_ERROR(
        device().Copy(&counts[i], groups_[i].counts.data(), sizeof(CheckCounts), stream_));
  }
  RETURN_IF_ERROR(device().Synchronize(stream_));
  return counts;
}

}  // namespace kvtier::tools::replay
