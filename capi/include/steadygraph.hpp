// steadygraph for C++17: the functions of steadygraph.h as methods, with handles that free
// themselves and errors that are thrown. That header describes each of them.
#ifndef STEADYGRAPH_HPP
#define STEADYGRAPH_HPP

#include <steadygraph.h>

#include <initializer_list>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace sg {

class Error : public std::runtime_error {
 public:
  Error(sg_status kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  sg_status kind() const noexcept { return kind_; }

 private:
  sg_status kind_;
};

inline void check(sg_status status) {
  if (status != SG_OK) throw Error(status, sg_last_error());
}

// A borrowed array, like C++20's std::span<const T>. A braced list lasts only as an argument.
template <class T>
class Span {
 public:
  Span(const T* data, size_t size) : data_(data), size_(size) {}
  Span(const std::initializer_list<T>& list) : Span(std::data(list), list.size()) {}
  template <class Container, class = decltype(std::data(std::declval<const Container&>()))>
  Span(const Container& items) : Span(std::data(items), std::size(items)) {}

  const T* data() const { return data_; }
  size_t size() const { return size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  const T& operator[](size_t index) const { return data_[index]; }

 private:
  const T* data_;
  size_t size_;
};

template <class T>
constexpr sg_dtype dtype_of() {
  if constexpr (std::is_same_v<T, float>) return SG_F32;
  else if constexpr (std::is_same_v<T, double>) return SG_F64;
  else if constexpr (std::is_same_v<T, bool>) return SG_BOOL;
  else if constexpr (std::is_same_v<T, uint8_t>) return SG_U8;
  else if constexpr (std::is_same_v<T, int32_t>) return SG_I32;
  else {
    static_assert(std::is_same_v<T, int64_t>, "tensors cannot hold this type");
    return SG_I64;
  }
}

// Views an array, a vector or a Span as a tensor. It copies nothing.
template <class Container>
sg_tensor_view view(const Container& values, Span<size_t> shape, const char* name = nullptr) {
  using T = std::remove_cv_t<std::remove_pointer_t<decltype(std::data(values))>>;
  sg_tensor_view tensor{name, dtype_of<T>(), std::data(values), std::size(values) * sizeof(T),
                        shape.size(), {}};
  // The library refuses a rank that is too high.
  for (size_t axis = 0; axis < shape.size() && axis < SG_MAX_RANK; axis++) {
    tensor.shape[axis] = shape[axis];
  }
  return tensor;
}

// A tensor's elements, which must be of type T.
template <class T>
Span<T> as_span(const sg_tensor_view& tensor) {
  if (tensor.dtype != dtype_of<T>()) {
    throw Error(SG_INVALID_ARGUMENT, "the tensor's elements are of another type");
  }
  return {static_cast<const T*>(tensor.data), tensor.size_bytes / sizeof(T)};
}

struct Outputs : sg_outputs {
  const sg_tensor_view& get(size_t position) const {
    if (position < count) return tensors[position];
    throw Error(SG_INVALID_ARGUMENT, "there is no output " + std::to_string(position));
  }

  const sg_tensor_view& named(std::string_view name) const {
    for (const sg_tensor_view& tensor : Span<sg_tensor_view>(tensors, count)) {
      if (name == tensor.name) return tensor;
    }
    throw Error(SG_INVALID_ARGUMENT, "there is no output `" + std::string(name) + "`");
  }
};

namespace detail {

template <class T, void (*Free)(T*)>
class Handle {
 public:
  // The C handle, which stays owned by this object.
  T* get() const { return handle_.get(); }

 protected:
  explicit Handle(T* handle) : handle_(handle) {}

 private:
  struct Deleter {
    void operator()(T* handle) const { Free(handle); }
  };
  std::unique_ptr<T, Deleter> handle_;
};

// Calls a function whose last argument takes its result.
template <class T, class Function, class... Arguments>
T result(Function function, Arguments... arguments) {
  T value;
  check(function(arguments..., &value));
  return value;
}

template <class T, class Function, class Owner>
Span<T> list(Function function, Owner* owner) {
  const T* first;
  size_t count;
  check(function(owner, &first, &count));
  return {first, count};
}

}  // namespace detail

class Options : public detail::Handle<sg_options, sg_options_free> {
 public:
  Options() : Handle(detail::result<sg_options*>(sg_options_new)) {}
  Options& threads(size_t count) { return set(sg_options_threads, count); }
  Options& follower_threads(size_t count) { return set(sg_options_follower_threads, count); }
  Options& device(const std::string& name) { return set(sg_options_device, name.c_str()); }
  Options& precision(const std::string& name) { return set(sg_options_precision, name.c_str()); }
  Options& dtype(sg_dtype type) { return set(sg_options_dtype, type); }
  Options& restore_policy(sg_restore_policy to) { return set(sg_options_restore_policy, to); }
  Options& restore_timeout(double seconds) { return set(sg_options_restore_timeout, seconds); }
  Options& poll_interval(double seconds) { return set(sg_options_poll_interval, seconds); }
  Options& seed(uint64_t number) { return set(sg_options_seed, number); }
  Options& initial_weights(bool has_them) { return set(sg_options_initial_weights, has_them); }
  Options& size(const std::string& name, size_t length) {
    return set(sg_options_size, name.c_str(), length);
  }
  Options& carry(const std::string& input, const std::string& output) {
    return set(sg_options_carry, input.c_str(), output.c_str());
  }
  Options& capacity(const std::string& size, size_t most) {
    return set(sg_options_capacity, size.c_str(), most);
  }

