// Makes one backend's copies of weights from the CPU's memory. No exception leaves it: after a failure the host makes
// the copies that were under way, and all later ones.

#pragma once

#include "uploads/sources.h"
#include "uploads/window.h"

#include <atomic>

namespace ssd::uploads {

// The backend's side. Only the thread that uses the backend calls these.
class HostStream {
  public:
    virtual ~HostStream() = default;
    virtual int ordinal() = 0; // throws an Error where there can be no uploads
    virtual void finish() = 0;
    virtual void follow(void * stream) = 0;
    virtual void lead(void * stream) = 0;
};

// A copy that the host is about to make.
struct Request {
    char * to;
    const char * from;
    int64_t bytes;
    int64_t offset, tensor_bytes; // of the tensor on the card
    bool is_for_graph;            // only the backend's next graph reads that tensor
    std::function<void()> by_host;
};

// What belongs to the process, and not to a backend.
void add_buffer(const void * buffer, const char * data, int64_t bytes) noexcept;
void remove_buffer(const void * buffer) noexcept; // while its memory is still there

// Gives windows up, wherever an allocation of this size would leave the card short.
void make_room(int64_t bytes) noexcept;

class Uploader {
  public:
    explicit Uploader(HostStream & host);
    ~Uploader();

    // What the next graphs upload, which may be nothing.
    void announce(const std::vector<Weights> & graph) noexcept;

    // If it returns false, the copy is still the host's to make.
    bool take(const Request & request) noexcept;

    // The backend's next graph will find all that was taken.
    void before_graph() noexcept;

  private:
    struct Process;
    friend void add_buffer(const void *, const char *, int64_t) noexcept;
    friend void remove_buffer(const void *) noexcept;
    friend void make_room(int64_t) noexcept;

    static Process & process();

    bool has_only_files() const;
    void fetch_early();
    bool visit(int index, const Request & request);
    bool pass_on(const Request & request);
    void begin_pass();
    void fit_window();
    void close_window() noexcept;
    void copy(Source & source, char * to, const char * from, int64_t bytes);
    void start();
    Mover & mover_for(const Source & source);
    void hand_over();
    void quiesce() noexcept;
    void give_up(const std::exception & error) noexcept;

    HostStream & host;
    int ordinal = -1;
    Itinerary itinerary;
    bus::Owned stream; // for the copies that need no thread
    std::unique_ptr<Mover> feeder, stagers;
    std::unique_ptr<Window> window;
    bool is_tight = false;     // the card has little free beside the window
    bool are_constant = false; // all the weights of this graph
    bool is_left_to_host = false, has_given_up = false;

    // Since the last graph.
    std::vector<std::function<void()>> taken; // how the host would have made each
    std::vector<Mover::Ticket> staged;
    std::atomic<bool> is_busy{false};
};

} // namespace ssd::uploads
