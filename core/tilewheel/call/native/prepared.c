// Calls that runtime/prepared.py has checked and described, which a framework makes with no Python.
#include "call.h"

typedef struct {
  int64_t sequence, operand_count, dim_count, scalar_count;
} prepared_counts;

typedef struct {
  int64_t rank, element_bytes, is_cleared, shape[TW_MAX_RANK];
} prepared_operand;

typedef struct {
  tw_sequence* sequence;
  int operand_count;
  tw_tensor operands[TW_MAX_PARAMETERS];
  bool is_cleared[TW_MAX_PARAMETERS];
  int32_t dims[TW_MAX_PARAMETERS];
  tw_scalar scalars[TW_MAX_PARAMETERS];
  tw_call call;
  tw_run run;
} prepared_call;

// The description may lie at any address.
static const char* take_bytes(void* into, const char* from, size_t size) { return memcpy(into, from, size), from + size; }

static void unpack(prepared_call* p, const char* description, void* const* buffers, tw_device device, char* error) {
  prepared_counts counts;
  description = take_bytes(&counts, description, sizeof counts);
  p->sequence = (tw_sequence*)(intptr_t)counts.sequence, p->operand_count = (int)counts.operand_count;
  for (int i = 0; i < p->operand_count; i++) {
    prepared_operand given;
    description = take_bytes(&given, description, sizeof given);
    p->operands[i] = (tw_tensor){buffers ? buffers[i] : NULL, (int32_t)given.rank, (int32_t)given.element_bytes};
    memcpy(p->operands[i].shape, given.shape, sizeof given.shape);
    tw_make_dense(&p->operands[i]);
    p->is_cleared[i] = given.is_cleared;
  }
  for (int64_t i = 0, extent; i < counts.dim_count; i++)
    description = take_bytes(&extent, description, sizeof extent), p->dims[i] = (int32_t)extent;
  take_bytes(p->scalars, description, counts.scalar_count * sizeof *p->scalars);
  p->call = (tw_call){.operands = p->operands, .dims = p->dims, .scalars = p->scalars, .device = device, .error = error};
}

static tw_status clear_prepared_outputs(void* context) {
  const prepared_call* p = context;
  for (int i = 0; i < p->operand_count; i++)
    if (p->is_cleared[i]) TW_TRY(tw_clear(&p->run, p->operands[i]));
  return TW_OK;
}

// `buffers` has the dense operands and then the scratch. It gives a tw_status, and fills 512 bytes of `error` on failure.
// Frameworks hold this address, so its parameters never change.
static int tw_run_prepared(const void* description, void* const* buffers, int device_type, int device_id, void* stream,
                           char* error) {
  prepared_call p;
  unpack(&p, description, buffers, (tw_device){device_type, device_id}, error);
  p.call.stream = stream;
  int32_t faults[p.sequence->fault_count + 1];
  TW_TRY(tw_rehearse(&p.run, p.sequence, &p.call, faults));
  if (p.run.scratch_bytes)
    p.run.scratch = (char*)(((uintptr_t)buffers[p.operand_count] + TW_SCRATCH_ALIGNMENT - 1) & -(uintptr_t)TW_SCRATCH_ALIGNMENT);
  return tw_perform(&p.run, clear_prepared_outputs, &p, false);
}

PyObject* tw_prepare(PyObject* module, PyObject* args) {
  const char* description;
  Py_ssize_t size;
  PyObject* name;
  tw_device device = {0, 0};
  if (!PyArg_ParseTuple(args, "y#Ui", &description, &size, &name, &device.type)) return NULL;
  char error[TW_ERROR_SIZE] = "";
  prepared_call p;
  unpack(&p, description, NULL, device, error);
  p.run = (tw_run){.call = &p.call, .sequence = p.sequence, .is_dry = true};
  const tw_status status = p.sequence->steps(&p.run);
  if (status != TW_OK) return tw_raise(name, status, error), NULL;
  const size_t bytes = p.run.scratch_bytes ? p.run.scratch_bytes + TW_SCRATCH_ALIGNMENT : 0;
  return Py_BuildValue("KK", (unsigned long long)(uintptr_t)tw_run_prepared, (unsigned long long)bytes);
}
