// One call, from Python's arguments to the backend's launch.
#include "call.h"

#include <pthread.h>
#include <time.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

// The values of the keywords follow the positional ones.
typedef struct {
  PyObject *const *values, *keywords;
  Py_ssize_t count, keyword_count;
} given;

typedef struct {
  tw_caller* caller;
  tw_argument* arguments;
  const tw_argument* first;  // the first operand given: its library makes the outputs and names the stream
  const tw_plan* plan;
  int64_t dims[TW_MAX_PARAMETERS];
  tw_batch* batches;  // by the index of the Dim; NULL if the kernel has none
  tw_call call;
  tw_run run;
  bool must_wait;
} frame;

#define FOR_PARAMETERS(f)                                  \
  const tw_parameter* parameter = (f)->caller->parameters; \
  tw_argument* argument = (f)->arguments;                  \
  for (int i = 0; i < (f)->caller->parameter_count; i++, parameter++, argument++)

void tw_raise(PyObject* name, tw_status status, char* error) {
  error[TW_ERROR_SIZE - 1] = 0;
  PyObject* kind = status == TW_NO_MEMORY      ? PyExc_MemoryError
                   : status == TW_BAD_ARGUMENT ? PyExc_ValueError
                   : status == TW_BAD_INDEX    ? PyExc_IndexError
                                               : PyExc_RuntimeError;
  PyErr_Format(kind, "%U: %s", name, *error ? error : "the backend failed and gave no reason");
}

static int parameter_named(const tw_caller* caller, PyObject* keyword) {
  for (int i = 0; i < caller->parameter_count; i++)
    if (caller->parameters[i].name == keyword) return i;
  for (int i = 0; PyUnicode_Check(keyword) && i < caller->parameter_count; i++)
    if (!PyUnicode_Compare(caller->parameters[i].name, keyword)) return i;
  return -1;
}

static tw_verdict bind(frame* f, const given* call) {
  const Py_ssize_t count = call->count;
  if (count > f->caller->parameter_count || (count && f->caller->parameters[count - 1].keyword_only)) return TW_DOUBTED;
  for (Py_ssize_t i = 0; i < count; i++) f->arguments[i].object = call->values[i];
  for (Py_ssize_t i = 0; i < call->keyword_count; i++) {
    const int index = parameter_named(f->caller, PyTuple_GetItem(call->keywords, i));
    if (index < 0 || f->arguments[index].object) return TW_DOUBTED;
    f->arguments[index].object = call->values[count + i];
  }
  FOR_PARAMETERS(f) {
    if (!argument->object && !parameter->optional) return TW_DOUBTED;
    if (!argument->object) argument->object = parameter->fallback;
    const bool may_be_left_out = argument->tensor || parameter->role != TW_PLAIN;
    if (argument->object == Py_None && parameter->optional && may_be_left_out) argument->object = NULL;
    if (may_be_left_out) argument->key = argument->object != NULL;
  }
  return TW_PASSED;
}

// An operand with several Batches waits until others have told all but one.
static bool merge_batches(frame* f) {
  for (int dim = 0; dim < f->caller->dim_count; dim++) f->batches[dim].rank = TW_UNKNOWN;
  for (bool is_waiting = true, has_moved; is_waiting;) {
    is_waiting = has_moved = false;
    FOR_PARAMETERS(f) {
      if (!argument->tensor || !argument->object || argument->is_merged) continue;
      if (tw_open_batches(parameter, f->batches) > 1) is_waiting = true;
      else if (!tw_merge_batches(parameter, f->batches, argument->tensor)) return false;
      else has_moved = argument->is_merged = true;
    }
    if (is_waiting && !has_moved) return false;
  }
  return true;
}

