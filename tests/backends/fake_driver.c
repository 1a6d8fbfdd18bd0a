/* A libcuda with one GPU that has no memory pools, and streams that run when they are told to.
   FAKE_CUDA is its version, as 12040, and FAKE_CUDA_INIT is what cuInit answers.
   FAKE_CUDA_INTEGRATED makes the GPU share the host's memory. FAKE_CUDA_VIRTUAL gives it virtual
   memory management, under which to touch what is not mapped is a crash. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

atomic_long fake_busy_stream = -1; /* Its events do not complete. */
atomic_long fake_mapped, fake_handles, fake_ranges;
atomic_long fake_blocks, fake_most_blocks = 1 << 20;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static int succeed(void) { return 0; }
static int unsupported(void) { return 801; }

int cuInit(unsigned flags) { return setting("FAKE_CUDA_INIT"); }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Fake [bold]GPU"); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { strcpy(id, "0000:ff:1f.0"); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)8; return 0; }
int cuMemGetInfo(size_t *left, size_t *all) { *left = (*all = 1ul << 30) - fake_mapped; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 9 : 0; /* The compute capability is 9.0. */
    if (attribute == 18) *value = setting("FAKE_CUDA_INTEGRATED");
    if (attribute == 102) *value = setting("FAKE_CUDA_VIRTUAL");
    return 0;
}

int cuStreamCreateWithPriority(long *stream, unsigned flags, int priority) {
    static atomic_long last = 1000;
    *stream = ++last;
    return 0;
}

int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuMemHostGetDevicePointer(void **address, void *host, int flags) { *address = host; return 0; }
int cuPointerGetAttribute(void *value, int attribute, void *address) { return 1; }

/* The argument of the only kernel, as in moves.py and ptx.py. Only whole, dense rows are moved. */
struct move {
    long inward, outer, inner, positions, width, address, row_stride, strides[3];
    long address_column, length_column, shift_column, offset, length, shift, fill;
};
struct moves { char **table; long *start, *end; struct move each[]; };

int cuLaunchKernel(void *kernel, unsigned rows, unsigned count, unsigned across, unsigned x,
                   unsigned y, unsigned z, unsigned shared, void *stream, struct moves **moves) {
    for (struct move *move = (*moves)->each; count--; move++) {
        if (move->length_column || move->shift_column) return 801;
        if (move->width != move->row_stride) return 801;
        for (unsigned row = 0; move->width && row < rows; row++) {
            char *near = (char *)move->address + row * move->width;
            char *far = (*moves)->table[(move->address_column - 1) * rows + row];
            if (far) memcpy(move->inward ? near : far, move->inward ? far : near, move->width);
        }
    }
    return 0;
}

int cuMemAlloc(char **address, size_t size) {
    if (fake_blocks >= fake_most_blocks) return 2;
    if (posix_memalign((void **)address, 4096, size + 256)) return 2;
    *address += 256; /* CUDA promises no greater alignment. */
    fake_blocks++;
    return 0;
}

int cuMemFree(char *address) { free(address - 256); fake_blocks--; return 0; }

/* These refuse what the real ones are documented to: any other kind, place, size or alignment. */
#define PAGE (2ul << 20)
struct properties { int type, handle_types, location, device; };
struct access { int location, device, flags; };

static int is_on_device(struct properties *it) { return it->type == 1 && it->location == 1; }

int cuMemGetAllocationGranularity(size_t *size, struct properties *it, int option) {
    *size = PAGE;
    return !is_on_device(it);
}

int cuMemAddressReserve(char **address, size_t size, size_t alignment, char *at, long flags) {
    if (size % PAGE || alignment % PAGE || at || flags) return 1;
    *address = mmap(0, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address += -(size_t)*address % alignment;
    fake_ranges += size;
    return 0;
}

int cuMemAddressFree(char *address, size_t size) { fake_ranges -= size; return munmap(address, size); }

int cuMemCreate(size_t *handle, size_t size, struct properties *it, long flags) {
    if (size % PAGE || !is_on_device(it) || flags) return 1;
    *handle = size;
    fake_handles++;
    return 0;
}

int cuMemRelease(size_t handle) { fake_handles--; return 0; }

int cuMemMap(char *address, size_t size, size_t offset, size_t handle, long flags) {
    if ((size_t)address % PAGE || size != handle || offset || flags) return 1;
    fake_mapped += size;
    return 0;
}

int cuMemSetAccess(char *address, size_t size, struct access *it, size_t count) {
    if (count != 1 || it->location != 1 || it->flags != 3) return 1;
    return mprotect(address, size, PROT_READ | PROT_WRITE);
}

int cuMemUnmap(char *address, size_t size) {
    fake_mapped -= size;
    return madvise(address, size, MADV_DONTNEED) || mprotect(address, size, PROT_NONE);
}

int cuEventCreate(long **event, unsigned flags) { *event = malloc(sizeof(long)); return 0; }
int cuEventRecord(long *event, long stream) { *event = stream; return 0; }
int cuEventDestroy(long *event) { free(event); return 0; }

int cuEventSynchronize(long *event) {
    while (*event == fake_busy_stream) usleep(1000);
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (!*found) *found = strstr(name, "Pool") || strstr(name, "Async") ? unsupported : succeed;
    if (status) *status = 0;
    return 0;
}
