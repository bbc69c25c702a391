// An OpenCL layer that makes the driver below it look like an Adreno, and a strict one.
//
// It offers cl_qcom_recordable_queues in place of command buffers, and has an Adreno's limits. Its
// compiler crashes on a program with several kernels. It checks our calls against what is publicly
// known of the extension, not Qualcomm's driver.
//
//   ADRENO_HIDE=1     the functions are only exported, not given by the platform
//   ADRENO_THREADS=n  the largest work-group of any kernel
//   ADRENO_LOSE=1     a recording silently lacks its first launch
//   ADRENO_REJECT=s   the compiler refuses a program whose text contains s
//   ADRENO_BATCH=1    the compiler takes several kernels at once
//   ADRENO_DEATH=how  the context is lost, and only an "event", "finish", "read" or "write" says so
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <stdlib.h>
#include <string.h>

enum { RECORDABLE = 1 << 30, MAX_LAUNCHES_QUERY = 0x41DE, MAX_LAUNCHES = 3 };
enum { MAX_ARGUMENTS = 128, LOCAL_BYTES = 32 << 10, MAX_QUEUES = 64 };

typedef struct { cl_kernel kernel; size_t global, local; } Launch;
typedef struct { cl_command_queue queue; int count, ended; Launch launches[MAX_LAUNCHES]; } Recording;
typedef struct { cl_command_queue queue; Recording* open; } Recordable;

static const cl_icd_dispatch* below;
static cl_icd_dispatch ours;
static Recordable recordables[MAX_QUEUES];
int replays;  // for the tests to read

static Recordable* recordable(cl_command_queue queue) {
    for (int i = 0; i < MAX_QUEUES; i++)
        if (recordables[i].queue == queue) return &recordables[i];
    return NULL;
}

static cl_int answer(const void* value, size_t size, size_t room, void* out, size_t* size_out) {
    if (out && room < size) return CL_INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (size_out) *size_out = size;
    return CL_SUCCESS;
}
#define ANSWER(type, value) answer(&(type){value}, sizeof(type), room, out, size_out)
#define SAY(text) answer(text, sizeof text, room, out, size_out)

static size_t max_threads(void) {
    return getenv("ADRENO_THREADS") ? atoi(getenv("ADRENO_THREADS")) : 1024;
}

static int reports_death_by(const char* how) {
    return getenv("ADRENO_DEATH") && !strcmp(getenv("ADRENO_DEATH"), how);
}

// A kernel on a lost context is accepted, and does not run.
static cl_int drop(cl_command_queue queue, cl_event* event) {
    if (!event) return CL_SUCCESS;
    cl_context context;
    below->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
    *event = below->clCreateUserEvent(context, NULL);
    return below->clSetUserEventStatus(*event, reports_death_by("event") ? CL_OUT_OF_RESOURCES : CL_COMPLETE);
}

static cl_int finish(cl_command_queue queue) {
    return reports_death_by("finish") ? CL_INVALID_COMMAND_QUEUE : below->clFinish(queue);
}

static cl_program create_program(cl_context context, cl_uint count, const char** texts,
                                 const size_t* lengths, cl_int* status) {
    const char* kernel = strstr(texts[0], "\nKERNEL(");
    if (kernel && strstr(kernel + 1, "\nKERNEL(") && !getenv("ADRENO_BATCH")) abort();
    if (getenv("ADRENO_REJECT") && strstr(texts[0], getenv("ADRENO_REJECT")))
        return below->clCreateProgramWithSource(context, 1, &(const char*){"#error too large"}, NULL, status);
    return below->clCreateProgramWithSource(context, count, texts, lengths, status);
}

