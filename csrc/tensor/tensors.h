// Reads torch tensors through DLPack's C exchange table, which needs no libtorch.
//
// Python has checked the user's arguments and explained any mistake. The checks here only keep
// every access inside its tensor, whatever happened to that tensor since.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "tensor/ids.h"

namespace robustops {

using Object = pybind11::handle;

namespace dlpack {

// The leading fields of DLTensor and DLPackExchangeAPI, in major version 1 of the standard.
struct Tensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*describe)(void* object, Tensor* tensor);
};

inline const Exchange* exchange = nullptr;

inline void connect() {
  const auto tensor_type = pybind11::module_::import("torch").attr("Tensor");
  exchange =
      pybind11::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<Exchange>();
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  if (exchange == nullptr) throw std::runtime_error("this torch does not offer DLPack version 1");
}

inline std::optional<DType> element_type(const Tensor& tensor) {
  enum { kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBool = 6 };
  switch (tensor.kind << 8 | tensor.bits) {
    case kFloat << 8 | 64:
      return DType::Float64;
    case kFloat << 8 | 32:
      return DType::Float32;
    case kFloat << 8 | 16:
      return DType::Float16;
    case kBrainFloat << 8 | 16:
      return DType::BFloat16;
    case kInt << 8 | 64:
      return DType::Int64;
    case kInt << 8 | 32:
      return DType::Int32;
    case kInt << 8 | 16:
      return DType::Int16;
    case kInt << 8 | 8:
      return DType::Int8;
    case kUnsigned << 8 | 8:
    case kBool << 8 | 8:
      return DType::UInt8;
    default:
      return {};
  }
}

}  // namespace dlpack

// Whether a tensor has been in the user's hands, or was allocated for this call.
enum class Origin { Given, Fresh };

// A CPU tensor of at most three dimensions, or None, which converts to absent operands.
// The caller keeps the tensor alive, and holds the GIL.
class TensorView {
 public:
  TensorView(Object object, const char* name, Origin origin = Origin::Given)
      : name_(name), is_none_(object.is_none()) {
    if (is_none_) return;
    dlpack::Tensor tensor;
    if (dlpack::exchange->describe(object.ptr(), &tensor) != 0) throw pybind11::error_already_set();
    const auto dtype = dlpack::element_type(tensor);
    if (tensor.device_type != 1) refuse("on the CPU");
    if (!dtype || tensor.ndim > 3) refuse("real, with at most three dimensions");
    operand_.dtype = *dtype;
    ndim_ = tensor.ndim;
    int64_t extent = 1;
    for (int d = 0; d < ndim_; ++d) {
      size_ *= shape_[d] = tensor.shape[d];
      strides_[d] = tensor.strides[d];
      extent += (shape_[d] - 1) * strides_[d];
    }
    if (size_ == 0) return;
    if (tensor.data == nullptr || (origin == Origin::Given && !is_stored(object, extent))) {
      throw std::invalid_argument("the storage of " + std::string(name) +
                                  " has been freed or shrunk");
    }
    operand_.data = tensor.data + tensor.byte_offset;
  }

  int ndim() const { return ndim_; }
  int64_t size() const { return size_; }
  int64_t size(int dimension) const { return shape_[dimension]; }
  DType dtype() const { return operand_.dtype; }
  bool is_floating() const { return dtype() < DType::Int64; }

  Matrix matrix(const Shape& shape) const {
    if (is_none_) return {};
    if (shape_[0] != shape.samples || shape_[1] != shape.classes || shape_[2] != shape.positions) {
      refuse("of the shape of the logits");
    }
    return Matrix(operand_, strides_, shape);
  }

  Array dense(int64_t size) const {
    if (is_none_) return {};
    if (size_ != size || !is_dense())
      refuse("contiguous, with " + std::to_string(size) + " values");
    return {operand_, 1};
  }

  // A scalar, which repeats, or a vector with any stride.
  Array strided(int64_t size) const {
    if (ndim_ > 1 || (ndim_ == 1 && size_ != size)) return dense(size);
    return {operand_, strides_[0]};
  }

  template <class T>
  T* values(int64_t size) const {
    if (!is_none_ && dtype() != kTypeCode<T>) refuse("of its usual type");
    return static_cast<T*>(dense(size).data);
  }

  // As `values`, for an operand that cannot be None.
  template <class T>
  T* required(int64_t size) const {
    if (is_none_) refuse("a tensor");
    return values<T>(size);
  }

  [[noreturn]] void refuse(const std::string& expected) const {
    throw std::invalid_argument(std::string(name_) + " must be " + expected +
                                "; was it replaced or changed in place?");
  }

 private:
  bool is_dense() const {
    int64_t expected = 1;
    for (int d = ndim_ - 1; d >= 0; expected *= shape_[d--]) {
      if (shape_[d] > 1 && strides_[d] != expected) return size_ == 0;
    }
    return true;
  }

  static pybind11::object call(Object object, PyObject* method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method);
    if (result == nullptr) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  // DLPack does not describe the storage, which FSDP and others resize under a tensor.
  bool is_stored(Object object, int64_t extent) const {
    static PyObject* const kStorage = PyUnicode_InternFromString("untyped_storage");
    static PyObject* const kBytes = PyUnicode_InternFromString("nbytes");
    static PyObject* const kOffset = PyUnicode_InternFromString("storage_offset");
    const int64_t end = call(object, kOffset).cast<int64_t>() + extent;
    return end * operand_.element_bytes() <= call(call(object, kStorage), kBytes).cast<int64_t>();
  }

  const char* name_;
  bool is_none_;
  Operand operand_;
  int ndim_ = 0;
  int64_t size_ = 1, shape_[3] = {1, 1, 1}, strides_[3] = {0, 0, 0};
};

// A field of one of the named tuples in robustops/kernels/interface.py.
inline Object field(Object record, int place) {
  PyObject* value = PyTuple_GetItem(record.ptr(), place);
  if (value == nullptr) throw pybind11::error_already_set();
  return value;
}

// One id per row, or one per sample of `positions` rows.
inline Grouping read_grouping(Object group, int64_t groups, int64_t samples, int64_t positions) {
  const TensorView ids(group, "group");
  const bool is_per_sample = ids.ndim() == 1;
  return {ids.dense(is_per_sample ? samples : samples * positions), groups,
          is_per_sample ? positions : 1};
}

}  // namespace robustops