// The last to give a Dim wins here, and `check_arguments` holds the operands to it. Keywords come last.
static tw_verdict read_dims(frame* f) {
  for (int dim = 0; dim < f->caller->dim_count; dim++) f->dims[dim] = TW_UNKNOWN;
  FOR_PARAMETERS(f) {
    if (!argument->object) continue;
    if (argument->tensor && argument->tensor->rank != parameter->rank) return TW_DOUBTED;
    for (int axis = 0; axis < parameter->rank; axis++)
      if (parameter->shape[axis].operation == 'd' || parameter->shape[axis].operation == 'b')
        f->dims[parameter->shape[axis].value] = argument->tensor->shape[axis];
    if (parameter->role < 0) continue;
    const Py_ssize_t extent = PyBool_Check(argument->object) ? -1 : PyNumber_AsSsize_t(argument->object, NULL);
    if (extent < 0 || extent > INT32_MAX) return PyErr_Clear(), TW_DOUBTED;
    f->dims[parameter->role] = extent;
  }
  return TW_PASSED;
}

// Reads the operands that were given, and from them the device and the Dims.
static tw_verdict read_operands(frame* f) {
  FOR_PARAMETERS(f) {
    if (!argument->tensor || !argument->object) continue;
    const tw_verdict verdict = tw_read_array(f->caller, argument->object, argument);
    if (verdict != TW_PASSED) return verdict;
    if (!f->first) f->first = argument, f->call.device = argument->device;
    if (argument->device.type != f->call.device.type || argument->device.id != f->call.device.id) return TW_DOUBTED;
    if (parameter->written && !argument->writable) return TW_DOUBTED;
  }
  if (f->batches && !merge_batches(f)) return TW_DOUBTED;
  return read_dims(f);
}

// Checks all that the plan does not vouch for, and gives omitted operands their shapes.
static tw_verdict check_arguments(frame* f, tw_tensor* tensors, tw_scalar* scalars) {
  for (int dim = 0; dim < f->caller->dim_count; dim++)
    if (f->dims[dim] == TW_UNKNOWN) f->dims[dim] = f->plan->fixed[dim] == TW_UNKNOWN ? 0 : f->plan->fixed[dim];
  // A Batch that no operand gave has one extent.
  for (int dim = 0; f->batches && dim < f->caller->dim_count; dim++)
    if (f->batches[dim].rank == TW_UNKNOWN) f->batches[dim].rank = 1, f->batches[dim].shape[0] = f->dims[dim];
  FOR_PARAMETERS(f) {
    if (!f->plan->slots[i].is_taken) {
      argument->tensor = NULL;
      continue;
    }
    // Those after an absent operand move up.
    if (argument->tensor && argument->tensor != tensors) *tensors = *argument->tensor;
    tw_tensor* tensor = argument->tensor = argument->tensor ? tensors++ : NULL;
    if (!tensor) {
      const tw_verdict verdict = tw_read_scalar(f->caller, argument->object, &f->plan->slots[i], scalars++);
      if (verdict != TW_PASSED) return verdict;
      continue;
    }
    tensor->rank = parameter->rank;
    for (int axis = 0; axis < parameter->rank; axis++) {
      const int64_t extent = tw_evaluate(&parameter->shape[axis], f->dims);
      if (extent < 0 || extent > INT32_MAX || (argument->object && tensor->shape[axis] != extent)) return TW_DOUBTED;
      tensor->shape[axis] = extent;
    }
    if (argument->object && !tw_settle_layout(tensor, f->plan->slots[i].bytes)) return TW_DOUBTED;
    if (!argument->object && f->batches) {
      tw_tensor spread = *tensor;
      if (!tw_spread_batches(parameter, f->batches, &spread)) return TW_DOUBTED;
    }
  }
  return TW_PASSED;
}

static bool surely_no_overlap(const frame* f) {
  FOR_PARAMETERS(f) {
    if (!parameter->written || !argument->object) continue;
    if (!tw_surely_apart_from_itself(argument->tensor)) return false;
    for (int j = 0; j < f->caller->parameter_count; j++) {
      const tw_argument* other = &f->arguments[j];
      if (j == i || !other->tensor || !other->object || tw_surely_apart(argument->tensor, other->tensor)) continue;
      if (!(f->plan->slots[i].aliases >> j & 1 && tw_are_same(argument->tensor, other->tensor))) return false;
    }
  }
  return true;
}