// An older driver: OpenCL 2.0, with a name that says little.
static cl_int device_info(cl_device_id device, cl_device_info name, size_t room, void* out,
                          size_t* size_out) {
    switch (name) {
    case CL_DEVICE_NAME: return SAY("QUALCOMM Adreno(TM)");
    case CL_DEVICE_VERSION: return SAY("OpenCL 2.0 Adreno(TM) 650");
    case CL_DEVICE_EXTENSIONS: return SAY("cl_khr_fp16 cl_qcom_recordable_queues");
    case CL_DEVICE_EXTENSIONS_WITH_VERSION: return CL_INVALID_VALUE;
    case CL_DEVICE_TYPE: return ANSWER(cl_device_type, CL_DEVICE_TYPE_GPU);
    case MAX_LAUNCHES_QUERY: return ANSWER(cl_uint, MAX_LAUNCHES);
    default: return below->clGetDeviceInfo(device, name, room, out, size_out);
    }
}

static cl_int kernel_info(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info name,
                          size_t room, void* out, size_t* size_out) {
    if (name == CL_KERNEL_WORK_GROUP_SIZE) return ANSWER(size_t, max_threads());
    return below->clGetKernelWorkGroupInfo(kernel, device, name, room, out, size_out);
}

static cl_command_queue create_queue(cl_context context, cl_device_id device,
                                     const cl_queue_properties* list, cl_int* status) {
    const cl_queue_properties bits = list && list[0] == CL_QUEUE_PROPERTIES ? list[1] : 0;
    if (!(bits & RECORDABLE))
        return below->clCreateCommandQueueWithProperties(context, device, list, status);
    if (bits != RECORDABLE) return *status = CL_INVALID_VALUE, NULL;
    cl_command_queue queue = below->clCreateCommandQueueWithProperties(context, device, NULL, status);
    below->clRetainCommandQueue(queue);  // so that no later queue gets its address
    return recordable(NULL)->queue = queue;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t* offset,
                     const size_t* global, const size_t* local, cl_uint waits,
                     const cl_event* wait_list, cl_event* event) {
    cl_uint arguments;
    cl_ulong local_bytes;
    below->clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof arguments, &arguments, NULL);
    below->clGetKernelWorkGroupInfo(kernel, NULL, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes,
                                    &local_bytes, NULL);
    if (arguments > MAX_ARGUMENTS || local_bytes > LOCAL_BYTES) return CL_OUT_OF_RESOURCES;
    if (rank != 1 || offset || *local > max_threads()) return CL_INVALID_WORK_GROUP_SIZE;
    if (!recordable(queue) && getenv("ADRENO_DEATH")) return drop(queue, event);
    if (!recordable(queue))
        return below->clEnqueueNDRangeKernel(queue, kernel, 1, NULL, global, local, waits, wait_list, event);

    Recording* recording = recordable(queue)->open;
    if (!recording || waits || event) return CL_INVALID_OPERATION;
    if (recording->count == MAX_LAUNCHES) return CL_OUT_OF_RESOURCES;
    cl_int status;
    cl_kernel frozen = below->clCloneKernel(kernel, &status);  // with its arguments as they are now
    recording->launches[recording->count++] = (Launch){frozen, *global, *local};
    return status;
}

Recording* clNewRecordingQCOM(cl_command_queue queue, cl_int* status) {
    Recordable* own = recordable(queue);
    if (!own || own->open) return *status = CL_INVALID_OPERATION, NULL;
    own->open = calloc(1, sizeof(Recording));
    own->open->queue = queue;
    return *status = CL_SUCCESS, own->open;
}

cl_int clEndRecordingQCOM(Recording* recording) {
    if (recording->ended++) return CL_INVALID_OPERATION;
    recordable(recording->queue)->open = NULL;
    return CL_SUCCESS;
}

cl_int clEnqueueRecordingQCOM(cl_command_queue queue, Recording* recording, size_t arguments,
                              void* a, size_t offsets, void* b, size_t globals, void* c,
                              size_t locals, void* d, cl_uint waits, void* e, cl_event* event) {
    if (recordable(queue) || !recording->ended || arguments || offsets || globals || locals)
        return CL_INVALID_OPERATION;
    if (getenv("ADRENO_DEATH")) return drop(queue, event);
    cl_int status = CL_SUCCESS;
    for (int i = getenv("ADRENO_LOSE") ? 1 : 0; i < recording->count && !status; i++) {
        const Launch* each = &recording->launches[i];
        status = launch(queue, each->kernel, 1, NULL, &each->global, &each->local, 0, NULL, NULL);
    }
    replays++;
    return status || !event ? status : below->clEnqueueMarkerWithWaitList(queue, 0, NULL, event);
}

