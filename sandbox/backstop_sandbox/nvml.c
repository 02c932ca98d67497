/* A simulated libnvidia-ml.so.1 for the real pynvml to load.
 *
 * The hardware is the folder named by SIMULATED_NVML, read on every call. A file holds one value: numbers
 * separated by spaces, a text, "!N" to fail with NVML error N, or "hang" to block until that changes.
 * A missing file means "not supported". Top-level files are init, count and events; each GPU has a folder
 * named by its index, whose file "error" applies to every call on it. hardware.py writes them.
 *
 * DRIVER is the generation: 535, 550 or 570. Each exports the symbols and knows the fields of the real one.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, WRONG_VERSION = 25 };
enum { TEXT = 256, MIG_SHIFT = 8, RECOVERY_ACTION = 230 };
typedef unsigned int u32;
typedef unsigned long long u64;
/* Index + 1 in the low byte, MIG slot + 1 above it; 0 stands for the whole system. */
typedef uintptr_t handle;

static int sessions;

static const char *path_of(handle h, const char *name) {
  static __thread char path[4096];
  const char *root = getenv("SIMULATED_NVML");
  if (!root) return "";
  if (h) snprintf(path, sizeof path, "%s/%d/%s", root, (int)(h & 255) - 1, name);
  else snprintf(path, sizeof path, "%s/%s", root, name);
  return path;
}

/* No stdio here: this runs in the agent's child, and counts as its CPU in the benchmark. */
static int read_file(handle h, const char *name, char *text) {
  for (;; usleep(50000)) {
    int file = open(path_of(h, name), O_RDONLY);
    if (file < 0) return NOT_SUPPORTED;
    ssize_t size = read(file, text, TEXT - 1);
    text[size > 0 ? size : 0] = 0;
    close(file);
    if (strcmp(text, "hang")) return text[0] == '!' ? atoi(text + 1) : OK;
  }
}

static int value(handle h, const char *name, char *text) {
  if (!sessions) return UNINITIALIZED;
  int status = h ? read_file(h, "error", text) : OK;
  return status && status != NOT_SUPPORTED ? status : read_file(h, name, text);
}

static int numbers(handle h, const char *name, int count, u64 *out) {
  char text[TEXT], *at = text;
  int status = value(h, name, text);
  for (int i = 0; i < count; i++) out[i] = status ? 0 : strtoull(at, &at, 0);
  return status;
}

static int number(handle h, const char *name, u32 *out) {
  u64 wide;
  int status = numbers(h, name, 1, &wide);
  *out = wide;
  return status;
}

static const char *indexed(const char *name, u32 index) {
  static __thread char full[64];
  snprintf(full, sizeof full, "%s.%u", name, index);
  return full;
}

/* Lets a test see whether the driver is being held open. */
static int count_session(int change) {
  FILE *file = fopen(path_of(0, "sessions"), "w");
  sessions += change;
  if (file) fprintf(file, "%d", sessions), fclose(file);
  return OK;
}

int nvmlInitWithFlags(u32 flags) {
  char text[TEXT];
  if (!sessions && !read_file(0, "cold_start_ms", text)) usleep(1000 * atoi(text));
  int status = read_file(0, "init", text);
  return status ? status : count_session(1);
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return sessions ? count_session(-1) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "Simulated error"; }

static int string(handle h, const char *name, char *out, u32 size) {
  char text[TEXT];
  int status = value(h, name, text);
  if (!status) snprintf(out, size, "%s", text);
  return status;
}

