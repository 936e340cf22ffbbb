// A network plug-in for tests, over Unix sockets. Build it with -DVERSION=7 to 12, or any other to
// be refused. It aborts where its host breaks a rule of the interface, and is as awkward as a
// plug-in may be: it often asks to be called again, and moves data only while it is tested.
//
// TEST_PLUGIN_FAULT is `init`, `devices`, `listen`, `silence`, `garble` or `register`, which
// refuses more memory than a probe takes.
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT assert(context == &logger)
#else
#define CONTEXT
#define CHECK_CONTEXT
#endif
#if VERSION >= 10
#define PROFILER(name) name,
#else
#define PROFILER(name)
#endif
#if VERSION >= 9
typedef size_t Length;
#else
typedef int Length;
#endif

enum { SYSTEM_ERROR = 2, REMOTE_ERROR = 6, WARN = 2, REQUESTS = 8 };
typedef void (*Logger)(int level, unsigned long subsystem, const char *file, int line, const char *format, ...);
static Logger logger;

typedef struct Connection Connection;
typedef struct {
  Connection *connection;
  char *start;
  size_t room;
  uint64_t length;  // It goes first, and `moved` counts it too.
  size_t moved;
} Request;
struct Connection {
  int socket, sends, registrations;
  unsigned posted, done, calls;
  Request requests[REQUESTS];
};
typedef struct {
  Connection *connection;
  char *start, *end;
} Registration;
typedef struct {
  struct sockaddr_un name;
  socklen_t length;
  int tries;
} Address;
_Static_assert(sizeof(Address) <= 128, "a host has room for 128 bytes");

typedef struct {
  const char *name, *folder;
  uint64_t guid;
  int memory;
#if VERSION >= 8
  int registers_globally;
#endif
#if VERSION >= 9
  int forces_flush;
#endif
  int megabits, port;
} Properties;

static int has_fault(const char *name) {
  const char *fault = getenv("TEST_PLUGIN_FAULT");
  return fault && !strcmp(fault, name);
}

static int fail(int result, const char *what) {
  logger(WARN, 16, __FILE__, __LINE__, "NET/Test : %s failed in version %d", what, VERSION);
  return result;
}

