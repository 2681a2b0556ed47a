// The call path is a cache in front of runtime/dispatch.py. It runs a call that it can prove to be like one that
// Python has passed, and hands any other to Python, which raises the error or returns a plan.
#ifndef TILEWHEEL_CALL_H
#define TILEWHEEL_CALL_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "dlpack.h"
#include "tilewheel_steps.h"

#define TW_MAX_PARAMETERS 64  // and Dims
#define TW_UNKNOWN (-1)

typedef enum { TW_RAISED = -1, TW_DOUBTED, TW_PASSED } tw_verdict;

typedef struct tw_extent {
  int operation;  // 'n' is a number, 'd' the Dim at that index, 'b' a whole Batch, and + - * / combine the sides
  int64_t value;
  struct tw_extent* sides;
} tw_extent;

typedef struct {
  PyObject *name, *fallback;
  int rank;  // -1 for a scalar
  tw_extent shape[TW_MAX_RANK];
  int keyword_only, optional, written;
  int role;  // one of those below, or the index of the Dim that this keyword gives
} tw_parameter;

// The last is for a flag or a dtype, whose very value belongs to the plan.
enum { TW_PLAIN = -1, TW_MAY_BE_NONE = -2, TW_PICKS = -3 };

typedef struct {
  int rank;  // TW_UNKNOWN at first
  int64_t shape[TW_MAX_RANK];
} tw_batch;

typedef struct {
  uint64_t key;  // of an operand's dtype, and 1 for another argument that may be left out; 0 if it is
  PyObject *dtype, *picked;
  int code, bytes, covered, is_taken;
  double overflow;
  unsigned long long aliases;  // a bit for each input that this output may be
} tw_slot;

// What holds for all calls with the same dtypes, device and fixed extents.
typedef struct tw_plan {
  struct tw_plan* next;
  tw_sequence* sequence;
  tw_device device;
  int program_dim_count;
  int32_t fixed[TW_MAX_PARAMETERS];
  uint8_t program_dims[TW_MAX_PARAMETERS];
  tw_slot slots[];
} tw_plan;

// As in runtime/libraries.py.
enum { TW_FOREIGN, TW_NUMPY, TW_NUMPY_SCALAR, TW_DLPACK, TW_TORCH };

typedef struct tw_library {
  struct tw_library* next;
  PyObject *type, *python, *export, *allocate, *note_writes;
  PyObject *grad_enabled, *is_negated, *is_transforming;  // None, but for PyTorch
  const dl_exchange* exchange;
  int kind;
  bool mutable;
} tw_library;

// A kernel as Python holds it. All after `weak_references` is filled at the first call.
typedef struct {
  PyObject_HEAD
  PyObject* (*vectorcall)(PyObject*, PyObject* const*, size_t, PyObject*);
  PyObject *dict, *weak_references;
  PyObject *name, *libraries, *allocate, *requires_grad;
  int parameter_count, dim_count, has_batches;
  tw_parameter* parameters;
  // Both lists only grow, so an entry stays valid while the GIL is released.
  tw_plan* plans;
  tw_library* known_libraries;
} tw_caller;

typedef struct {
  PyObject* object;  // borrowed; NULL if omitted
  PyObject* owned;   // the capsule that keeps it exported
  PyObject* made;    // an output that this call allocated
  const tw_library* library;
  tw_tensor* tensor;  // NULL for a scalar
  uint64_t key;
  tw_device device;
  bool writable, is_merged;
} tw_argument;

// Newer headers expand Py_RETURN_NONE without the increment that Python 3.10 needs.
static inline PyObject* tw_share(PyObject* object) {
  Py_INCREF(object);
  return object;
}

// With up to two arguments. The name is interned, or each call would take a new slot in the type's method cache.
static inline PyObject* tw_call_method(PyObject* self, const char* name, PyObject* first, PyObject* second) {
  PyObject* interned = PyUnicode_InternFromString(name);
  PyObject* result = interned ? PyObject_CallMethodObjArgs(self, interned, first, second, NULL) : NULL;
  Py_XDECREF(interned);
  return result;
}

// plans.c
int tw_read_signature(tw_caller* caller);
void tw_free_plans(tw_caller* caller);
const tw_plan* tw_find_plan(const tw_caller* caller, const tw_argument* arguments, const int64_t* dims,
                            tw_device device);
const tw_plan* tw_add_plan(tw_caller* caller, PyObject* answer, const tw_argument* arguments, tw_device device);
int64_t tw_evaluate(const tw_extent* extent, const int64_t* dims);

// arrays.c
const tw_library* tw_library_of(tw_caller* caller, PyObject* object);
void tw_free_libraries(tw_caller* caller);
tw_verdict tw_read_array(tw_caller* caller, PyObject* object, tw_argument* argument);
tw_verdict tw_check_transforms(const tw_argument* arguments, int count);
int tw_current_stream(const tw_argument* argument, void** stream);
PyObject* tw_device_capsule(const tw_kernel_table* table, tw_device device, const tw_tensor* tensor, int code);

// layout.c
bool tw_settle_layout(tw_tensor* tensor, int element_bytes);
bool tw_surely_apart(const tw_tensor* left, const tw_tensor* right);
bool tw_are_same(const tw_tensor* left, const tw_tensor* right);
bool tw_surely_apart_from_itself(const tw_tensor* tensor);

// batches.c
bool tw_merge_batches(const tw_parameter* parameter, tw_batch* batches, tw_tensor* tensor);
int tw_open_batches(const tw_parameter* parameter, const tw_batch* batches);
bool tw_spread_batches(const tw_parameter* parameter, const tw_batch* batches, tw_tensor* tensor);

// scalars.c
tw_verdict tw_read_scalar(tw_caller* caller, PyObject* object, const tw_slot* slot, tw_scalar* scalar);

// prepared.c
PyObject* tw_prepare(PyObject* module, PyObject* args);

// caller.c
PyObject* tw_vectorcall(PyObject* self, PyObject* const* values, size_t flagged_count, PyObject* keywords);
PyObject* tw_call_with_dict(PyObject* self, PyObject* args, PyObject* kwargs);
void tw_raise(PyObject* name, tw_status status, char* error);

#endif