int nvmlSystemGetDriverVersion(char *out, u32 size) { return snprintf(out, size, "%d.0.0", DRIVER), OK; }
int nvmlDeviceGetName(handle h, char *out, u32 size) { return string(h, "name", out, size); }
int nvmlDeviceGetSerial(handle h, char *out, u32 size) { return string(h, "serial", out, size); }
int nvmlDeviceGetPersistenceMode(handle h, u32 *out) { return number(h, "persistent", out); }
int nvmlDeviceGetCount_v2(u32 *out) { return number(0, "count", out); }
int nvmlDeviceGetHandleByIndex_v2(u32 index, handle *out) {
  char text[TEXT];
  *out = index + 1;
  return value(*out, "uuid", text);
}
int nvmlDeviceGetUUID(handle h, char *out, u32 size) {
  return string(h, h >> MIG_SHIFT ? indexed("mig", (h >> MIG_SHIFT) - 1) : "uuid", out, size);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, handle *out) {
  char text[TEXT];
  for (*out = 1; !read_file(*out, "uuid", text); ++*out)
    if (!strcmp(text, uuid)) return value(*out, "uuid", text);
  return NOT_FOUND;
}

/* Only NVIDIA's device plugin calls these. */
int nvmlDeviceGetCudaComputeCapability(handle h, int *major, int *minor) { return *major = 9, *minor = 0, OK; }
int nvmlDeviceGetMemoryInfo(handle h, u64 *out) { return out[0] = out[1] = 80ULL << 30, out[2] = 0, OK; }
int nvmlDeviceGetSupportedEventTypes(handle h, u64 *out) { return *out = 8, OK; }