static int choose_stream(frame* f) {
  if (f->call.device.type == TW_DEVICE_CPU) return 0;
  const int is_told = tw_current_stream(f->first, &f->call.stream);
  if (is_told < 0) return -1;
  f->must_wait = !is_told;
  FOR_PARAMETERS(f) {
    if (!argument->tensor || !argument->object || argument->library->python == f->first->library->python) continue;
    // Its library works on another stream, so the launch follows that library's work and ends before its next.
    f->must_wait = true;
    PyObject* stream = PyLong_FromVoidPtr(f->call.stream);
    PyObject* done =
        stream ? tw_call_method(argument->library->python, "order_before", argument->object, stream) : NULL;
    Py_XDECREF(stream);
    if (!done) return -1;
    Py_DECREF(done);
  }
  return 0;
}

static PyObject* allocate_on_device(frame* f, tw_tensor* tensor, const tw_slot* slot) {
  const tw_kernel_table* table = f->plan->sequence->tables[0];
  if (!table->allocate || !table->release)
    return PyErr_Format(PyExc_TypeError, "%U: cannot allocate an output for this array library; pass it",
                        f->caller->name);
  int64_t bytes = slot->bytes;
  for (int axis = tensor->rank - 1; axis >= 0; axis--) {
    tensor->strides[axis] = bytes;
    if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return PyErr_NoMemory();
  }
  tensor->data = NULL;
  const tw_status status = bytes ? table->allocate(&f->call, (size_t)bytes, &tensor->data) : TW_OK;
  if (status != TW_OK) return tw_raise(f->caller->name, status, f->call.error), NULL;
  tensor->element_bytes = slot->bytes;
  return tw_device_capsule(table, f->call.device, tensor, slot->code);
}

// A new output is dense, so its Batches merge.
static bool settle_output(frame* f, const tw_parameter* parameter, tw_tensor* tensor, const tw_slot* slot) {
  return (!f->batches || tw_merge_batches(parameter, f->batches, tensor)) && tw_settle_layout(tensor, slot->bytes);
}

static int allocate(frame* f, const tw_parameter* parameter, tw_argument* argument, const tw_slot* slot) {
  tw_tensor* tensor = argument->tensor;
  if (f->batches) tw_spread_batches(parameter, f->batches, tensor);
  PyObject* shape = PyTuple_New(tensor->rank);
  for (int axis = 0; shape && axis < tensor->rank; axis++) {
    PyObject* extent = PyLong_FromLongLong(tensor->shape[axis]);
    if (!extent || PyTuple_SetItem(shape, axis, extent)) Py_CLEAR(shape);
  }
  if (!shape) return -1;
  PyObject* like = f->first ? f->first->object : Py_None;
  argument->made = f->first ? PyObject_CallFunctionObjArgs(f->first->library->allocate, like, shape, slot->dtype, NULL)
                            : PyObject_CallFunctionObjArgs(f->caller->allocate, shape, slot->dtype, like, NULL);
  Py_DECREF(shape);
  if (argument->made == Py_None) {
    Py_DECREF(argument->made);
    argument->made = allocate_on_device(f, tensor, slot);
    if (argument->made) settle_output(f, parameter, tensor, slot);
    return argument->made ? 0 : -1;
  }
  if (!argument->made) return -1;
  const tw_verdict verdict = tw_read_array(f->caller, argument->made, argument);
  if (verdict == TW_PASSED && settle_output(f, parameter, tensor, slot)) return 0;
  if (verdict != TW_RAISED)
    PyErr_Format(PyExc_TypeError, "%U: cannot write to the output that %R made", f->caller->name, Py_TYPE(like));
  return -1;
}

// On a device, the caller's library caches scratch, orders it on the stream and keeps it for a captured graph.
// Gives what holds it; None if that is left to `tw_perform`.
static PyObject* borrow_scratch(frame* f) {
  if (!f->run.scratch_bytes || f->call.device.type == TW_DEVICE_CPU) return tw_share(Py_None);
  PyObject* bytes = PyLong_FromSize_t(f->run.scratch_bytes);
  PyObject* pair = bytes ? tw_call_method(f->first->library->python, "scratch", f->first->object, bytes) : NULL;
  Py_XDECREF(bytes);
  if (!pair && PyErr_ExceptionMatches(PyExc_MemoryError)) {
    PyErr_Clear();
    tw_raise(f->caller->name, tw_no_scratch(&f->run), f->call.error);
  }
  if (pair && pair != Py_None) f->run.scratch = PyLong_AsVoidPtr(PyTuple_GetItem(pair, 0));
  return pair;
}