#if VERSION >= 11
static int init(void **context, uint64_t communicator, const int *config, Logger log, void *profiler) {
  assert(*config == -1 && !profiler);
  *context = &logger;
#else
static int init(Logger log) {
#endif
  assert(!logger);
  logger = log;
  return has_fault("init") ? fail(SYSTEM_ERROR, "init") : 0;
}

static int devices(int *count) { return *count = has_fault("devices") ? 0 : 3, 0; }

// The first takes no host memory, and the second is slow.
static int properties(int device, Properties *out) {
  const char *names[] = {"gpu-only", "slow", "fast"};
  *out = (Properties){.name = names[device], .memory = device ? 1 : 2, .megabits = device == 1 ? 1000 : 100000};
  return 0;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

static Connection *new_connection(int socket, int sends) {
  Connection *connection = calloc(1, sizeof *connection);
  connection->socket = socket, connection->sends = sends;
  return connection;
}

static int listen_on(CONTEXT int device, Address *address, Connection **listener) {
  CHECK_CONTEXT;
  assert(device == 2);
  *address = (Address){.name.sun_family = AF_UNIX, .length = sizeof address->name};
  const int socket = has_fault("listen") ? -1 : new_socket();
  if (bind(socket, (struct sockaddr *)&address->name, sizeof(sa_family_t)) || listen(socket, 1)) return fail(SYSTEM_ERROR, "listen");
  *listener = new_connection(socket, -1);
  return getsockname(socket, (struct sockaddr *)&address->name, &address->length);
}

#if VERSION == 10
static int connect_to(int device, const int *config, Address *address, Connection **out, void **offload) {
  assert(*config == -1);
#else
static int connect_to(CONTEXT int device, Address *address, Connection **out, void **offload) {
  CHECK_CONTEXT;
#endif
  assert(device == 2 && !*offload);
  if (address->tries++ == 0) return *out = NULL, 0;
  const int socket = new_socket();
  if (connect(socket, (struct sockaddr *)&address->name, address->length)) return close(socket), fail(REMOTE_ERROR, "connect");
  return *out = new_connection(socket, 1), 0;
}

static int accept_from(Connection *listener, Connection **out, void **offload) {
  const int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  *out = socket < 0 ? NULL : new_connection(socket, 0);
  return socket >= 0 || errno == EAGAIN ? 0 : fail(SYSTEM_ERROR, "accept");
}

#if VERSION >= 8
static int enrol(Connection *connection, char *start, size_t bytes, int kind, Registration **out) {
#else
static int enrol(Connection *connection, char *start, int bytes, int kind, Registration **out) {
#endif
  assert(kind == 1 && bytes > 0);
  if (bytes > 8192 && has_fault("register")) return fail(SYSTEM_ERROR, "registering");
  *out = malloc(sizeof **out);
  **out = (Registration){connection, start, start + bytes};
  return connection->registrations++, 0;
}

static int withdraw(Connection *connection, Registration *registration) {
  assert(registration->connection == connection);
  free(registration);
  return connection->registrations--, 0;
}

static int post(Connection *connection, int sends, char *start, size_t bytes, Registration *registration, Request **out) {
  assert(connection->sends == sends && connection->posted - connection->done < REQUESTS);
  assert(registration->connection == connection && registration->start <= start && start + bytes <= registration->end);
  if (++connection->calls % 5 == 0) return *out = NULL, 0;
  *out = &connection->requests[connection->posted++ % REQUESTS];
  **out = (Request){connection, start, bytes, bytes, 0};
  return 0;
}

static int send_from(Connection *connection, char *start, Length bytes, int tag, Registration *registration, PROFILER(void *profiler) Request **out) {
  return post(connection, 1, start, bytes, registration, out);
}

static int receive_into(Connection *connection, int count, char **starts, Length *lengths, int *tags, Registration **registrations, PROFILER(void **profilers) Request **out) {
  assert(count == 1 && *tags == 0);
  return post(connection, 0, *starts, *lengths, *registrations, out);
}

static int test(Request *request, int *done, int *bytes) {
  Connection *connection = request->connection;
  assert(connection->done != connection->posted && request == &connection->requests[connection->done % REQUESTS]);
  *done = 0;
  while (request->moved < 8 + request->length) {
    if (has_fault("silence")) return 0;
    const int is_head = request->moved < 8;
    char *next = is_head ? (char *)&request->length + request->moved : request->start + request->moved - 8;
    const size_t left = 8 + (is_head ? 0 : request->length) - request->moved;
    assert(is_head || request->length <= request->room);
    const ssize_t count = connection->sends ? send(connection->socket, next, left, MSG_NOSIGNAL) : recv(connection->socket, next, left, 0);
    if (count < 0 && errno == EAGAIN) return 0;
    if (count <= 0) return fail(REMOTE_ERROR, "a transfer");
    request->moved += count;
  }
  if (!connection->sends && request->length > 1000 && has_fault("garble")) request->start[1000]++;
  connection->done++;
  return *done = 1, *bytes = request->length, 0;
}

static int close_as(int sends, Connection *connection) {
  assert(connection->sends == sends && connection->registrations == 0);
  close(connection->socket);
  return free(connection), 0;
}
static int close_sender(Connection *connection) { return close_as(1, connection); }
static int close_receiver(Connection *connection) { return close_as(0, connection); }
static int close_listener(Connection *connection) { return close_as(-1, connection); }

#define PASTE(name, version) name##version
#define TABLE(version) PASTE(ncclNetPlugin_v, version)
const void *TABLE(VERSION)[32] = {"Test",   init,      devices,      properties, listen_on, connect_to,   accept_from,    enrol,         NULL,
                                  withdraw, send_from, receive_into, NULL,       test,      close_sender, close_receiver, close_listener};
