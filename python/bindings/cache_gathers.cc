// vLLM's functions that take no list of slots. Each makes one, and runs the kernels of the writes.
#include <nanobind/stl/string.h>

#include "cache_call.h"
#include "docstrings.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

// Room for slots on the device of a PyTorch tensor. If `numbered`, it holds 0, 1, 2 and so on.
struct SlotList {
  SlotList(const Tensor& rows, nb::handle object, int64_t count, bool numbered)
      : tensor(Tensor::Borrow(
            "slots", Interop("slots_beside", rows.name.c_str(), object, count, numbered))) {}

  absl::Span<int64_t> span() const {
    return {reinterpret_cast<int64_t*>(tensor.data), static_cast<size_t>(tensor.Elements())};
  }
  IndexList First(int64_t count) const { return IndexList::OnDevice(span().data(), count); }

  Tensor tensor;
};

// The kernel moves two parts of a row, and half its threads would idle with one.
absl::Status GatherHalves(const CacheOps& ops, const RowsView& rows, const CacheView& cache,
                          IndexList slots, Stream stream, ScaleView scale) {
  constexpr int kAlignedElements = 16;
  RowsView front = rows;
  RowsView back = rows;
  back.head_dim = rows.head_dim / 2 / kAlignedElements * kAlignedElements;
  front.head_dim -= back.head_dim;
  back.data = static_cast<std::byte*>(rows.data) + front.head_dim * DTypeBytes(rows.dtype);
  return ops.GatherAndSplit(front, back, cache, slots, stream, scale);
}

// An int32 tensor with an entry, or a row, for each of at least `least` sequences.
Tensor PerSequence(Tensor list, int rank, int64_t least, int ordinal) {
  list.ExpectOn(ordinal);
  if (!list.HoldsIndices() || list.bytes() != 4) list.Refuse("it must be of int32");
  if (list.rank() != rank || list.shape[0] < least) {
    list.Refuse(absl::StrCat("it must be [", least, " or more", rank == 2 ? ", blocks]" : "]"));
  }
  if (!list.IsContiguous(rank - 1)) list.Refuse("its last dimension must be contiguous");
  return list;
}

// The arguments that both gathers have.
class SequenceGather {
 public:
  SequenceGather(nb::handle src_cache, nb::handle dst, nb::handle block_table,
                 nb::handle cu_seq_lens, nb::handle seq_starts, std::optional<int> batch_size)
      : dst_(dst),
        cache_(Tensor::Read("src_cache", src_cache)),
        rows_(Tensor::Read("dst", dst)),
        row_starts_(PerSequence(Contiguous("cu_seq_lens", cu_seq_lens), 1,
                                batch_size.value_or(0) + int64_t{1}, cache_.ordinal)),
        sequences_(batch_size.value_or(Size(row_starts_, row_starts_.shape[0] - 1))),
        table_(
            PerSequence(Tensor::Read("block_table", block_table), 2, sequences_, cache_.ordinal)) {
    if (!seq_starts.is_none()) {
      first_tokens_ =
          PerSequence(Contiguous("seq_starts", seq_starts), 1, sequences_, cache_.ordinal);
    }
    if (cache_.rank() < 3 || !cache_.IsContiguous(2)) {
      cache_.Refuse("it must be [blocks, block_size, ...], with each token's entry contiguous");
    }
    rows_.ExpectOn(cache_.ordinal);
    rows_.ExpectWritable();
    if (rows_.rank() < 2 || !rows_.IsContiguous(1) || rows_.Elements(1) != cache_.Elements(2)) {
      rows_.Refuse(absl::StrCat("it must be [tokens, ...], with contiguous rows of src_cache's ",
                                cache_.Elements(2), " elements"));
    }
  }

  const Tensor& cache() const { return cache_; }
  const Tensor& rows() const { return rows_; }

  void Fill(int64_t tokens, DType dtype, DType stored, ScaleView scale) const {
    const int size = Size(cache_, cache_.Elements(2));
    const RowsView rows = {rows_.data, dtype, tokens, 1, size, rows_.strides[0]};
    const CacheView cache = {cache_.data, stored, cache_.shape[0],   Size(cache_, cache_.shape[1]),
                             1,           size,   cache_.strides[0], cache_.strides[1]};
    const PageTablesView tables = {.pages = reinterpret_cast<int32_t*>(table_.data),
                                   .sequences = sequences_,
                                   .max_pages = Size(table_, table_.shape[1]),
                                   .sequence_stride = table_.strides[0],
                                   .page_size = cache.page_size,
                                   .row_starts = reinterpret_cast<int32_t*>(row_starts_.data),
                                   .first_tokens = reinterpret_cast<int32_t*>(first_tokens_.data)};
    if (tokens == 0) return;
    const SlotList slots(rows_, dst_, tokens, /*numbered=*/false);
    Run(cache_.ordinal,
        {{"slots[", "the slot that block_table gives dst["},
         {"its page table", "block_table"},
         {"tables.page_size", "src_cache.page_size"},
         {"tables.", "block_table."},
         {"latent", "dst"},
         {"cache.", "src_cache."}},
        [&](const CacheOps& ops, Stream stream) {
          // With no slots this only checks, so that a refused call queues nothing.
          absl::Status status = GatherHalves(ops, rows, cache, slots.First(0), stream, scale);
          if (status.ok()) status = ops.FindSlots(tables, slots.span(), stream);
          if (!status.ok()) return status;
          return GatherHalves(ops, rows, cache, slots.First(tokens), stream, scale);
        });
  }

