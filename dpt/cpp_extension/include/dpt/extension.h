// Custom ops for dpt; see docs/custom-ops.md. Needs C++17, and neither Python nor a library.
#pragma once

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <exception>
#include <initializer_list>

// The C ABI, mirrored in abi.py. Nothing else crosses between dpt and a library.

#define DPT_ABI_VERSION 1

enum { DPT_INPUT, DPT_OUTPUT, DPT_INTEGERS, DPT_FLOATS, DPT_TEXT };
enum { DPT_MOST_AXES = 64 };
// During inference, a size at or below this stands for one that only a run can tell.
#define DPT_UNKNOWN (INT64_MIN / 2)

struct dpt_tensor {
    void *data;  // dense, in row-major order
    int64_t dtype, ndim, *shape;
};

struct dpt_argument {
    const char *name;
    int64_t kind, count;
    void *items;  // dpt_tensor, int64_t, double or char, by kind
};

struct dpt_call {
    void (*function)();
    int64_t count;
    const dpt_argument *arguments;
    void *stream;
    int64_t (*derive)(char operation, int64_t left, int64_t right);  // set only for inference
    char *error;
    int64_t error_size;
};

struct dpt_op {
    const dpt_op *next;
    const char *name, *signature, *whole, *summed;
    int64_t row_wise;
    void (*infer)();
    void (*kernels[2][2][2])();  // [CPU, CUDA][forward, backward][float32, float64]
};

// The C++ face.

struct CUstream_st;

namespace dpt {

enum DType { boolean, uint8, int8, int16, int32, int64, float32, float64 };

inline const char *name_of(DType dtype) {
    const char *names[] = {"bool",  "uint8", "int8",    "int16",
                           "int32", "int64", "float32", "float64"};
    return names[dtype];
}

constexpr DType dtype_of(const bool *) { return boolean; }
constexpr DType dtype_of(const uint8_t *) { return uint8; }
constexpr DType dtype_of(const int8_t *) { return int8; }
constexpr DType dtype_of(const int16_t *) { return int16; }
constexpr DType dtype_of(const int32_t *) { return int32; }
constexpr DType dtype_of(const int64_t *) { return int64; }
constexpr DType dtype_of(const float *) { return float32; }
constexpr DType dtype_of(const double *) { return float64; }

struct Error : std::exception {
    char text[1024];
    const char *what() const noexcept override { return text; }
};

// Throws an Error, formatted as by printf.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char *format, ...) {
    Error error;
    va_list values;
    va_start(values, format);
    vsnprintf(error.text, sizeof error.text, format, values);
    va_end(values);
    throw error;
}

#define DPT_CHECK(condition, ...) ((condition) ? void() : ::dpt::fail(__VA_ARGS__))

inline int axis_of(int axis, int ndim) {
    DPT_CHECK(-ndim <= axis && axis < ndim, "there is no axis %d among %d", axis, ndim);
    return axis < 0 ? axis + ndim : axis;
}

class Input {
  public:
    Input(const char *name, const dpt_tensor *tensor) : name_(name), tensor_(tensor) {}
    DType dtype() const { return DType(tensor_->dtype); }
    int ndim() const { return int(tensor_->ndim); }
    int64_t dim(int axis) const { return tensor_->shape[axis_of(axis, ndim())]; }
    int64_t numel() const {
        int64_t count = 1;
        for (int axis = 0; axis < ndim(); axis++) count *= tensor_->shape[axis];
        return count;
    }
    template <typename T> const T *data() const {
        const T *elements = static_cast<const T *>(tensor_->data);
        DPT_CHECK(dtype_of(elements) == dtype(), "%s holds %s, not %s", name_, name_of(dtype()),
                  name_of(dtype_of(elements)));
        return elements;
    }

  private:
    const char *name_;
    const dpt_tensor *tensor_;
};

// Its elements start as zeros.
struct Output : Input {
    using Input::Input;
    template <typename T> T *data() const { return const_cast<T *>(Input::data<T>()); }
};

