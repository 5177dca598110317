#include "uploads/mover.h"

#include "runtime/counters.h"
#include "runtime/error.h"
#include "uploads/policy.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace ssd::uploads {
namespace {

constexpr int64_t STAGED_CHUNK = 2 << 20;

// Runs `work` without the lock. A failure goes to the job.
template <class Work> void unlocked(std::unique_lock<std::mutex> & lock, Mover::Job & job, Work work) {
    lock.unlock();
    try {
        work();
        lock.lock();
    } catch (const std::exception & error) {
        lock.lock();
        job.failure = error.what();
    }
}

// An untimed wait would need GCC 12's libstdc++, and a release must load with GCC 11's.
template <class Test> void await(std::condition_variable & signal, std::unique_lock<std::mutex> & lock, Test is_met) {
    while (!signal.wait_for(lock, std::chrono::hours(1), is_met)) {
    }
}

} // namespace

// The threads share a stream. The bus takes one copy at a time, and a card has few queues to give to streams.
Mover::Mover(int ordinal, int n_stager)
    : ordinal(ordinal), stream(bus::new_stream(ordinal)),
      ring(n_stager > 0 ? bus::pinned_memory(ordinal, 2 * n_stager * STAGED_CHUNK) : nullptr) {
    for (int i = 0; i < 2 * std::max(n_stager, 1); ++i) {
        lanes.push_back(
            {bus::new_event(ordinal), ring ? static_cast<char *>(ring.get()) + i * STAGED_CHUNK : nullptr, nullptr});
    }
    try {
        for (size_t i = 0; i < lanes.size(); i += 2) {
            threads.emplace_back(&Mover::work, this, &lanes[i]);
        }
    } catch (const std::exception &) {
        stop();
        throw;
    }
}

Mover::~Mover() { stop(); }

void Mover::stop() noexcept {
    {
        const std::lock_guard lock(mutex);
        is_stopping = true;
    }
    has_work.notify_all();
    for (std::thread & thread : threads) {
        thread.join();
    }
}

Mover::Ticket Mover::start(const Job & job, bool is_urgent) {
    Ticket ticket;
    ticket.mover = this;
    ticket.job = std::make_shared<Job>(job);
    {
        const std::lock_guard lock(mutex);
        (is_urgent ? urgent : later).push_back(ticket.job);
    }
    job.bytes > STAGED_CHUNK ? has_work.notify_all() : has_work.notify_one();
    return ticket;
}

void Mover::Ticket::finish() const {
    const counters::UploadTimer timer("waiting_us");
    std::unique_lock lock(mover->mutex);
    await(mover->has_landed, lock, [&] { return job->started_bytes == job->bytes && job->n_moving == 0; });
    if (!job->failure.empty()) {
        throw Error(GGML_SSD_FAILED, job->failure);
    }
}

bool Mover::Ticket::has_landed() const {
    const std::lock_guard lock(mover->mutex);
    return job->started_bytes == job->bytes && job->n_moving == 0 && job->failure.empty();
}

void Mover::Ticket::call_off() const noexcept {
    if (job) {
        std::unique_lock lock(mover->mutex);
        job->bytes = job->started_bytes;
        await(mover->has_landed, lock, [&] { return job->n_moving == 0; });
    }
}

std::shared_ptr<Mover::Job> Mover::next_job() {
    for (auto * queue : {&urgent, &later}) {
        for (; !queue->empty(); queue->pop_front()) {
            if (queue->front()->started_bytes < queue->front()->bytes) {
                return queue->front();
            }
        }
    }
    return nullptr;
}

void Mover::work(Lane * own) noexcept {
    std::unique_lock lock(mutex);
    for (int turn = 0;; turn ^= 1) {
        land(own[turn], lock);
        if (!own[turn ^ 1].job) {
            await(has_work, lock, [&] { return is_stopping || next_job(); });
            if (is_stopping) {
                return;
            }
        }
        move_chunk(own[turn], lock);
    }
}

void Mover::move_chunk(Lane & lane, std::unique_lock<std::mutex> & lock) {
    if (!(lane.job = next_job())) {
        return;
    }
    Job & job = *lane.job;
    const int64_t offset = job.started_bytes, bytes = std::min(job.bytes - offset, ring ? STAGED_CHUNK : INT64_MAX);
    job.started_bytes += bytes;
    ++job.n_moving;
    unlocked(lock, job, [&] {
        counters::uploads(counter_of(ring ? Method::STAGE : Method::PIN), bytes);
        const void * const from = ring ? std::memcpy(lane.buffer, job.from + offset, bytes) : job.from + offset;
        bus::make_current(ordinal);
        if (job.after) {
            bus::follow(job.after, stream.get());
        }
        bus::copy(job.to + offset, from, bytes, stream.get());
        try {
            bus::record(lane.landed.get(), stream.get());
        } catch (const std::exception &) {
            bus::finish_stream(stream.get()); // or the copy would outlive its job
            throw;
        }
    });
}

void Mover::land(Lane & lane, std::unique_lock<std::mutex> & lock) {
    if (const std::shared_ptr<Job> job = std::move(lane.job)) {
        unlocked(lock, *job, [&] { bus::finish_event(lane.landed.get()); });
        if (--job->n_moving == 0 && job->started_bytes == job->bytes) {
            has_landed.notify_all();
        }
    }
}

} // namespace ssd::uploads
