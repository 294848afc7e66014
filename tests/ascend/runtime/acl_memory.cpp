// CANN's calls for virtual memory, on the host's. They are compiled against the vendor's header, so
// the types and constants that arrive here are checked against the real ones.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "acl/acl_rt.h"

namespace {
constexpr size_t kPage = 2 << 20;
constexpr uint32_t kDevice = 3;
struct Physical {
  int file;
  size_t size;
};
std::map<char*, size_t> reserved, mapped;

bool is_on_our_device(const aclrtPhysicalMemProp* p) {
  return p->handleType == ACL_MEM_HANDLE_TYPE_NONE &&
         p->allocationType == ACL_MEM_ALLOCATION_TYPE_PINNED && p->memAttr == ACL_HBM_MEM_HUGE &&
         p->location.type == ACL_MEM_LOCATION_TYPE_DEVICE && p->location.id == kDevice &&
         p->reserve == 0;
}

bool is_mapped(const void* address, size_t count) {
  const char* at = static_cast<const char*>(address);
  for (const auto& [start, size] : mapped)
    if (start <= at && at + count <= start + size) return true;
  return false;
}
}  // namespace

extern "C" {
size_t free_bytes, reserved_ranges;
}

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp* prop,
                                          aclrtMemGranularityOptions option, size_t* granularity) {
  *granularity = kPage;
  const bool is_valid = is_on_our_device(prop) && option == ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM;
  return is_valid ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}

aclError aclrtReserveMemAddress(void** start, size_t size, size_t alignment, void* wanted,
                                uint64_t flags) {
  if (size % kPage || alignment || wanted || flags > 1) return ACL_ERROR_INVALID_PARAM;
  *start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  reserved[static_cast<char*>(*start)] = size;
  ++reserved_ranges;
  return ACL_SUCCESS;
}

aclError aclrtReleaseMemAddress(void* start) {
  char* key = static_cast<char*>(start);
  if (mapped.count(key) || !reserved.count(key)) return ACL_ERROR_INVALID_PARAM;
  munmap(start, reserved.extract(key).mapped());
  --reserved_ranges;
  return ACL_SUCCESS;
}

aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t size,
                             const aclrtPhysicalMemProp* prop, uint64_t flags) {
  if (size % kPage || !is_on_our_device(prop) || flags) return ACL_ERROR_INVALID_PARAM;
  if (size > free_bytes) return ACL_ERROR_BAD_ALLOC;
  const int file = memfd_create("device", 0);
  if (ftruncate(file, size)) return ACL_ERROR_BAD_ALLOC;
  free_bytes -= size;
  *handle = new Physical{file, size};
  return ACL_SUCCESS;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
  const Physical* memory = static_cast<Physical*>(handle);
  free_bytes += memory->size;
  close(memory->file);
  delete memory;
  return ACL_SUCCESS;
}

aclError aclrtMapMem(void* start, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags) {
  char* key = static_cast<char*>(start);
  const Physical* memory = static_cast<Physical*>(handle);
  if (!reserved.count(key) || mapped.count(key) || size != memory->size || offset || flags)
    return ACL_ERROR_INVALID_PARAM;
  mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory->file, 0);
  mapped[key] = size;
  return ACL_SUCCESS;
}

aclError aclrtUnmapMem(void* start) {
  const auto range = mapped.extract(static_cast<char*>(start));
  if (!range) return ACL_ERROR_INVALID_PARAM;
  mmap(start, range.mapped(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t count, aclrtMemcpyKind kind) {
  if (count > room || is_mapped(to, count) == is_mapped(from, count) ||
      kind != (is_mapped(to, count) ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST))
    return ACL_ERROR_INVALID_PARAM;
  std::memcpy(to, from, count);
  return ACL_SUCCESS;
}
