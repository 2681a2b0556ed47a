// Hands XLA's buffers and stream to a call that a kernel package has prepared. It knows no package's own layout.
#include "xla/ffi/api/c_api.h"

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, ERROR_SIZE = 512, MOST_BUFFERS = 65 };

typedef int prepared_entry(const void* description, void* const* buffers, int device_type, int device_id, void* stream,
                           char* error);

// XLA first calls a handler with this extension, to learn which version of the interface it was built for.
static int answers_metadata(const XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return 0;
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return 1;
}

// The one attribute holds the entry's address, the number of buffers, where each is, and then the description.
// A place from 0 up is that of an argument, and its complement that of a result.
static XLA_FFI_Error* run(const XLA_FFI_CallFrame* frame, int device_type, int device_id, void* stream) {
  const int64_t* words = ((const XLA_FFI_Array*)frame->attrs.attrs[0])->data;
  const int64_t count = words[1], *places = words + 2;
  void* buffers[MOST_BUFFERS];
  for (int64_t i = 0; i < count; i++)
    buffers[i] = ((XLA_FFI_Buffer*)(places[i] >= 0 ? frame->args.args[places[i]] : frame->rets.rets[~places[i]]))->data;
  char error[ERROR_SIZE + 1] = "";
  if (!((prepared_entry*)(intptr_t)words[0])(places + count, buffers, device_type, device_id, stream, error)) return NULL;
  XLA_FFI_Error_Create_Args failure = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, error, XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&failure);
}

XLA_FFI_Error* tilewheel_jax_cpu(XLA_FFI_CallFrame* frame) {
  return answers_metadata(frame) ? NULL : run(frame, DLPACK_CPU, 0, NULL);
}

XLA_FFI_Error* tilewheel_jax_cuda(XLA_FFI_CallFrame* frame) {
  if (answers_metadata(frame)) return NULL;
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, frame->ctx, NULL};
  XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL, frame->ctx, 0};
  XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream);
  if (!error) error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
  return error ? error : run(frame, DLPACK_CUDA, device.device_ordinal, stream.stream);
}