// Runs without the GIL.
static tw_status clear_fresh_outputs(void* context) {
  const frame* f = context;
  FOR_PARAMETERS(f) {
    if (argument->made && !f->plan->slots[i].covered) TW_TRY(tw_clear(&f->run, *argument->tensor));
  }
  return TW_OK;
}

static PyObject* finished_operand(const frame* f, const tw_argument* argument) {
  if (argument->made) {
    if (!f->first || f->first->library->mutable) return tw_share(argument->made);
    return tw_call_method(f->first->library->python, "adopt", f->first->object, argument->made);
  }
  if (argument->library->kind == TW_TORCH) {
    PyObject* written = PyTuple_Pack(1, argument->object);
    PyObject* noted = written ? PyObject_CallFunctionObjArgs(argument->library->note_writes, written, NULL) : NULL;
    Py_XDECREF(written);
    if (!noted) return NULL;
    Py_DECREF(noted);
  }
  return tw_share(argument->object);
}

static PyObject* written_operands(const frame* f) {
  Py_ssize_t count = 0, filled = 0;
  for (int i = 0; i < f->caller->parameter_count; i++)
    count += f->caller->parameters[i].written && f->arguments[i].tensor;
  PyObject* results = count > 1 ? PyTuple_New(count) : NULL;
  if (count > 1 && !results) return NULL;
  FOR_PARAMETERS(f) {
    if (!parameter->written || !argument->tensor) continue;
    PyObject* result = finished_operand(f, argument);
    if (count == 1) return result;
    if (!result || PyTuple_SetItem(results, filled++, result)) {
      Py_DECREF(results);
      return NULL;
    }
  }
  return results ? results : tw_share(Py_None);
}

typedef struct {
  tw_interrupt interrupt;
  PyThreadState* thread;
  double due;  // in seconds; 0 until the first question
  bool has_raised;
} signal_watch;

// Python handles signals nowhere else, and another thread that took the GIL might be ended by an exit.
static bool is_main_thread(void) {
#if defined(__linux__)
  return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
  return pthread_main_np();
#else
  return false;
#endif
}

// Taking the GIL from a busy thread takes 5 ms, so it is done ten times a second.
static bool handle_signals(tw_interrupt* interrupt) {
  signal_watch* watch = (signal_watch*)interrupt;
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const double now = clock.tv_sec + 1e-9 * clock.tv_nsec;
  if (now < watch->due || watch->has_raised) return watch->has_raised;
  if (watch->due && is_main_thread()) {
    PyEval_RestoreThread(watch->thread);
    watch->has_raised = PyErr_CheckSignals() < 0;
    watch->thread = PyEval_SaveThread();
  }
  watch->due = now + 0.1;
  return watch->has_raised;
}

static PyObject* run(frame* f) {
  if (choose_stream(f)) return NULL;
  int32_t dims[TW_MAX_PARAMETERS], faults[f->plan->sequence->fault_count + 1];
  for (int dim = 0; dim < f->plan->program_dim_count; dim++) dims[dim] = (int32_t)f->dims[f->plan->program_dims[dim]];
  f->call.dims = dims;
  tw_status status = tw_rehearse(&f->run, f->plan->sequence, &f->call, faults);
  if (status != TW_OK) return tw_raise(f->caller->name, status, f->call.error), NULL;
  FOR_PARAMETERS(f) {
    if (argument->tensor && !argument->object && allocate(f, parameter, argument, &f->plan->slots[i])) return NULL;
  }
  PyObject* scratch = borrow_scratch(f);
  if (!scratch) return NULL;
  signal_watch watch = {{handle_signals, 0}, PyEval_SaveThread(), 0, false};
  f->call.interrupt = &watch.interrupt;
  status = tw_perform(&f->run, clear_fresh_outputs, f, f->must_wait);
  PyEval_RestoreThread(watch.thread);
  Py_DECREF(scratch);
  if (watch.has_raised) return NULL;
  if (status != TW_OK) return tw_raise(f->caller->name, status, f->call.error), NULL;
  return written_operands(f);
}

