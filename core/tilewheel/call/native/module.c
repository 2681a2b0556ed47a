// The extension module: the kernels' type, and what Python needs to ask of a sequence.
#include "call.h"

#include <structmember.h>

extern tw_sequence* const tw_sequences[];

// Vectorcall joined the stable ABI in Python 3.12, with the flag and the layout that 3.10 and 3.11 already had.
#define HAS_VECTORCALL (1UL << 11)

static int traverse_caller(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(((tw_caller*)self)->dict);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

static void free_caller(PyObject* self) {
  tw_caller* caller = (tw_caller*)self;
  PyObject_GC_UnTrack(self);
  if (caller->weak_references) PyObject_ClearWeakRefs(self);
  tw_free_plans(caller);
  tw_free_libraries(caller);
  PyObject* held[] = {caller->dict,     caller->name,          caller->libraries,
                      caller->allocate, caller->requires_grad, (PyObject*)Py_TYPE(self)};
  PyObject_GC_Del(self);
  for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
}

static PyObject* new_caller(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self) ((tw_caller*)self)->vectorcall = tw_vectorcall;
  return self;
}

static PyObject* kernel_type(PyObject* module, PyObject* base) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(tw_caller, vectorcall), READONLY, NULL},
      {"__dictoffset__", T_PYSSIZET, offsetof(tw_caller, dict), READONLY, NULL},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(tw_caller, weak_references), READONLY, NULL},
      {NULL, 0, 0, 0, NULL}};
  static PyGetSetDef attributes[] = {{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL},
                                     {NULL, NULL, NULL, NULL, NULL}};
  static PyType_Slot slots[] = {{Py_tp_new, new_caller},
                                {Py_tp_call, tw_call_with_dict},
                                {Py_tp_dealloc, free_caller},
                                {Py_tp_traverse, traverse_caller},
                                {Py_tp_members, members},
                                {Py_tp_getset, attributes},
                                {0, NULL}};
  static PyType_Spec spec = {"native.Kernel", sizeof(tw_caller), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | HAS_VECTORCALL, slots};
  return PyType_FromSpecWithBases(&spec, base);
}

static int as_sequence(PyObject* address, const tw_sequence** sequence) {
  if (!(*sequence = PyLong_AsVoidPtr(address))) return 0;
  for (const tw_kernel_table* const* table = (*sequence)->tables; *table; table++) {
    if ((*table)->version == TW_TABLE_VERSION && (*table)->launch) continue;
    PyErr_Format(PyExc_RuntimeError, "a backend's tw_kernel_table lacks `launch`, or has version %u and not %d",
                 (*table)->version, TW_TABLE_VERSION);
    return 0;
  }
  return 1;
}

static PyObject* sequence_at(PyObject* module, PyObject* args) {
  int index;
  if (!PyArg_ParseTuple(args, "i", &index)) return NULL;
  for (int i = 0; tw_sequences[i]; i++)
    if (i == index) return PyLong_FromVoidPtr(tw_sequences[i]);
  return PyErr_Format(PyExc_IndexError, "no sequence %d", index);
}

static PyObject* serves(PyObject* module, PyObject* args) {
  const tw_sequence* sequence;
  int type;
  if (!PyArg_ParseTuple(args, "O&i", as_sequence, &sequence, &type)) return NULL;
  return PyBool_FromLong(type >= 0 && type < 64 && sequence->tables[0]->device_types >> type & 1);
}

static PyObject* initialise(PyObject* module, PyObject* args) {
  const tw_sequence* sequence;
  PyObject* name;
  if (!PyArg_ParseTuple(args, "O&U", as_sequence, &sequence, &name)) return NULL;
  PyObject *address = PyTuple_GetItem(args, 0), *done = PyObject_GetAttrString(module, "initialised");
  if (!done) return NULL;
  // The GIL stays held: it is the lock that the header promises, and no thread can fork halfway through.
  if (!PySet_Contains(done, address)) {
    char error[TW_ERROR_SIZE] = "";
    tw_status status = TW_OK;
    for (const tw_kernel_table* const* table = sequence->tables; *table && status == TW_OK; table++)
      if ((*table)->init) status = (*table)->init(error);
    if (status == TW_OK) PySet_Add(done, address);
    else tw_raise(name, status, error);
  }
  Py_DECREF(done);
  return PyErr_Occurred() ? NULL : tw_share(Py_None);
}

static PyObject* refusal(PyObject* module, PyObject* args) {
  const tw_sequence* sequence;
  tw_device device;
  if (!PyArg_ParseTuple(args, "O&ii", as_sequence, &sequence, &device.type, &device.id)) return NULL;
  char error[TW_ERROR_SIZE + 1] = "";
  for (const tw_kernel_table* const* table = sequence->tables; *table; table++)
    if ((*table)->supports && (*table)->supports(device, error) != TW_OK)
      return PyUnicode_DecodeUTF8(error, (Py_ssize_t)strlen(error), "replace");
  return tw_share(Py_None);
}

static int fill_module(PyObject* module) {
  PyObject* initialised = PySet_New(NULL);
  const int status = PyModule_AddObjectRef(module, "initialised", initialised);
  Py_XDECREF(initialised);
  return status;
}

__attribute__((visibility("default"))) PyObject* PyInit_native(void) {
  static PyMethodDef methods[] = {{"kernel_type", kernel_type, METH_O, "A subclass of Kernel whose calls start in C."},
                                  {"sequence", sequence_at, METH_VARARGS, "The address of the sequence at an index."},
                                  {"serves", serves, METH_VARARGS, "Whether a sequence serves a DLPack device type."},
                                  {"initialise", initialise, METH_VARARGS,
                                   "Runs its tables' init unless that has succeeded, for the kernel of that name."},
                                  {"refusal", refusal, METH_VARARGS, "Why a sequence does not run on a device, or None."},
                                  {"prepare", tw_prepare, METH_VARARGS,
                                   "The function that makes a described call, and the bytes of scratch that it needs."},
                                  {NULL, NULL, 0, NULL}};
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0, NULL}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = methods, .m_slots = slots};
  return PyModuleDef_Init(&definition);
}