cl_int clReleaseRecordingQCOM(Recording* recording) {
    if (!recording->ended) return CL_INVALID_OPERATION;
    for (int i = 0; i < recording->count; i++) below->clReleaseKernel(recording->launches[i].kernel);
    free(recording);
    return CL_SUCCESS;
}

static void* find_function(cl_platform_id platform, const char* name) {
#define OFFER(function) if (!getenv("ADRENO_HIDE") && !strcmp(name, #function)) return function;
    OFFER(clNewRecordingQCOM) OFFER(clEndRecordingQCOM)
    OFFER(clEnqueueRecordingQCOM) OFFER(clReleaseRecordingQCOM)
    return NULL;
}

// A recordable queue takes kernels and nothing else.
#define ONLY_ELSEWHERE(name, how, parameters, ...)                                   \
    static cl_int guarded_##name parameters {                                        \
        if (reports_death_by(how)) return CL_OUT_OF_RESOURCES;                       \
        return recordable(q) ? CL_INVALID_OPERATION : below->name(q, __VA_ARGS__);   \
    }
#define EVENTS cl_uint n, const cl_event* list, cl_event* e
ONLY_ELSEWHERE(clEnqueueReadBuffer, "read",
    (cl_command_queue q, cl_mem m, cl_bool wait, size_t at, size_t size, void* p, EVENTS),
    m, wait, at, size, p, n, list, e)
ONLY_ELSEWHERE(clEnqueueWriteBuffer, "write",
    (cl_command_queue q, cl_mem m, cl_bool wait, size_t at, size_t size, const void* p, EVENTS),
    m, wait, at, size, p, n, list, e)
ONLY_ELSEWHERE(clEnqueueCopyBuffer, "write",
    (cl_command_queue q, cl_mem m, cl_mem to, size_t at, size_t to_at, size_t size, EVENTS),
    m, to, at, to_at, size, n, list, e)
ONLY_ELSEWHERE(clEnqueueFillBuffer, "write",
    (cl_command_queue q, cl_mem m, const void* p, size_t width, size_t at, size_t size, EVENTS),
    m, p, width, at, size, n, list, e)

cl_int clGetLayerInfo(cl_uint name, size_t room, void* out, size_t* size_out) {
    return name == 0x4240 ? ANSWER(cl_uint, 100) : SAY("adreno");  // the API's version, or our name
}

cl_int clInitLayer(cl_uint count, const cl_icd_dispatch* target, cl_uint* count_out,
                   const cl_icd_dispatch** out) {
    below = target;
    ours.clGetDeviceInfo = device_info;
    ours.clGetKernelWorkGroupInfo = kernel_info;
    ours.clCreateCommandQueueWithProperties = create_queue;
    ours.clCreateProgramWithSource = create_program;
    ours.clFinish = finish;
    ours.clEnqueueNDRangeKernel = launch;
    ours.clGetExtensionFunctionAddressForPlatform = find_function;
    ours.clEnqueueReadBuffer = guarded_clEnqueueReadBuffer;
    ours.clEnqueueWriteBuffer = guarded_clEnqueueWriteBuffer;
    ours.clEnqueueCopyBuffer = guarded_clEnqueueCopyBuffer;
    ours.clEnqueueFillBuffer = guarded_clEnqueueFillBuffer;
    *count_out = sizeof ours / sizeof(void*);
    *out = &ours;
    return CL_SUCCESS;
}

cl_int clInitLayerWithProperties(cl_uint count, const cl_icd_dispatch* target, cl_uint* count_out,
                                 const cl_icd_dispatch** out, const cl_ulong* properties) {
    return clInitLayer(count, target, count_out, out);
}

cl_int clDeinitLayer(void) { return CL_SUCCESS; }