struct pci { char legacy[16]; u32 domain, bus, device, id, subsystem; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(handle h, struct pci *out) {
  char text[TEXT];
  int status = value(h, "pci", text);
  if (status) return status;
  sscanf(text, "%x:%x:%x", &out->domain, &out->bus, &out->device);
  snprintf(out->legacy, sizeof out->legacy, "%04X:%02X:%02X.0", out->domain, out->bus, out->device);
  snprintf(out->bus_id, sizeof out->bus_id, "%08X:%02X:%02X.0", out->domain, out->bus, out->device);
  return OK;
}

int nvmlDeviceGetMinorNumber(handle h, u32 *out) { return number(h, "minor", out); }
int nvmlDeviceGetRetiredPagesPendingStatus(handle h, u32 *out) { return number(h, "retire_pending", out); }
int nvmlDeviceGetCurrPcieLinkWidth(handle h, u32 *out) { return number(h, "pcie_width", out); }
int nvmlDeviceGetCurrPcieLinkGeneration(handle h, u32 *out) { return number(h, "pcie_generation", out); }
int nvmlDeviceGetPcieReplayCounter(handle h, u32 *out) { return number(h, "pcie_replays", out); }
int nvmlDeviceGetMaxMigDeviceCount(handle h, u32 *out) { return number(h, "mig_slots", out); }
int nvmlDeviceGetCurrentClocksEventReasons(handle h, u64 *out) { return numbers(h, "clocks", 1, out); }
int nvmlDeviceGetNvLinkState(handle h, u32 link, u32 *out) { return number(h, indexed("nvlink", link), out); }
int nvmlDeviceGetMaxPcieLinkWidth(handle h, u32 *out) { return number(h, "pcie_max_width", out); }
int nvmlDeviceGetPowerUsage(handle h, u32 *out) { return number(h, "power", out); }

/* utilization: the percentages for kernels and for memory. */
int nvmlDeviceGetUtilizationRates(handle h, u32 *out) {
  u64 rates[2];
  int status = numbers(h, "utilization", 2, rates);
  out[0] = rates[0], out[1] = rates[1];
  return status;
}

/* ecc: corrected volatile, corrected aggregate, uncorrected volatile, uncorrected aggregate. */
int nvmlDeviceGetTotalEccErrors(handle h, u32 type, u32 counter, u64 *out) {
  u64 counts[4];
  int status = numbers(h, "ecc", 4, counts);
  *out = counts[(type & 1) * 2 + (counter & 1)];
  return status;
}
/* A structure's version is its size, with its number in the top byte. */
#define VERSION(structure, number) (sizeof(struct structure) | number << 24)
struct sram { u32 version; u64 counts[11]; u32 exceeded; };
int nvmlDeviceGetSramEccErrorStatus(handle h, struct sram *out) {
  return out->version == VERSION(sram, 1) ? number(h, "sram_exceeded", &out->exceeded) : WRONG_VERSION;
}
int nvmlDeviceGetRemappedRows(handle h, u32 *corrected, u32 *uncorrected, u32 *pending, u32 *failed) {
  u64 rows[4];
  int status = numbers(h, "remap", 4, rows);
  *corrected = rows[0], *uncorrected = rows[1], *pending = rows[2], *failed = rows[3];
  return status;
}
int nvmlDeviceGetRetiredPages(handle h, u32 cause, u32 *count, u64 *addresses) {
  return number(h, indexed("retired", cause), count);
}
int nvmlDeviceGetMigMode(handle h, u32 *current, u32 *pending) {
  int status = number(h, "mig_mode", current);
  *pending = *current;
  return status;
}
int nvmlDeviceGetMigDeviceHandleByIndex(handle h, u32 slot, handle *out) {
  char text[TEXT];
  int status = value(h, indexed("mig", slot), text);
  *out = h | (handle)(slot + 1) << MIG_SHIFT;
  return status == NOT_SUPPORTED ? NOT_FOUND : status;
}

/* fabric: state, status, health mask. */
struct fabric { u32 version; char cluster[16]; u32 status, clique; unsigned char state; u32 health; };
struct old_fabric { char cluster[16]; u32 status, clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfo(handle h, struct old_fabric *out) {
  u64 parts[3];
  int status = numbers(h, "fabric", 3, parts);
  out->state = parts[0], out->status = parts[1];
  return status;
}
#if DRIVER >= 550
int nvmlDeviceGetGpuFabricInfoV(handle h, struct fabric *out) {
  u64 parts[3];
  if (out->version != VERSION(fabric, 2)) return WRONG_VERSION;
  int status = numbers(h, "fabric", 3, parts);
  out->state = parts[0], out->status = parts[1], out->health = parts[2];
  return status;
}
#endif

struct field { u32 id, scope; long long timestamp, latency; u32 type, status; u64 value; };
int nvmlDeviceGetFieldValues(handle h, int count, struct field *fields) {
  char text[TEXT];
  int status = value(h, "uuid", text);
  for (int i = 0; i < count && !status; i++) {
    fields[i].type = 3;
    /* The file of a field with a scope, such as a link's number, is field.ID.SCOPE. */
    snprintf(text, TEXT, fields[i].id == RECOVERY_ACTION ? "field.%u" : "field.%u.%u", fields[i].id, fields[i].scope);
    fields[i].status = numbers(h, text, 1, &fields[i].value);
    if (DRIVER < 570 && fields[i].id == RECOVERY_ACTION) fields[i].status = INVALID, fields[i].value = 0;
  }
  return status;
}

/* events: one "INDEX XID" a line. As in the driver, those from before the set was made are lost. */
struct event { handle device; u64 type, data; u32 gpu_instance, compute_instance; };
int nvmlEventSetCreate(FILE **set) {
  *set = fopen(path_of(0, "events"), "r");
  return *set ? fseek(*set, 0, SEEK_END) : NOT_SUPPORTED;
}
int nvmlEventSetFree(FILE *set) { return fclose(set); }
int nvmlDeviceRegisterEvents(handle h, u64 types, FILE *set) { return types & ~8ULL ? NOT_SUPPORTED : OK; }
int nvmlEventSetWait_v2(FILE *set, struct event *out, u32 milliseconds) {
  for (u32 waited = 0;; waited += 10, usleep(10000)) {
    u32 index, xid;
    clearerr(set);
    if (fscanf(set, "%u %u", &index, &xid) == 2) {
      *out = (struct event){index + 1, 8, xid, 0xFFFFFFFF, 0xFFFFFFFF};
      return OK;
    }
    if (waited >= milliseconds) return TIMEOUT;
  }
}
