// The signature and the plans, as runtime/dispatch.py describes them.
#include "call.h"

static int read_extent(PyObject* description, tw_extent* extent) {
  PyObject *left, *right = NULL;
  if (!PyArg_ParseTuple(description, "CO|O", &extent->operation, &left, &right)) return -1;
  if (!right) {
    extent->value = PyLong_AsLongLong(left);
    if (!PyErr_ExceptionMatches(PyExc_OverflowError)) return PyErr_Occurred() ? -1 : 0;
    PyErr_Clear();
    extent->value = INT64_MIN;
    return 0;
  }
  if (!(extent->sides = PyMem_Calloc(2, sizeof *extent))) return PyErr_NoMemory(), -1;
  return read_extent(left, extent->sides) || read_extent(right, extent->sides + 1) ? -1 : 0;
}

static void free_extent(tw_extent* extent) {
  if (!extent->sides) return;
  free_extent(extent->sides);
  free_extent(extent->sides + 1);
  PyMem_Free(extent->sides);
}

// INT64_MIN if it overflows.
int64_t tw_evaluate(const tw_extent* extent, const int64_t* dims) {
  if (!extent->sides) return extent->operation == 'n' ? extent->value : dims[extent->value];
  int64_t left = tw_evaluate(extent->sides, dims), right = tw_evaluate(extent->sides + 1, dims), result;
  if (left == INT64_MIN || right == INT64_MIN) return INT64_MIN;
  switch (extent->operation) {
    case '+': return __builtin_add_overflow(left, right, &result) ? INT64_MIN : result;
    case '-': return __builtin_sub_overflow(left, right, &result) ? INT64_MIN : result;
    case '*': return __builtin_mul_overflow(left, right, &result) ? INT64_MIN : result;
    default: return right ? left / right - (left % right && (left < 0) != (right < 0)) : 0;
  }
}

static void free_parameters(tw_parameter* parameters, int count) {
  for (tw_parameter* parameter = parameters; parameter < parameters + count; parameter++) {
    Py_XDECREF(parameter->name);
    Py_XDECREF(parameter->fallback);
    for (int axis = 0; axis < parameter->rank; axis++) free_extent(&parameter->shape[axis]);
  }
  PyMem_Free(parameters);
}

static int read_parameter(PyObject* description, tw_parameter* parameter) {
  PyObject *name, *shape, *fallback;
  if (!PyArg_ParseTuple(description, "UOOpppi", &name, &shape, &fallback, &parameter->keyword_only,
                        &parameter->optional, &parameter->written, &parameter->role))
    return -1;
  parameter->name = tw_share(name);
  PyUnicode_InternInPlace(&parameter->name);
  parameter->fallback = tw_share(fallback);
  parameter->rank = shape == Py_None ? -1 : (int)PyTuple_Size(shape);
  for (int axis = 0; axis < parameter->rank; axis++)
    if (read_extent(PyTuple_GetItem(shape, axis), &parameter->shape[axis])) return -1;
  return 0;
}

static int keep_signature(tw_caller* caller, PyObject* fields) {
  PyObject *name, *descriptions, *libraries, *allocate, *requires_grad;
  int dim_count;
  if (!PyArg_ParseTuple(fields, "UOipOOU", &name, &descriptions, &dim_count, &caller->has_batches, &libraries,
                        &allocate, &requires_grad))
    return -1;
  const int count = (int)PyTuple_Size(descriptions);
  tw_parameter* parameters = PyMem_Calloc(count, sizeof *parameters);
  if (!parameters) return PyErr_NoMemory(), -1;
  for (int i = 0; i < count; i++)
    if (read_parameter(PyTuple_GetItem(descriptions, i), &parameters[i])) return free_parameters(parameters, count), -1;
  caller->name = tw_share(name);
  caller->libraries = tw_share(libraries);
  caller->allocate = tw_share(allocate);
  caller->requires_grad = tw_share(requires_grad);
  caller->dim_count = dim_count;
  caller->parameter_count = count;
  caller->parameters = parameters;
  return 0;
}