// A size in shape inference. An unknown one, such as a batch size, equals every size for now:
// inference runs again once it is known.
class Dim {
  public:
    Dim(int64_t code = 0, const dpt_call *call = nullptr) : code_(code), call_(call) {}
    bool known() const { return code_ > DPT_UNKNOWN; }
    int64_t value() const {
        DPT_CHECK(known(), "shape inference read the value of a size that is not known yet");
        return code_;
    }
    friend bool operator==(Dim a, Dim b) { return !a.known() || !b.known() || a.code_ == b.code_; }
    friend bool operator!=(Dim a, Dim b) { return !(a == b); }
    friend Dim operator+(Dim a, Dim b) { return a.derive('+', b); }
    friend Dim operator-(Dim a, Dim b) { return a.derive('-', b); }
    friend Dim operator*(Dim a, Dim b) { return a.derive('*', b); }
    friend Dim operator/(Dim a, Dim b) {
        DPT_CHECK(b.code_, "shape inference divided by zero");
        return a.derive('/', b);
    }

  private:
    friend class Shapes;
    Dim derive(char operation, Dim other) const {
        if (const dpt_call *call = call_ ? call_ : other.call_)
            return {call->derive(operation, code_, other.code_), call};
        int64_t a = code_, b = other.code_;
        if (operation == '/') return a / b;
        return operation == '+' ? a + b : operation == '-' ? a - b : a * b;
    }
    int64_t code_;
    const dpt_call *call_;
};

class Shape {
  public:
    Shape(std::initializer_list<Dim> dims = {}) {
        for (Dim dim : dims) push_back(dim);
    }
    int ndim() const { return ndim_; }
    Dim &operator[](int axis) { return dims_[axis_of(axis, ndim_)]; }
    Dim operator[](int axis) const { return dims_[axis_of(axis, ndim_)]; }
    void push_back(Dim dim) {
        DPT_CHECK(ndim_ < DPT_MOST_AXES, "a shape has at most %d axes", DPT_MOST_AXES);
        dims_[ndim_++] = dim;
    }
    bool operator==(const Shape &other) const {
        bool equal = ndim_ == other.ndim_;
        for (int axis = 0; equal && axis < ndim_; axis++) equal = dims_[axis] == other.dims_[axis];
        return equal;
    }
    bool operator!=(const Shape &other) const { return !(*this == other); }

  private:
    int ndim_ = 0;
    Dim dims_[DPT_MOST_AXES];
};

// Arguments go by their names in the signature. `index` picks an item of a list.
class Arguments {
  public:
    explicit Arguments(const dpt_call *call) : call_(call) {}
    int64_t count(const char *name) const { return find(name).count; }
    bool has(const char *name) const { return count(name) > 0; }
    template <typename T> T attr(const char *name, int64_t index = 0) const {
        if (find(name).kind == DPT_FLOATS) return T(*item<double>(name, index, DPT_FLOATS));
        return T(*item<int64_t>(name, index, DPT_INTEGERS));
    }
    const char *text(const char *name) const { return item<char>(name, 0, DPT_TEXT); }

  protected:
    const dpt_argument &find(const char *name) const {
        for (int64_t i = 0; i < call_->count; i++)
            if (!strcmp(call_->arguments[i].name, name)) return call_->arguments[i];
        fail("there is no argument named %s", name);
    }
    template <typename T> T *item(const char *name, int64_t index, int kind) const {
        const char *kinds[] = {"an input", "an output", "a number", "a number", "text"};
        const dpt_argument &found = find(name);
        DPT_CHECK(found.kind == kind, "%s is %s, not %s", name, kinds[found.kind], kinds[kind]);
        DPT_CHECK(found.count, "%s was not given", name);
        DPT_CHECK(0 <= index && index < found.count, "%s has no item %lld", name, (long long)index);
        return static_cast<T *>(found.items) + index;
    }
    const dpt_call *call_;
};

// What a kernel is given.
class Call : public Arguments {
  public:
    using Arguments::Arguments;
    Input input(const char *name, int64_t index = 0) const {
        return {name, item<dpt_tensor>(name, index, DPT_INPUT)};
    }
    Output output(const char *name, int64_t index = 0) const {
        return {name, item<dpt_tensor>(name, index, DPT_OUTPUT)};
    }
    CUstream_st *stream() const { return static_cast<CUstream_st *>(call_->stream); }
};