 private:
  nb::handle dst_;
  Tensor cache_;
  Tensor rows_;
  Tensor row_starts_;
  int sequences_;
  Tensor table_;
  Tensor first_tokens_;
};

void CpGatherCache(nb::handle src_cache, nb::handle dst, nb::handle block_table,
                   nb::handle cu_seq_lens, int batch_size, nb::handle seq_starts) {
  if (batch_size < 0) Refuse("batch_size is ", batch_size, "; it must not be negative");
  const SequenceGather gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, batch_size);
  const Tensor& rows = gather.rows();
  if (rows.type != gather.cache().type) rows.Refuse("it must be of src_cache's dtype");
  gather.Fill(rows.shape[0], BitsType(rows), BitsType(rows), {});
}

void GatherAndMaybeDequantCache(nb::handle src_cache, nb::handle dst, nb::handle block_table,
                                nb::handle cu_seq_lens, nb::handle /*token_to_seq*/,
                                int64_t num_tokens, const std::string& kv_cache_dtype,
                                nb::handle scale, nb::handle seq_starts) {
  const SequenceGather gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, std::nullopt);
  const Tensor& rows = gather.rows();
  if (num_tokens < 0 || num_tokens > rows.shape[0]) {
    Refuse("num_tokens is ", num_tokens, "; it must be from 0 to dst's ", rows.shape[0], " rows");
  }
  const DType dtype = FloatType(rows);
  const DType stored = StoredType(kv_cache_dtype, dtype);
  ExpectStored(gather.cache(), stored, "this dst and kv_cache_dtype");
  const Scale factor("scale", scale, stored != dtype, dst, rows.ordinal);
  gather.Fill(num_tokens, dtype, stored, factor.view);
}

// The fp8 tensor is taken for a cache with one long row to a page, and a shorter one at its end.
void ConvertFp8(nb::handle output, nb::handle input, nb::handle scale,
                const std::string& kv_dtype) {
  constexpr int kRowElements = 4096;
  const bool e5m2 = Choose("kv_dtype", kv_dtype, {"fp8", "fp8_e4m3", "fp8_e5m2"}) == 2;
  const DType fp8 = e5m2 ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
  const Tensor given = Tensor::Read("output", output);
  const Tensor from = Contiguous("input", input);
  given.ExpectWritable();
  given.ExpectOn(from.ordinal);
  if (given.shape != from.shape) given.Refuse("it must have the shape of input");
  const bool quantizes = given.bytes() == 1;
  if (quantizes == (from.bytes() == 1)) given.Refuse("either it or input must be of fp8 or uint8");
  ExpectStored(quantizes ? given : from, fp8, "this kv_dtype");
  const DType dtype = FloatType(quantizes ? from : given);
  const int64_t elements = from.Elements();
  const SlotList slots(given, output, elements / kRowElements + 1, /*numbered=*/true);
  if (!from.IsContiguous()) from.Refuse("it must be contiguous");
  // vLLM's scale is a number here, so it may be one of NumPy's.
  double number = 0;
  const bool is_number = !nb::hasattr(scale, "__dlpack__") && nb::try_cast(scale, number);
  const Scale factor("scale", is_number ? nb::cast(number) : nb::borrow(scale), /*converts=*/true,
                     output, from.ordinal);

  const nb::object dense = output.attr("contiguous")();
  const Tensor to = Tensor::Read("output", dense);
  Run(from.ordinal, {}, [&](const CacheOps& ops, Stream stream) {
    const auto convert = [&](int64_t first, int64_t count, int size) {
      if (count == 0 || size == 0) return absl::OkStatus();
      std::byte* values = (quantizes ? from : to).data + first * DTypeBytes(dtype);
      const RowsView rows = RowsView::Dense(values, dtype, count, 1, size);
      const RowsView none = RowsView::Dense(values, dtype, count, 1, 0);
      const CacheView codes = {(quantizes ? to : from).data + first, fp8, count, 1, 1, size, size};
      const IndexList list = slots.First(count);
      return quantizes ? ops.ConcatAndCache(rows, none, codes, list, stream, factor.view)
                       : ops.GatherAndSplit(rows, none, codes, list, stream, factor.view);
    };
    const int rest = static_cast<int>(elements % kRowElements);
    const absl::Status status = convert(0, elements / kRowElements, kRowElements);
    return status.ok() ? convert(elements - rest, 1, rest) : status;
  });
  if (!dense.is(output)) output.attr("copy_")(dense);
}

}  // namespace

void BindCacheGathers(nb::module_& module) {
  Define(module, "cp_gather_cache", CpGatherCache, "src_cache"_a, "dst"_a, "block_table"_a,
         "cu_seq_lens"_a, "batch_size"_a, "seq_starts"_a = nb::none());
  Define(module, "gather_and_maybe_dequant_cache", GatherAndMaybeDequantCache, "src_cache"_a,
         "dst"_a, "block_table"_a, "cu_seq_lens"_a, "token_to_seq"_a.none(), "num_tokens"_a,
         "kv_cache_dtype"_a = "auto", "scale"_a = nb::none(), "seq_starts"_a = nb::none());
  Define(module, "convert_fp8", ConvertFp8, "output"_a, "input"_a, "scale"_a.none() = 1.0,
         "kv_dtype"_a = "fp8");
}

}  // namespace kvtier::python
