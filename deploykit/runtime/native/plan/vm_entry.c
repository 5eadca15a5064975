/* The functions through which TVM's VM runs a static plan. They are linked into the model's
   library, and ask the runtime only for what any of TVM's kernels may. */
#include "vm_entry.h"

#include <tvm/runtime/c_backend_api.h>

#include "cache.h"

#define EXPORTED __attribute__((visibility("default")))

/* Whoever loads the library fills these in. */
EXPORTED __attribute__((weak)) __typeof__(&TVMBackendParallelLaunch) __TVMBackendParallelLaunch;
EXPORTED __attribute__((weak)) __typeof__(&TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace;
EXPORTED __attribute__((weak)) __typeof__(&TVMBackendFreeWorkspace) __TVMBackendFreeWorkspace;

static const Model* const model = &deploykit_model;

static int fail(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

int too_small(void) {
  return fail("ValueError",
              "the inputs are too small for the model: a tensor would have a negative size");
}

int too_large(void) {
  return fail("ValueError",
              "a tensor would take more than 2,147,483,647 bytes, which is the limit");
}

enum { kDigits = 12 };

static const char* decimal(uint32_t number, char buffer[kDigits]) {
  char* first = &buffer[kDigits - 1];
  *first = '\0';
  do {
    *--first = '0' + number % 10;
  } while (number /= 10);
  return first;
}

int unequal(int64_t found, int64_t needed) {
  char buffers[2][kDigits];
  const char* parts[] = {"inside the model, an axis has size ", decimal(found, buffers[0]),
                         " where ", decimal(needed, buffers[1]), " is needed"};
  TVMFFIErrorSetRaisedFromCStrParts("ValueError", parts, sizeof(parts) / sizeof(*parts));
  return -1;
}

static int misfit(void) {
  return fail("ValueError", "an input or a weight lacks the type or shape that the model takes");
}

static int out_of_memory(void) { return fail("MemoryError", "out of memory"); }

static char* allocate(size_t bytes) {
  return __TVMBackendAllocWorkspace(kDLCPU, 0, bytes + 1, kDLUInt, 8);
}

static void release(char* memory) {
  if (memory) __TVMBackendFreeWorkspace(kDLCPU, 0, memory);
}

static intptr_t value_at(const Run* run, Place place) {
  return run->frame[place.word] + place.constant;
}

static intptr_t size_of(const Run* run, const Operand* operand, int axis) {
  return value_at(run, model->dims[operand->first_dim + axis]);
}

static size_t bytes_of(const Run* run, const Operand* operand) {
  size_t bytes = operand->bits / 8;
  for (int axis = 0; axis < operand->rank; ++axis) bytes *= size_of(run, operand, axis);
  return bytes;
}

static const DLTensor* tensor_in(const TVMFFIAny* given) {
  if (given->type_index == kTVMFFITensor) return (const DLTensor*)(given->v_obj + 1);
  return given->type_index == kTVMFFIDLTensorPtr ? given->v_ptr : NULL;
}

static bool is_usable(const DLTensor* tensor, int rank, int type_code, int bits) {
  return tensor && tensor->ndim == rank && tensor->dtype.code == type_code &&
         tensor->dtype.bits == bits && tensor->device.device_type == kDLCPU &&
         !tensor->byte_offset && !((uintptr_t)tensor->data & (model->alignment - 1));
}

/* The stages check nothing, so every tensor that reaches them passes here. NULL if it is unfit. */
__attribute__((always_inline)) static inline const DLTensor* checked(const intptr_t* frame,
                                                                     const TVMFFIAny* given,
                                                                     const Operand* operand) {
  const DLTensor* const tensor = tensor_in(given);
  if (!is_usable(tensor, operand->rank, operand->type_code, operand->bits)) return NULL;
  const Place* dim = &model->dims[operand->first_dim];
  for (const int64_t *size = tensor->shape, *end = size + tensor->ndim; size < end; ++size, ++dim) {
    if (*size != frame[dim->word] + dim->constant) return NULL;
  }
  return tensor;
}

static int lay_out(Run* run, const int64_t* dims) {
  run->frame[kZero] = 0;
  if (model->lay_out(run, dims)) return -1;
  return run->workspace_bytes > PTRDIFF_MAX ? out_of_memory() : 0;
}

/* Before this, each buffer's word holds only its offset. */
static void use_workspace(Run* run, void* workspace) {
  run->frame[kWorkspace] = (intptr_t)workspace;
  for (uint32_t word = model->first_buffer; word < model->first_size; ++word)
    run->frame[word] = (intptr_t)((char*)workspace + run->frame[word]);
}

static int lay_out_for(Run* run, const TVMFFIAny* inputs) {
  int64_t dims[model->input_dim_count + 1], *next = dims;
  for (uint32_t i = 0; i < model->input_count; ++i) {
    const DLTensor* const tensor = tensor_in(&inputs[i]);
    if (!tensor || tensor->ndim != model->operands[i].rank) return misfit();
    for (int axis = 0; axis < tensor->ndim; ++axis) *next++ = tensor->shape[axis];
  }
  return lay_out(run, dims);
}

typedef struct {
  Stage* stage;
  const Call* call;
  const Argument* arguments;
  size_t scratch_bytes;
} Job;

static int run_share(int thread, TVMParallelGroupEnv* group, void* closure) {
  const Job* const job = closure;
  if (group->num_task == 1) return job->stage(job->arguments);
  if (thread >= job->arguments[1].size) return 0;
  /* The workspace has scratch for the first thread alone. */
  char* scratch = NULL;
  if (thread > 0 && job->call->scratch_count && !(scratch = allocate(job->scratch_bytes)))
    return out_of_memory();
  Argument own[job->call->count];
  take_share(own, job->arguments, job->call, thread, group->num_task, scratch);
  const int status = job->stage(own);
  release(scratch);
  return status;
}

static int run_stage(const Run* run, Stage* stage, uint32_t number) {
  const Call* const row = &model->calls[number];
  Argument arguments[row->count + 1];
  fill_arguments(arguments, row->count, &model->places[row->first_place], run->frame,
                 model->first_size);
  if (!row->is_shared || arguments[1].size < 2) return stage(arguments);
  Job job = {stage, row, arguments, run->thread_bytes};
  return __TVMBackendParallelLaunch(run_share, &job, 0);
}

/* Copies the inputs that the kernel is about to overwrite, one after another. */
static int keep_inputs(Run* run, const Operand* operands, int count) {
  size_t total = 0;
  for (int i = 0; i < count; ++i) total += operands[i].is_overwritten * bytes_of(run, &operands[i]);
  release(run->kept);
  char* next = run->kept = allocate(total);
  if (!next) return out_of_memory();
  for (const Operand* operand = operands; operand < operands + count; ++operand) {
    if (!operand->is_overwritten) continue;
    __builtin_memcpy(next, (char*)value_at(run, operand->place), bytes_of(run, operand));
    next += bytes_of(run, operand);
  }
  return 0;
}

/* Calls the observer as the VM calls an instrument: with the callee, its name, whether the call is
   still to come, its result and its arguments. */
static int show(const Run* run, const Kernel* kernel, bool is_to_come) {
  enum { kFirst = 4 };
  const Operand* const operands = &model->operands[kernel->first_operand];
  const int count = kernel->operand_count;
  int most_axes = 1;
  for (int i = 0; i < count; ++i) most_axes = larger(most_axes, operands[i].rank);
  int64_t shapes[count][most_axes];
  DLTensor tensors[count];
  TVMFFIAny arguments[kFirst + count], result = {0};
  __builtin_memset(arguments, 0, sizeof(arguments));
  arguments[1].type_index = kTVMFFIRawStr;
  arguments[1].v_c_str = kernel->name;
  arguments[2].type_index = kTVMFFIBool;
  arguments[2].v_int64 = is_to_come;
  char* kept = run->kept;
  for (int i = 0; i < count; ++i) {
    const Operand* const operand = &operands[i];
    TVMFFIAny* const argument = &arguments[kFirst + i];
    if (operand->rank < 0) {
      argument->type_index = kTVMFFIInt;
      argument->v_int64 = value_at(run, operand->place);
      continue;
    }
    for (int axis = 0; axis < operand->rank; ++axis) shapes[i][axis] = size_of(run, operand, axis);
    tensors[i] = (DLTensor){.data = (void*)value_at(run, operand->place),
                            .device = {kDLCPU, 0},
                            .ndim = operand->rank,
                            .dtype = {operand->type_code, operand->bits, 1},
                            .shape = shapes[i]};
    if (kept && operand->is_overwritten) {
      tensors[i].data = kept;
      kept += bytes_of(run, operand);
    }
    argument->type_index = kTVMFFIDLTensorPtr;
    argument->v_ptr = &tensors[i];
  }
  return TVMFFIFunctionCall(run->observer, arguments, kFirst + count, &result);
}

static int run_observed(Run* run, Stage* stage, uint32_t number) {
  const Kernel* const kernel = &model->kernels[model->kernel_ids[number]];
  if (number == kernel->first_call) {
    const Operand* const operands = &model->operands[kernel->first_operand];
    if (run->keeps_inputs && keep_inputs(run, operands, kernel->operand_count)) return -1;
    if (show(run, kernel, true)) return -1;
  }
  if (run_stage(run, stage, number)) return -1;
  return number == kernel->last_call ? show(run, kernel, false) : 0;
}

int call(Run* run, Stage* stage, uint32_t number) {
  return run->observer ? run_observed(run, stage, number) : run_stage(run, stage, number);
}

/* What bytecode passes first. Calling the built-ins from here saves interpreting the calls. */
enum {
  kObserver,
  kKeepsInputs,
  kFeeds,
  kMachine,
  kAllocateVector,
  kMakeShape,
  kAllocateStorage,
  kAllocateTensor,
  kMakeTuple,
  kFirstTensor
};

static TVMFFIAny integer(int64_t value) {
  return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
}

static void drop(TVMFFIAny* value) {
  if (value->type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value->v_obj);
}

static int make_output(const Run* run, const TVMFFIAny* given, const Operand* output,
                       TVMFFIAny* tensor) {
  /* No heap and the rank, and then for each size a code that says "this very number". */
  const int count = 2 + 2 * output->rank;
  TVMFFIAny sizes[count], shape = {0}, storage = {0}, type = {.type_index = kTVMFFIDataType};
  sizes[0] = (TVMFFIAny){0};
  sizes[1] = integer(output->rank);
  for (int axis = 0; axis < output->rank; ++axis) {
    sizes[2 + 2 * axis] = integer(0);
    sizes[3 + 2 * axis] = integer(size_of(run, output, axis));
  }
  if (TVMFFIFunctionCall(given[kMakeShape].v_obj, sizes, count, &shape)) return -1;
  type.v_dtype = (DLDataType){output->type_code, output->bits, 1};
  const TVMFFIAny scope = {.type_index = kTVMFFIRawStr, .v_c_str = "global"};
  TVMFFIAny for_storage[] = {given[kMachine], shape, integer(0), type, scope};
  int status = TVMFFIFunctionCall(given[kAllocateStorage].v_obj, for_storage, 5, &storage);
  TVMFFIAny for_tensor[] = {storage, integer(0), shape, type};
  if (!status) status = TVMFFIFunctionCall(given[kAllocateTensor].v_obj, for_tensor, 4, tensor);
  drop(&shape);
  drop(&storage);
  return status;
}

static int make_vector(const TVMFFIAny* given, int64_t bytes, TVMFFIAny* vector) {
  TVMFFIAny length[] = {given[kMachine], integer(bytes / sizeof(int64_t) + 1)};
  return TVMFFIFunctionCall(given[kAllocateVector].v_obj, length, 2, vector);
}

/* NULL if it is anything else, such as a dense tensor. */
static GrowingCache* growing_cache_in(const TVMFFIAny* given) {
  const DLTensor* const tensor = given->type_index == kTVMFFITensor ? tensor_in(given) : NULL;
  if (!is_usable(tensor, 1, kDLInt, 64)) return NULL;
  return tensor->shape[0] > (int64_t)(sizeof(GrowingCache) / sizeof(int64_t)) ? tensor->data : NULL;
}

/* Puts in place of each growing cache a view with its shape, which is checked as any input is. */
static void view_caches(TVMFFIAny* inputs, DLTensor* views) {
  for (uint32_t i = 0; i < model->cache_count; ++i) {
    TVMFFIAny* const input = &inputs[model->caches[i].input];
    GrowingCache* const cache = growing_cache_in(input);
    if (!cache) continue;
    views[i] = (DLTensor){.data = cache + 1,
                          .device = {kDLCPU, 0},
                          .ndim = kCacheRank,
                          .dtype = {kDLFloat, 32, 1},
                          .shape = cache->shape};
    *input = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &views[i]};
  }
}

/* Whether its output will feed its own input, and no other. */
static bool is_fed_back(const DLTensor* feeds, const Cache* cache) {
  const Feed* const rows = feeds->data;
  for (uint32_t input = 0; input < feeds->shape[0]; ++input) {
    if ((rows[input].output == cache->output) != (input == cache->input)) return false;
  }
  return cache->input < feeds->shape[0];
}

/* The past itself if it has room for the new tokens, and else one with room for twice as many. */
static int make_cache(Run* run, const TVMFFIAny* given, const Cache* cache, TVMFFIAny* made) {
  const TVMFFIAny* const input = &given[kFirstTensor + cache->input];
  const Operand* const output = &model->operands[model->first_output + cache->output];
  const GrowingCache* const past = growing_cache_in(input);
  const int64_t tokens = size_of(run, output, kTokenAxis);
  if (past && tokens <= past->pitch) {
    *made = *input;
    TVMFFIObjectIncRef(made->v_obj);
    run->frame[cache->is_in_place] = 1;
  } else {
    int64_t token_bytes = sizeof(float), pitch = 2 * tokens + 64;
    for (int axis = 0; axis < kCacheRank; ++axis) {
      if (axis != kTokenAxis) token_bytes = times(token_bytes, size_of(run, output, axis));
    }
    if (pitch > INT32_MAX || times(token_bytes, pitch) > INT32_MAX) pitch = tokens;
    if (make_vector(given, sizeof(GrowingCache) + token_bytes * pitch, made)) return -1;
    growing_cache_in(made)->pitch = pitch;
  }
  GrowingCache* const present = growing_cache_in(made);
  run->frame[cache->pitch] = present->pitch;
  run->frame[output->place.word] = (intptr_t)(present + 1);
  return 0;
}

static int make_caches(Run* run, const TVMFFIAny* given, TVMFFIAny* made) {
  const DLTensor* const feeds = tensor_in(&given[kFeeds]);
  if (!is_usable(feeds, 2, kDLInt, 64) || feeds->shape[1] != 2) return misfit();
  for (const Cache* cache = model->caches; cache < model->caches + model->cache_count; ++cache) {
    const GrowingCache* const past = growing_cache_in(&given[kFirstTensor + cache->input]);
    if (past) run->frame[cache->past_pitch] = past->pitch;
    if (!is_fed_back(feeds, cache)) continue;
    if (make_cache(run, given, cache, &made[cache->output])) return -1;
    ((Feed*)feeds->data)[cache->input].is_in_place = run->frame[cache->is_in_place];
  }
  return 0;
}

/* Only now do the new tokens count, so a run that fails leaves each cache as long as it was. */
static void finish_caches(const Run* run, const TVMFFIAny* made) {
  for (const Cache* cache = model->caches; cache < model->caches + model->cache_count; ++cache) {
    const Operand* const output = &model->operands[model->first_output + cache->output];
    GrowingCache* const present = growing_cache_in(&made[cache->output]);
    for (int axis = 0; present && axis < kCacheRank; ++axis)
      present->shape[axis] = size_of(run, output, axis);
  }
}

static bool is_streamed(const TVMFFIAny* given) { return given[kFeeds].type_index != kTVMFFIInt; }

/* `made` gets the outputs, and then the workspace. */
static int allocate_and_run(Run* run, const TVMFFIAny* given, TVMFFIAny* made) {
  const uint32_t output_count = model->tensor_count - model->first_output;
  /* Beside a run that needs so little, an allocation would be dear. */
  _Alignas(64) char small[2048];
  void* workspace = small;
  if (run->workspace_bytes > (int64_t)sizeof(small)) {
    if (make_vector(given, run->workspace_bytes, &made[output_count])) return -1;
    workspace = tensor_in(&made[output_count])->data;
  }
  use_workspace(run, workspace);
  if (is_streamed(given) && make_caches(run, given, made)) return -1;
  for (uint32_t i = 0; i < output_count; ++i) {
    const Operand* const output = &model->operands[model->first_output + i];
    if (made[i].type_index == kTVMFFITensor) continue;
    if (make_output(run, given, output, &made[i])) return -1;
    run->frame[output->place.word] = (intptr_t)tensor_in(&made[i])->data;
  }
  return model->steps(run);
}

/* Gives the outputs, as a tuple. */
EXPORTED int __tvm_ffi_run_plan(void* handle, const TVMFFIAny* given, int32_t count,
                                TVMFFIAny* result) {
  (void)handle;
  if ((uint32_t)count != kFirstTensor + model->first_output) return misfit();
  intptr_t frame[model->frame_length];
  Run run = {.frame = frame};
  if (given[kObserver].type_index == kTVMFFIFunction) {
    run.observer = given[kObserver].v_obj;
    run.keeps_inputs = given[kKeepsInputs].v_int64;
  }
  const TVMFFIAny* const tensors = given + kFirstTensor;
  TVMFFIAny inputs[model->input_count + 1];
  DLTensor views[model->cache_count + 1];
  for (uint32_t i = 0; i < model->input_count; ++i) inputs[i] = tensors[i];
  if (is_streamed(given)) view_caches(inputs, views);
  if (lay_out_for(&run, inputs)) return -1;
  for (uint32_t i = 0; i < model->first_output; ++i) {
    const TVMFFIAny* const argument = i < model->input_count ? &inputs[i] : &tensors[i];
    const DLTensor* const tensor = checked(frame, argument, &model->operands[i]);
    if (!tensor) return misfit();
    frame[model->operands[i].place.word] = (intptr_t)tensor->data;
  }
  const uint32_t output_count = model->tensor_count - model->first_output;
  TVMFFIAny made[output_count + 1];
  for (uint32_t i = 0; i <= output_count; ++i) made[i] = integer(0);
  const bool failed = allocate_and_run(&run, given, made) ||
                      TVMFFIFunctionCall(given[kMakeTuple].v_obj, made, output_count, result);
  if (!failed) finish_caches(&run, made);
  for (uint32_t i = 0; i <= output_count; ++i) drop(&made[i]);
  release(run.kept);
  return failed ? -1 : 0;
}

static bool is_called(const Kernel* kernel, const char* name) {
  const char* own = kernel->name;
  while (*own && *own == *name) ++own, ++name;
  return *own == *name;
}

/* The compiler would make memcmp into bcmp, which a runtime need not offer. */
static bool are_equal(const char* first, const char* second, size_t bytes) {
  while (bytes > 0 && *first++ == *second++) --bytes;
  return bytes == 0;
}

static bool is_passed(const Operand* operand) {
  return operand->place.word - model->operands[0].place.word < model->tensor_count;
}

/* Whether that call of the kernel could take these arguments. One that passes a tensor twice
   could not, if they differ. */
static bool takes(const Run* run, const Kernel* kernel, const TVMFFIAny* given, int count) {
  const Operand* const operands = &model->operands[kernel->first_operand];
  if (count != kernel->operand_count) return false;
  for (int i = 0; i < count; ++i) {
    if (operands[i].rank < 0) {
      if (given[i].v_int64 != value_at(run, operands[i].place)) return false;
      continue;
    }
    if (!checked(run->frame, &given[i], &operands[i])) return false;
    for (int j = 0; i < count - kernel->result_count && j < i; ++j) {
      if (operands[j].place.word != operands[i].place.word) continue;
      if (operands[j].place.constant != operands[i].place.constant) continue;
      const size_t bytes = smaller(bytes_of(run, &operands[i]), bytes_of(run, &operands[j]));
      if (!are_equal(tensor_in(&given[i])->data, tensor_in(&given[j])->data, bytes)) return false;
    }
  }
  return true;
}

static int replay(Run* run, const Kernel* kernel, const TVMFFIAny* given) {
  const Operand* const operands = &model->operands[kernel->first_operand];
  const int count = kernel->operand_count;
  /* Backwards, since an input may lie where a result will. */
  for (int i = count - 1; i >= 0; --i) {
    if (operands[i].rank < 0) continue;
    void* const data = tensor_in(&given[i])->data;
    if (is_passed(&operands[i])) {
      run->frame[operands[i].place.word] = (intptr_t)data;
    } else {
      __builtin_memcpy((char*)value_at(run, operands[i].place), data, bytes_of(run, &operands[i]));
    }
  }
  for (uint32_t number = kernel->first_call; number <= kernel->last_call; ++number) {
    if (run_stage(run, model->stages[number], number)) return -1;
  }
  for (int i = count - kernel->result_count; i < count; ++i) {
    const char* const made = (char*)value_at(run, operands[i].place);
    __builtin_memmove(tensor_in(&given[i])->data, made, bytes_of(run, &operands[i]));
  }
  return 0;
}

/* Runs one kernel on other tensors, in a workspace of its own. Takes the kernel's name, a vector of
   every dimension of the model's inputs, and then the kernel's arguments. */
EXPORTED int __tvm_ffi_replay_kernel(void* handle, const TVMFFIAny* given, int32_t count,
                                     TVMFFIAny* result) {
  (void)handle, (void)result;
  enum { kFirst = 2 };
  if (count < kFirst || given[0].type_index != kTVMFFIRawStr) return misfit();
  const DLTensor* const dims = tensor_in(&given[1]);
  if (!is_usable(dims, 1, kDLInt, 64) || dims->shape[0] < model->input_dim_count) return misfit();
  intptr_t frame[model->frame_length];
  Run run = {.frame = frame};
  if (lay_out(&run, dims->data)) return -1;
  for (uint32_t i = 0; i < model->kernel_count; ++i) {
    const Kernel* const kernel = &model->kernels[i];
    if (!is_called(kernel, given[0].v_c_str)) continue;
    if (!takes(&run, kernel, given + kFirst, count - kFirst)) continue;
    char* const workspace = allocate(run.workspace_bytes);
    if (!workspace) return out_of_memory();
    use_workspace(&run, workspace);
    const int status = replay(&run, kernel, given + kFirst);
    release(workspace);
    return status;
  }
  return fail("ValueError", "no call of that kernel takes such arguments");
}
