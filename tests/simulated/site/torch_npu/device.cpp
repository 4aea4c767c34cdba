// What PyTorch wants of a new device in C++: memory, the current device, generators, and the operators that make views.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <malloc.h>
#include <torch/library.h>

namespace {
using namespace c10;
using at::Tensor;
using std::optional;

constexpr auto NPU = DeviceType::PrivateUse1;
constexpr DeviceIndex DEVICES = 4;
constexpr size_t ALIGNMENT = 512;
thread_local DeviceIndex current = 0;
std::atomic<int64_t> held, peak;

struct Memory : Allocator {
  static void release(void* data) {
    held -= malloc_usable_size(data);
    free(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT) : nullptr;
    if (data) memset(data, 0xff, bytes);  // NaN in every float type
    peak = std::max<int64_t>(peak, held += malloc_usable_size(data));
    return {data, data, &release, Device(NPU, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;

// Work is done as it is launched, so there is one stream, and every event has happened.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return NPU; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {NPU, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Generator : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex index) {
    device_ = {NPU, index < 0 ? current : index};
    key_set_ = DispatchKeySet(DispatchKey::PrivateUse1);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    DeviceGuard guard(storage.device());
    auto data = memory.allocate(bytes);
    if (auto kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};
const bool registered = (SetAllocator(NPU, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor empty(IntArrayRef shape, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &memory, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &memory, DispatchKeySet(DispatchKey::PrivateUse1),
                                           dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& x, IntArrayRef shape, optional<MemoryFormat> format) {
  DeviceGuard guard(x.device());
  return at::native::resize_(x, shape, format);
}

// The same memory, as a host tensor that keeps it alive.
Tensor on_host(const Tensor& x) {
  DataPtr data(x.storage().mutable_data(), new Storage(x.storage()), [](void* owner) { delete (Storage*)owner; }, kCPU);
  Storage storage(Storage::use_byte_size_t(), x.storage().nbytes(), std::move(data), nullptr, false);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), x.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  return view;
}

TORCH_LIBRARY(simulated, m) {
  m.def("on_host(Tensor x) -> Tensor", on_host);
  m.def("held() -> int", [] { return held.load(); });
  m.def("peak(bool reset) -> int", [](bool reset) { return reset ? peak = held.load() : peak.load(); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  // As with CUDA, a parameter keeps its identity when its data moves between the host and the device.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor& a, const Tensor& b) {
    auto dense = [](const Tensor& x) { return (x.is_cpu() || x.is_privateuseone()) && !x.key_set().has(DispatchKey::Python); };
    return a.key_set() == b.key_set() || (dense(a) && dense(b));
  });
}
}  // namespace
