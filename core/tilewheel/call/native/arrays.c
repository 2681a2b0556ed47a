// Reads arrays without linking to their libraries. Strides are in bytes until tw_settle_layout.
#include "call.h"

// The first fields of PyArray_Descr and PyArrayObject, which NumPy's ABI keeps the same in 1.x and 2.x. This also
// reaches the ml_dtypes arrays that NumPy will not export.
typedef struct {
  PyObject_HEAD
  PyObject* scalar_type;
  char kind, letter, byte_order;
} numpy_dtype;

typedef struct {
  PyObject_HEAD
  char* data;
  int rank;
  intptr_t *shape, *strides;
  PyObject* base;
  numpy_dtype* dtype;
  int flags;
} numpy_array;

enum { NUMPY_WRITEABLE = 0x400, SWAPPED_ORDER = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<' };

static void free_library(tw_library* library) {
  PyObject* held[] = {library->type,        library->python,       library->export,     library->allocate,
                      library->note_writes, library->grad_enabled, library->is_negated, library->is_transforming};
  for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
  PyMem_Free(library);
}

void tw_free_libraries(tw_caller* caller) {
  for (tw_library *library = caller->known_libraries, *next; library; library = next) {
    next = library->next;
    free_library(library);
  }
}

static const dl_exchange* usable_exchange(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
  const dl_exchange* exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  while (exchange && exchange->version.major != 1) exchange = exchange->older;
  return exchange && exchange->borrow ? exchange : NULL;
}

const tw_library* tw_library_of(tw_caller* caller, PyObject* object) {
  PyObject* type = (PyObject*)Py_TYPE(object);
  for (const tw_library* library = caller->known_libraries; library; library = library->next)
    if (library->type == type) return library;

  tw_library* library = PyMem_Calloc(1, sizeof *library);
  if (!library) return PyErr_NoMemory(), NULL;
  PyObject *fields = tw_call_method(caller->libraries, "native_fields", type, NULL), *exchange;
  int mutable;
  if (!fields || !PyArg_ParseTuple(fields, "OiOpOOOOOO", &library->python, &library->kind, &exchange, &mutable,
                                   &library->export, &library->allocate, &library->note_writes, &library->grad_enabled,
                                   &library->is_negated, &library->is_transforming)) {
    Py_XDECREF(fields);
    return PyMem_Free(library), NULL;
  }
  library->type = tw_share(type);
  library->mutable = mutable;
  library->exchange = usable_exchange(exchange);
  PyObject* held[] = {library->python,       library->export,     library->allocate,       library->note_writes,
                      library->grad_enabled, library->is_negated, library->is_transforming};
  for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_INCREF(held[i]);
  Py_DECREF(fields);
  library->next = caller->known_libraries;
  return caller->known_libraries = library;
}

static tw_verdict read_numpy(const numpy_array* array, tw_argument* argument) {
  if (array->rank > TW_MAX_RANK || array->dtype->byte_order == SWAPPED_ORDER) return TW_DOUBTED;
  tw_tensor* tensor = argument->tensor;
  tensor->data = array->data;
  tensor->rank = array->rank;
  for (int axis = 0; axis < array->rank; axis++) {
    tensor->shape[axis] = array->shape[axis];
    tensor->strides[axis] = array->strides[axis];
  }
  argument->key = (uintptr_t)array->dtype->scalar_type;
  argument->device = (tw_device){TW_DEVICE_CPU, 0};
  argument->writable = array->flags & NUMPY_WRITEABLE;
  return TW_PASSED;
}

static tw_device working_device(tw_device device) {
  if (device.type == TW_DEVICE_CPU || device.type == TW_DEVICE_CUDA_HOST || device.type == DL_DEVICE_ROCM_HOST)
    return (tw_device){TW_DEVICE_CPU, 0};
  return device.type == TW_DEVICE_CUDA_MANAGED ? (tw_device){TW_DEVICE_CUDA, device.id} : device;
}

static tw_verdict read_dlpack(const dl_tensor* source, tw_argument* argument) {
  if (source->rank < 0 || source->rank > TW_MAX_RANK) return TW_DOUBTED;
  tw_tensor* tensor = argument->tensor;
  tensor->data = (void*)((uintptr_t)source->data + source->byte_offset);
  tensor->rank = source->rank;
  uint64_t dense = 1;
  for (int axis = source->rank - 1; axis >= 0; axis--) {
    tensor->shape[axis] = source->shape[axis];
    tensor->strides[axis] = (int64_t)((source->strides ? (uint64_t)source->strides[axis] : dense) * (source->bits / 8));
    dense *= (uint64_t)source->shape[axis];
  }
  // Odd, and so no NumPy key.
  argument->key = (uint64_t)source->lanes << 24 | source->code << 16 | source->bits << 8 | 1;
  argument->device = working_device(source->device);
  return TW_PASSED;
}

// Python meets the same failure and words it, unless it is one such as KeyboardInterrupt.
static tw_verdict doubt_failure(void) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return TW_RAISED;
  PyErr_Clear();
  return TW_DOUBTED;
}

