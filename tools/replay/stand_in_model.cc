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

absl::StatusOr<StandInModel> StandInModel::Create(const DevicePool& pool, Stream stream,
                                                  Timeline* timeline) {
  StandInModel model(pool, stream, timeline);
#ifdef KVTIER_HAVE_CUDA
  if (pool.device().is_cuda()) {
    RETURN_IF_ERROR(FromCuda(PrepareCudaModel(pool.device().cuda_ordinal())));
  }
#endif

  const KvGeometry& geometry = pool.geometry();
  std::vector<PlaneRows> planes;
  for (const PlaneSpec& spec : geometry.planes()) {
    if (spec.layer == model.layer_starts_.size()) model.layer_starts_.push_back(planes.size());
    const PlaneView view = pool.planes()[planes.size()];
    const int64_t row_bytes = spec.page_bytes / geometry.page_size();
    const uint64_t bits =
        reinterpret_cast<uintptr_t>(view.base) | view.page_stride | view.token_stride | row_bytes;
    planes.push_back({view.base, view.page_stride, view.token_stride, row_bytes, bits % 16 == 0});
    model.widest_row_bytes_ = std::max(model.widest_row_bytes_, row_bytes);
  }
  model.layer_starts_.push_back(planes.size());

  ASSIGN_OR_RETURN(model.planes_, model.ToDevice(planes));
  ASSIGN_OR_RETURN(model.wrong_in_step_, model.ToDevice(std::vector<uint32_t>(pool.pages())));
  ASSIGN_OR_RETURN(model.counts_, model.ToDevice(std::vector<CheckCounts>(1)));
  ASSIGN_OR_RETURN(model.host_ring_, pool.device().AllocatePinned(kRingRows * sizeof(TokenRow)));
  ASSIGN_OR_RETURN(model.device_ring_, pool.device().Allocate(kRingRows * sizeof(TokenRow)));
  model.pass_.planes = model.planes_.as<PlaneRows>();
  model.pass_.last_plane_of_model = planes.size() - 1;
  model.pass_.wrong_in_step = model.wrong_in_step_.as<uint32_t>();
  model.pass_.counts = model.counts_.as<CheckCounts>();
  return model;
}

absl::Status StandInModel::Forward(const Step& step, absl::Span<const ModelInput> batch) {
  RETURN_IF_ERROR(ListRows(step, batch));
  pass_.step = std::max(pass_.step + 1, 1U);
  for (size_t first = 0; first < rows_.size(); first += kPieceRows) {
    if (in_flight_.size() == kMaxPiecesInFlight) RETURN_IF_ERROR(AwaitOldest());
    const int64_t ring_begin = ring_end_;
    RETURN_IF_ERROR(RunPiece(step, absl::MakeConstSpan(rows_).subspan(first, kPieceRows)));
    ASSIGN_OR_RETURN(Event end, device().Record(stream_));
    in_flight_.push_back({ring_begin, std::move(end)});
  }
  return absl::OkStatus();
}

// Reused tokens are found through the page tables, as attention finds them, and fresh ones through
// the slots.
absl::Status StandInModel::ListRows(const Step& step, absl::Span<const ModelInput> batch) {
  slots_.resize(step.tokens());
  RETURN_IF_ERROR(step.FillSlots(absl::MakeSpan(slots_)));
  if (std::ranges::any_of(batch, [](const ModelInput& input) { return !input.reused.empty(); })) {
    table_offsets_.resize(step.rows() + 1);
    table_pages_.resize(step.total_pages());
    RETURN_IF_ERROR(
        step.FillPageTablesCsr(absl::MakeSpan(table_offsets_), absl::MakeSpan(table_pages_)));
  }

  const uint32_t page_size = pool_.geometry().page_size();
  const int32_t* slot = slots_.data();
  rows_.clear();
  for (size_t row = 0; row < batch.size(); ++row) {
    uint64_t prefix = *batch[row].prefix;
    for (uint32_t position = 0; const Token token : batch[row].reused) {
      prefix = Mix(prefix ^ token);
      const PageId page = table_pages_[table_offsets_[row] + position / page_size];
      rows_.push_back({prefix, page, position++ % page_size, true});
    }
    for (const Token token : batch[row].fresh) {
      prefix = Mix(prefix ^ token);
      rows_.push_back({prefix, static_cast<PageId>(*slot / page_size), *slot % page_size, false});
      ++slot;
    }
    *batch[row].prefix = prefix;
  }
  return absl::OkStatus();
}

absl::Status StandInModel::RunPiece(const Step& step, absl::Span<const TokenRow> rows) {
  pass_.row_count = rows.size();
  if (rows.size() <= ModelPass::kInlineRows) {
    pass_.rows = nullptr;
    std::ranges::copy(rows, pass_.inline_rows);
  } else {
    ASSIGN_OR_RETURN(pass_.rows, Upload(rows));
  }

  if (rows.size() <= kDecodeRows &&
      std::ranges::none_of(rows, [](const TokenRow& row) { return row.check; })) {
    RETURN_IF_ERROR(step.Wait(stream_));
    return Launch(-1);
  }
  for (int layer = 0; layer < pool_.geometry().layers(); ++layer) {
    RETURN_IF_ERROR(step.WaitLayer(layer, stream_));
    RETURN_IF_ERROR(Launch(layer));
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

absl::Status StandInModel::Launch(int layer) {
  pass_.first_plane = layer < 0 ? 0 : layer_starts_[layer];
  pass_.plane_count =
      (layer < 0 ? layer_starts_.back() : layer_starts_[layer + 1]) - pass_.first_plane;

  Event start;
  if (timeline_ != nullptr) {
    ASSIGN_OR_RETURN(start, device().Record(stream_));
  }
  if (device().is_cuda()) {
#ifdef KVTIER_HAVE_CUDA
    RETURN_IF_ERROR(FromCuda(LaunchCudaModel(pass_, widest_row_bytes_, stream_.native())));
#endif
  } else {
    RETURN_IF_ERROR(device().Enqueue(stream_, [pass = pass_] { RunOnCpu(pass); }));
  }
  if (timeline_ != nullptr) {
    ASSIGN_OR_RETURN(Event end, device().Record(stream_));
    timeline_->AddCompute(layer < 0 ? "all layers" : absl::StrCat("layer ", layer), pass_.row_count,
                          std::move(start), std::move(end));
  }
  return absl::OkStatus();
}

absl::StatusOr<CheckCounts> StandInModel::ReadCounts() const {
  CheckCounts counts{};
  RETURN_IF_ERROR(device().Copy(&counts, counts_.data(), sizeof(counts), stream_));
  RETURN_IF_ERROR(device().Synchronize(stream_));
  return counts;
}

}  // namespace kvtier::tools::replay