// `answer` is the plan that Python gave for these very arguments, if it was asked. Gives NULL with no exception set
// for a call that Python must see.
static PyObject* attempt(tw_caller* caller, const given* call, PyObject* answer) {
  const int count = caller->parameter_count;
  tw_argument arguments[count + 1];
  tw_tensor tensors[count + 1];
  tw_scalar scalars[count + 1];
  char error[TW_ERROR_SIZE];
  error[0] = 0;
  for (int i = 0, operands = 0; i < count; i++)
    arguments[i] = (tw_argument){.tensor = caller->parameters[i].rank < 0 ? NULL : &tensors[operands++]};
  tw_batch batches[caller->has_batches ? caller->dim_count : 1];
  frame f;
  f.batches = caller->has_batches ? batches : NULL;
  f.caller = caller, f.arguments = arguments, f.first = NULL, f.must_wait = false;
  f.call = (tw_call){.operands = tensors, .scalars = scalars, .device = {TW_DEVICE_CPU, 0}, .error = error};

  PyObject* result = NULL;
  if (bind(&f, call) == TW_PASSED && read_operands(&f) == TW_PASSED &&
      (answer || tw_check_transforms(arguments, count) == TW_PASSED)) {
    f.plan = tw_find_plan(caller, arguments, f.dims, f.call.device);
    if (!f.plan && answer) f.plan = tw_add_plan(caller, answer, arguments, f.call.device);
    if (f.plan && check_arguments(&f, tensors, scalars) == TW_PASSED && (answer || surely_no_overlap(&f))) result = run(&f);
  }
  for (int i = 0; i < count; i++) {
    Py_XDECREF(arguments[i].owned);
    Py_XDECREF(arguments[i].made);
  }
  return result;
}

// Dispatcher.resolve for these arguments.
static PyObject* ask_python(PyObject* self, const given* call) {
  PyObject *values = PyTuple_New(call->count + call->keyword_count), *answer;
  if (!values) return NULL;
  for (Py_ssize_t i = 0; i < call->count + call->keyword_count; i++)
    PyTuple_SetItem(values, i, tw_share(call->values[i]));
  answer = tw_call_method(self, "_resolve", values, call->keywords ? call->keywords : Py_None);
  Py_DECREF(values);
  return answer;
}

PyObject* tw_vectorcall(PyObject* self, PyObject* const* values, size_t flagged_count, PyObject* keywords) {
  tw_caller* caller = (tw_caller*)self;
  const given call = {values, keywords, flagged_count & SIZE_MAX >> 1, keywords ? PyTuple_Size(keywords) : 0};
  PyObject* result = caller->plans ? attempt(caller, &call, NULL) : NULL;
  if (result || PyErr_Occurred()) return result;
  PyObject* answer = ask_python(self, &call);
  if (!answer) return NULL;
  if (!PyTuple_Check(answer)) result = PyObject_CallNoArgs(answer);
  else if (caller->parameters || !tw_read_signature(caller)) result = attempt(caller, &call, answer);
  Py_DECREF(answer);
  if (result || PyErr_Occurred()) return result;
  return PyErr_Format(PyExc_ValueError, "%U: an argument cannot be exported, or changed during the call", caller->name);
}

// PyVectorcall_Call, which Python 3.10's stable ABI lacks.
PyObject* tw_call_with_dict(PyObject* self, PyObject* args, PyObject* kwargs) {
  const Py_ssize_t count = PyTuple_Size(args), keyword_count = kwargs ? PyDict_Size(kwargs) : 0;
  PyObject *keywords = keyword_count ? PySequence_Tuple(kwargs) : NULL, *result = NULL;
  if (keyword_count && !keywords) return NULL;
  PyObject** values = PyMem_Calloc(count + keyword_count, sizeof *values);
  if (values) {
    for (Py_ssize_t i = 0; i < count; i++) values[i] = PyTuple_GetItem(args, i);
    for (Py_ssize_t i = count, position = 0; keyword_count && PyDict_Next(kwargs, &position, NULL, values + i);) i++;
    result = tw_vectorcall(self, values, count, keywords);
  }
  PyMem_Free(values);
  Py_XDECREF(keywords);
  return values ? result : PyErr_NoMemory();
}