static tw_verdict read_capsule(PyObject* object, tw_argument* argument) {
  PyObject* capsule = argument->owned = PyObject_CallFunctionObjArgs(argument->library->export, object, NULL);
  if (!capsule) return doubt_failure();
  // The capsule keeps its name, so it frees the export when the call drops it.
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const dl_versioned* managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->version.major != 1) return TW_DOUBTED;
    argument->writable = !(managed->flags & (DL_READ_ONLY | DL_IS_COPIED));
    return read_dlpack(&managed->tensor, argument);
  }
  const dl_managed* managed = PyCapsule_GetPointer(capsule, "dltensor");
  return managed ? read_dlpack(&managed->tensor, argument) : doubt_failure();
}

// Consumes a Python call's result, which passes if it is False or None.
static tw_verdict unless(PyObject* result) {
  if (!result) return doubt_failure();
  bool passes = result == Py_False || result == Py_None;
  Py_DECREF(result);
  return passes ? TW_PASSED : TW_DOUBTED;
}

// PyTorch exports tensors that require grad, and lazily negated ones, without a word.
static tw_verdict check_torch(const tw_caller* caller, PyObject* object, const tw_argument* argument) {
  tw_verdict verdict = unless(PyObject_GetAttr(object, caller->requires_grad));
  if (verdict == TW_DOUBTED) verdict = unless(PyObject_CallNoArgs(argument->library->grad_enabled));
  if (verdict != TW_PASSED) return verdict;
  return unless(PyObject_CallFunctionObjArgs(argument->library->is_negated, object, NULL));
}

// Tracing and forward-mode differentiation are states of the thread, so one question serves a whole call.
tw_verdict tw_check_transforms(const tw_argument* arguments, int count) {
  bool is_transforming = false;
  for (const tw_argument* argument = arguments; argument < arguments + count; argument++) {
    if (!argument->library || argument->library->kind != TW_TORCH) continue;
    tw_verdict verdict = is_transforming ? TW_DOUBTED : unless(PyObject_CallNoArgs(argument->library->is_transforming));
    if (verdict != TW_DOUBTED) return verdict;
    is_transforming = true;
    verdict = unless(tw_call_method(argument->library->python, "doubts", argument->object, NULL));
    if (verdict != TW_PASSED) return verdict;
  }
  return TW_PASSED;
}

tw_verdict tw_read_array(tw_caller* caller, PyObject* object, tw_argument* argument) {
  const tw_library* library = argument->library = tw_library_of(caller, object);
  if (!library) return TW_RAISED;
  if (library->kind == TW_NUMPY) return read_numpy((numpy_array*)object, argument);
  if (library->kind != TW_DLPACK && library->kind != TW_TORCH) return TW_DOUBTED;
  argument->writable = library->mutable;
  tw_verdict verdict;
  dl_tensor borrowed;
  if (!library->exchange) verdict = read_capsule(object, argument);
  else verdict = library->exchange->borrow(object, &borrowed) ? doubt_failure() : read_dlpack(&borrowed, argument);
  return verdict == TW_PASSED && library->kind == TW_TORCH && !argument->made ? check_torch(caller, object, argument) : verdict;
}

// 1 if the argument's library tells its current stream, 0 if not, and -1 on an error.
int tw_current_stream(const tw_argument* argument, void** stream) {
  const tw_library* library = argument->library;
  if (library->exchange)
    return library->exchange->current_stream(argument->device.type, argument->device.id, stream) ? -1 : 1;
  PyObject* number = PyLong_FromLong(argument->device.id);
  PyObject* told = number ? tw_call_method(library->python, "stream", number, NULL) : NULL;
  Py_XDECREF(number);
  if (!told) return -1;
  bool is_told = told != Py_None;
  if (is_told) *stream = PyLong_AsVoidPtr(told);
  Py_DECREF(told);
  return PyErr_Occurred() ? -1 : is_told;
}

typedef struct {
  dl_managed managed;
  const tw_kernel_table* table;
  int64_t shape[TW_MAX_RANK];
} device_buffer;

// May run on any thread, without the GIL.
static void release_buffer(dl_managed* managed) {
  device_buffer* buffer = (device_buffer*)managed;
  if (managed->tensor.data) buffer->table->release(managed->tensor.device, managed->tensor.data);
  free(buffer);
}

static void drop_capsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) release_buffer(PyCapsule_GetPointer(capsule, "dltensor"));
}

// Takes over a dense tensor whose memory came from `table->allocate`, even if it fails.
PyObject* tw_device_capsule(const tw_kernel_table* table, tw_device device, const tw_tensor* tensor, int code) {
  device_buffer* buffer = calloc(1, sizeof *buffer);
  if (!buffer) {
    if (tensor->data) table->release(device, tensor->data);
    return PyErr_NoMemory();
  }
  buffer->table = table;
  memcpy(buffer->shape, tensor->shape, tensor->rank * sizeof(int64_t));
  buffer->managed.deleter = release_buffer;
  buffer->managed.tensor = (dl_tensor){.data = tensor->data,
                                       .device = device,
                                       .rank = tensor->rank,
                                       .code = code,
                                       .bits = 8 * tensor->element_bytes,
                                       .lanes = 1,
                                       .shape = buffer->shape};
  PyObject* capsule = PyCapsule_New(buffer, "dltensor", drop_capsule);
  if (!capsule) release_buffer(&buffer->managed);
  return capsule;
}
