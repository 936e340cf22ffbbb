// Capturing streams into graphs, and replaying those.

#include <thread>

#include "driver.h"

namespace softgpu {
namespace {

enum { GLOBAL, THREAD_LOCAL, RELAXED };

struct UserObject {
  std::shared_ptr<void> life;
  unsigned references;  // The program's own.
};

Handles<Graph> graphs, instances;
Handles<UserObject> objects;
// Its address also tells the threads apart.
thread_local int capture_mode = GLOBAL;

// Whether every node comes before one of these.
bool all_lead_to(const Graph& graph, std::set<size_t> nodes) {
  for (const Node& node : graph.nodes) nodes.insert(node.after.begin(), node.after.end());
  return nodes.size() == graph.nodes.size();
}

void release(u64 object, unsigned references) {
  require(references <= objects[object]->references);
  if ((objects[object]->references -= references) == 0) objects.remove(object);
}

}  // namespace

void forbid_unsafe_call() {
  if (capture_mode == RELAXED) return;
  for (const auto& [handle, graph] : graphs.all) {
    const bool forbids = graph->thread == &capture_mode ? graph->mode != RELAXED : graph->mode == GLOBAL && capture_mode == GLOBAL;
    if (forbids && graph->status != Graph::ENDED) graph->status = Graph::INVALIDATED, throw STREAM_CAPTURE_UNSUPPORTED;
  }
}

}  // namespace softgpu

API cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }

API cuStreamBeginCapture_v2(u64 handle, int mode) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(!stream->is_legacy, STREAM_CAPTURE_UNSUPPORTED), require(!stream->is_captured(), ILLEGAL_STATE);
    const auto graph = stream->graph = std::make_shared<Graph>();
    graph->handle = graphs.add(graph), graph->origin = stream->id, graph->mode = mode, graph->thread = &capture_mode;
    stream->nodes.clear();
  });
}

API cuStreamEndCapture(u64 handle, u64* made) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(stream->is_captured(), ILLEGAL_STATE), require(stream->graph->origin == stream->id, STREAM_CAPTURE_UNMATCHED);
    const auto graph = stream->graph;
    const bool is_valid = std::exchange(graph->status, Graph::ENDED) == Graph::CAPTURING;
    *made = is_valid && all_lead_to(*graph, stream->nodes) ? graph->handle : 0;
    if (!*made) graph->objects.clear(), graphs.remove(graph->handle), throw is_valid ? STREAM_CAPTURE_UNJOINED : STREAM_CAPTURE_INVALIDATED;
  });
}

API cuStreamGetCaptureInfo_v2(u64 handle, int* status, u64* id, u64* graph, void* nodes, size_t* count) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(!nodes && !count, NOT_SUPPORTED);
    *status = stream->is_captured() ? stream->graph->status : 0;
    for (u64* wanted : {id, graph})
      if (wanted && *status) *wanted = stream->graph->handle;
  });
}

API cuStreamGetCaptureInfo(u64 stream, int* status, u64* id) { return cuStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr); }
API cuStreamIsCapturing(u64 stream, int* status) { return cuStreamGetCaptureInfo(stream, status, nullptr); }

// Streams and events that were part of its capture may still refer to it.
API cuGraphDestroy(u64 graph) { return call([&] { graphs[graph]->objects.clear(), graphs[graph]->nodes.clear(), graphs.remove(graph); }); }
API cuGraphGetNodes(u64 graph, void* nodes, size_t* count) { return call([&] { require(!nodes, NOT_SUPPORTED), *count = graphs[graph]->nodes.size(); }); }
API cuGraphInstantiateWithFlags(u64* instance, u64 graph, u64) { return call([&] { *instance = instances.add(std::make_shared<Graph>(*graphs[graph])); }); }
API cuGraphExecDestroy(u64 instance) { return call([&] { instances.remove(instance); }); }
API cuGraphUpload(u64 instance, u64 stream) { return call([&] { instances[instance], stream_of(stream); }); }

// A launch comes after the stream's work and the graph's last launch, and keeps the graph's objects alive.
API cuGraphLaunch(u64 instance, u64 handle) {
  return call([&] {
    const auto graph = instances[instance];
    const auto stream = stream_of(handle);
    stream->forbid_capture();
    await_leave_to_launch(*stream->owner);
    stream->submit(nullptr);
    std::vector<WorkRef> works;
    const WorkRef start = schedule(*stream->owner, nullptr, {stream->work, graph->last_launch});
    for (const Node& node : graph->nodes) {
      std::vector<WorkRef> after = {start, node.awaits ? node.awaits->work : nullptr};
      for (const size_t earlier : node.after) after.push_back(works[earlier]);
      works.push_back(schedule(*node.context, node.step, after));
      if (node.records) static_cast<Point&>(*node.records) = {works.back()};
    }
    works.push_back(start);
    stream->work = graph->last_launch = schedule(*stream->owner, once([kept = graph->objects] {}), works);
  });
}

// The destructor is the program's code, which must not run under the lock.
API cuUserObjectCreate(u64* object, void* value, void (*destroy)(void*), unsigned references, unsigned) {
  return call([&] {
    const std::shared_ptr<void> life(value, [=](void* value) { std::thread(destroy, value).detach(); });
    *object = objects.add(std::make_shared<UserObject>(UserObject{life, references}));
  });
}

API cuUserObjectRelease(u64 object, unsigned references) { return call([&] { release(object, references); }); }

API cuGraphRetainUserObject(u64 graph, u64 object, unsigned references, unsigned moves) {
  return call([&] {
    graphs[graph]->objects.push_back(objects[object]->life);
    if (moves) release(object, references);
  });
}