 private:
  template <class Function, class... Values>
  Options& set(Function function, Values... values) {
    check(function(get(), values...));
    return *this;
  }
};

class Binding : public detail::Handle<sg_binding, sg_binding_free> {
 public:
  Binding() : Handle(detail::result<sg_binding*>(sg_binding_new)) {}
  Binding& select(const std::string& branch) { return add(sg_binding_select, branch); }
  Binding& rename(const std::string& key_prefix, const std::string& variable_prefix) {
    return add(sg_binding_rename, key_prefix, variable_prefix);
  }
  Binding& tie(const std::string& key, const std::string& variable) {
    return add(sg_binding_tie, key, variable);
  }
  Binding& ignore(const std::string& name) { return add(sg_binding_ignore, name); }
  Binding& transpose(const std::string& name) { return add(sg_binding_transpose, name); }
  Binding& only(const std::string& name) { return add(sg_binding_only, name); }
  Binding& keep(const std::string& name) { return add(sg_binding_keep, name); }
  Binding& allow_infinite(const std::string& name) { return add(sg_binding_allow_infinite, name); }

 private:
  template <class Function, class... Names>
  Binding& add(Function function, const Names&... names) {
    check(function(get(), names.c_str()...));
    return *this;
  }
};

class Session : public detail::Handle<sg_session, sg_session_free> {
 public:
  Outputs run(Span<sg_tensor_view> inputs) {
    return detail::result<Outputs>(sg_session_run, get(), inputs.data(), inputs.size());
  }
  void reserve(Span<sg_size> sizes) {
    check(sg_session_reserve(get(), sizes.data(), sizes.size()));
  }
  void trim() { check(sg_session_trim(get())); }
  void seed(uint64_t number) { check(sg_session_seed(get(), number)); }
  sg_version pin() { return detail::result<sg_version>(sg_session_pin, get()); }
  void unpin() { check(sg_session_unpin(get())); }
  void on_swap(sg_on_swap policy, uint64_t runs = 0) {
    check(sg_session_on_swap(get(), policy, runs));
  }
  void reset_state() { check(sg_session_reset_state(get())); }
  void reset_state_of(size_t environment) { check(sg_session_reset_state_of(get(), environment)); }
  void reset_state_where(Span<bool> done) {
    check(sg_session_reset_state_where(get(), done.data(), done.size()));
  }
  Span<sg_tensor_view> state() { return detail::list<sg_tensor_view>(sg_session_state, get()); }
  void set_state(Span<sg_tensor_view> tensors) {
    check(sg_session_set_state(get(), tensors.data(), tensors.size()));
  }

 private:
  friend class Model;
  explicit Session(sg_session* handle) : Handle(handle) {}
};

// It follows until it is destroyed.
class [[nodiscard]] Follower : public detail::Handle<sg_follower, sg_follower_free> {
 public:
  sg_follow_status status() const {
    return detail::result<sg_follow_status>(sg_follower_status, get());
  }
  sg_follow_update wait_newer(uint64_t sequence, double seconds) const {
    return detail::result<sg_follow_update>(sg_follower_wait_newer, get(), sequence, seconds);
  }
  sg_follow_update wait_for(uint64_t step, double seconds) const {
    return detail::result<sg_follow_update>(sg_follower_wait_for, get(), step, seconds);
  }

 private:
  friend class Model;
  explicit Follower(sg_follower* handle) : Handle(handle) {}
};

class Model : public detail::Handle<sg_model, sg_model_free> {
 public:
  static Model load(const std::string& path, const Options& options = {}) {
    return Model(detail::result<sg_model*>(sg_model_load, path.c_str(), options.get()));
  }
  static Model load_bytes(const void* bytes, size_t size_bytes, const Options& options = {}) {
    return Model(detail::result<sg_model*>(sg_model_load_bytes, bytes, size_bytes, options.get()));
  }

  Span<sg_tensor_info> inputs() const { return describe(sg_model_inputs); }
  Span<sg_tensor_info> outputs() const { return describe(sg_model_outputs); }
  Span<sg_tensor_info> state() const { return describe(sg_model_state); }
  Span<sg_tensor_info> variables() const { return describe(sg_model_variables); }
  sg_version version() const { return detail::result<sg_version>(sg_model_version, get()); }
  Session session() const { return Session(detail::result<sg_session*>(sg_model_session, get())); }
  void trim() const { check(sg_model_trim(get())); }

  sg_restore_report restore(const std::string& checkpoint, const Binding& binding = {}) const {
    return restoring(sg_model_restore, binding, checkpoint.c_str());
  }
  sg_restore_report restore_bytes(const void* bytes, size_t size_bytes,
                                  const Binding& binding = {}) const {
    return restoring(sg_model_restore_bytes, binding, bytes, size_bytes);
  }
  sg_restore_report assign(Span<sg_tensor_view> tensors, const Binding& binding = {}) const {
    return restoring(sg_model_assign, binding, tensors.data(), tensors.size());
  }
  Follower follow(const std::string& location, const sg_follow_options& options = {}) const {
    return Follower(
        detail::result<sg_follower*>(sg_model_follow, get(), location.c_str(), &options));
  }

 private:
  explicit Model(sg_model* handle) : Handle(handle) {}

  template <class Function>
  Span<sg_tensor_info> describe(Function function) const {
    return detail::list<sg_tensor_info>(function, get());
  }

  template <class Function, class... Source>
  sg_restore_report restoring(Function function, const Binding& binding, Source... source) const {
    return detail::result<sg_restore_report>(function, get(), source..., binding.get());
  }
};

}  // namespace sg

#endif  // STEADYGRAPH_HPP