// What shape inference is given. An output that it does not set is like the first input.
class Shapes : public Arguments {
  public:
    using Arguments::Arguments;
    Shape input(const char *name, int64_t index = 0) const {
        const dpt_tensor *tensor = item<dpt_tensor>(name, index, DPT_INPUT);
        Shape shape;
        for (int axis = 0; axis < tensor->ndim; axis++)
            shape.push_back({tensor->shape[axis], call_});
        return shape;
    }
    DType dtype(const char *name, int64_t index = 0) const {
        return DType(item<dpt_tensor>(name, index, DPT_INPUT)->dtype);
    }
    void output(const char *name, const Shape &shape) const {
        dpt_tensor *tensor = item<dpt_tensor>(name, 0, DPT_OUTPUT);
        tensor->ndim = shape.ndim();
        for (int axis = 0; axis < shape.ndim(); axis++) tensor->shape[axis] = shape[axis].code_;
    }
    void output(const char *name, const Shape &shape, DType dtype) const {
        output(name, shape);
        item<dpt_tensor>(name, 0, DPT_OUTPUT)->dtype = dtype;
    }
};

// A pair of kernels is for float32 and float64. One alone serves both.
struct Op : private dpt_op {
    using Kernel = void (*)(Call);
    Op(const char *name, const char *signature)
        : dpt_op{nullptr, name, signature, "", "", 0, {}, {}} {}
    Op &forward(Kernel f32, Kernel f64 = nullptr) { return set(0, 0, f32, f64); }
    Op &backward(Kernel f32, Kernel f64 = nullptr) { return set(0, 1, f32, f64); }
    Op &cuda_forward(Kernel f32, Kernel f64 = nullptr) { return set(1, 0, f32, f64); }
    Op &cuda_backward(Kernel f32, Kernel f64 = nullptr) { return set(1, 1, f32, f64); }
    Op &infer(void (*rule)(Shapes)) { return dpt_op::infer = (void (*)())rule, *this; }
    Op &row_wise() { return dpt_op::row_wise = 1, *this; }
    Op &whole(const char *inputs) { return dpt_op::whole = inputs, *this; }
    Op &summed(const char *outputs) { return dpt_op::summed = outputs, *this; }

  private:
    friend struct Registered;
    Op &set(int device, int direction, Kernel f32, Kernel f64) {
        kernels[device][direction][0] = (void (*)())f32;
        kernels[device][direction][1] = (void (*)())(f64 ? f64 : f32);
        return *this;
    }
};

// Hidden, or all libraries in a process would share one list.
__attribute__((visibility("hidden"))) inline const dpt_op *last_registered = nullptr;

struct Registered : dpt_op {
    Registered(const Op &op) : dpt_op(op) { next = last_registered, last_registered = this; }
};

}  // namespace dpt

#define DPT_OP(name, signature) static ::dpt::Registered dpt_op_##name = ::dpt::Op(#name, signature)

#define DPT_EXPORT extern "C" __attribute__((visibility("default"), used)) inline

DPT_EXPORT int dpt_abi_version() { return DPT_ABI_VERSION; }
DPT_EXPORT const dpt_op *dpt_ops() { return dpt::last_registered; }

// Returns 1, with a message in call->error, if the function threw.
DPT_EXPORT int dpt_invoke(const dpt_call *call) {
    auto failed = [call](const char *text) {
        snprintf(call->error, call->error_size, "%s", *text ? text : "an empty message");
        return 1;
    };
    try {
        if (call->derive) ((void (*)(dpt::Shapes))call->function)(dpt::Shapes(call));
        else ((dpt::Op::Kernel)call->function)(dpt::Call(call));
        return 0;
    } catch (const std::exception &error) {
        return failed(error.what());
    } catch (const char *text) {
        return failed(text);
    } catch (...) {
        return failed("an exception that is not a std::exception");
    }
}
