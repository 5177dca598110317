// Threads that bring bytes to a card. Each keeps two copies queued at most, so a job can be called off, and the host's
// own copies never wait long for the bus.

#pragma once

#include "uploads/bus.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace ssd::uploads {

class Mover {
  public:
    struct Job {
        char * to;
        const char * from;
        int64_t bytes;
        void * after; // an event that the copy follows, or null

        int64_t started_bytes = 0;
        int n_moving = 0; // chunks
        std::string failure{};
    };

    // For a job that has been started. It must be finished or called off before its memory goes.
    class Ticket {
      public:
        // Waits until the bytes are on the card. Throws an Error if they are not.
        void finish() const;

        bool has_landed() const; // so that finish() would neither wait nor throw

        // Waits only for the copies that have begun.
        void call_off() const noexcept;

      private:
        friend Mover;
        Mover * mover = nullptr;
        std::shared_ptr<Job> job;
    };

    // With no `n_stager`, one thread copies from memory that is pinned. Otherwise that many copy through a pinned ring.
    Mover(int ordinal, int n_stager);
    ~Mover();

    // Urgent jobs go first, and otherwise they go in order.
    Ticket start(const Job & job, bool is_urgent);

  private:
    struct Lane {
        bus::Owned landed;
        char * buffer;            // in the ring, or null
        std::shared_ptr<Job> job; // whose chunk is moving
    };

    void work(Lane * lanes) noexcept;
    void move_chunk(Lane & lane, std::unique_lock<std::mutex> & lock);
    void land(Lane & lane, std::unique_lock<std::mutex> & lock);
    std::shared_ptr<Job> next_job();
    void stop() noexcept;

    const int ordinal;
    const bus::Owned stream, ring;
    std::vector<Lane> lanes; // two for each thread
    std::mutex mutex;
    std::condition_variable has_work, has_landed;
    std::deque<std::shared_ptr<Job>> urgent, later;
    bool is_stopping = false;
    std::vector<std::thread> threads;
};

} // namespace ssd::uploads