int tw_read_signature(tw_caller* caller) {
  PyObject* fields = tw_call_method((PyObject*)caller, "_native_signature", NULL, NULL);
  if (!fields) return -1;
  // Another thread may have done this while Python ran.
  const int status = caller->parameters ? 0 : keep_signature(caller, fields);
  Py_DECREF(fields);
  return status;
}

static void free_plan(const tw_caller* caller, tw_plan* plan) {
  for (int i = 0; i < caller->parameter_count; i++) {
    Py_XDECREF(plan->slots[i].dtype);
    Py_XDECREF(plan->slots[i].picked);
  }
  PyMem_Free(plan);
}

void tw_free_plans(tw_caller* caller) {
  for (tw_plan *plan = caller->plans, *next; plan; plan = next) {
    next = plan->next;
    free_plan(caller, plan);
  }
  if (caller->parameters) free_parameters(caller->parameters, caller->parameter_count);
}

// Python has passed `known`, so it is a string, a number or a dtype.
static bool is_same_choice(PyObject* known, PyObject* given) {
  if (known == given || !known || !given || Py_TYPE(known) != Py_TYPE(given)) return known == given;
  const int is_equal = PyObject_RichCompareBool(known, given, Py_EQ);
  if (is_equal < 0) PyErr_Clear();
  return is_equal > 0;
}

const tw_plan* tw_find_plan(const tw_caller* caller, const tw_argument* arguments, const int64_t* dims,
                            tw_device device) {
  for (const tw_plan* plan = caller->plans; plan; plan = plan->next) {
    bool fits = plan->device.type == device.type && plan->device.id == device.id;
    for (int i = 0; fits && i < caller->parameter_count; i++)
      fits = caller->parameters[i].role == TW_PICKS ? is_same_choice(plan->slots[i].picked, arguments[i].object)
                                                    : plan->slots[i].key == arguments[i].key;
    for (int i = 0; fits && i < caller->dim_count; i++)
      fits = plan->fixed[i] == TW_UNKNOWN || dims[i] == TW_UNKNOWN || plan->fixed[i] == dims[i];
    if (fits) return plan;
  }
  return NULL;
}

const tw_plan* tw_add_plan(tw_caller* caller, PyObject* answer, const tw_argument* arguments, tw_device device) {
  PyObject *address, *fixed, *program_dims, *slots;
  if (!PyArg_ParseTuple(answer, "OOOO", &address, &fixed, &program_dims, &slots)) return NULL;
  tw_plan* plan = PyMem_Calloc(1, sizeof(tw_plan) + caller->parameter_count * sizeof(tw_slot));
  if (!plan) return PyErr_NoMemory(), NULL;
  plan->sequence = PyLong_AsVoidPtr(address);
  plan->device = device;
  for (int i = 0; i < caller->dim_count; i++) plan->fixed[i] = (int32_t)PyLong_AsLong(PyTuple_GetItem(fixed, i));
  plan->program_dim_count = (int)PyTuple_Size(program_dims);
  for (int i = 0; i < plan->program_dim_count; i++)
    plan->program_dims[i] = (uint8_t)PyLong_AsLong(PyTuple_GetItem(program_dims, i));
  for (int i = 0; i < caller->parameter_count; i++) {
    tw_slot* slot = &plan->slots[i];
    PyObject *dtype, *library_name;
    if (!PyArg_ParseTuple(PyTuple_GetItem(slots, i), "(UUiid)ppK", &dtype, &library_name, &slot->code, &slot->bytes,
                          &slot->overflow, &slot->covered, &slot->is_taken, &slot->aliases))
      return free_plan(caller, plan), NULL;
    slot->dtype = tw_share(dtype);
    slot->key = arguments[i].key;
    if (caller->parameters[i].role == TW_PICKS && arguments[i].object) slot->picked = tw_share(arguments[i].object);
  }
  plan->next = caller->plans;
  return caller->plans = plan;
}
