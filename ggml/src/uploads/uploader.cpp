#include "uploads/uploader.h"

#include "runtime/arithmetic.h"
#include "runtime/counters.h"
#include "runtime/error.h"
#include "runtime/log.h"
#include "uploads/options.h"

#include <algorithm>
#include <set>
#include <utility>

namespace ssd::uploads {

// One lock serves all backends, since any of them may unpin what another reads. Generation does not take it, unless it
// uploads or may need a window's memory.
struct Uploader::Process {
    std::mutex mutex;
    std::set<Uploader *> uploaders;
    std::atomic<int> n_tight{0};
    Sources sources{[this] {
        for (Uploader * each : uploaders) {
            each->quiesce();
        }
    }};
};

Uploader::Process & Uploader::process() {
    static Process & only = *new Process;
    return only;
}

void add_buffer(const void * buffer, const char * data, int64_t bytes) noexcept try {
    const std::lock_guard lock(Uploader::process().mutex);
    Uploader::process().sources.add(buffer, data, bytes);
} catch (const std::exception &) {
    // Its weights stay with the host.
}

void remove_buffer(const void * buffer) noexcept {
    const std::lock_guard lock(Uploader::process().mutex);
    Uploader::process().sources.remove(buffer);
}

void make_room(int64_t bytes) noexcept try {
    const std::lock_guard lock(Uploader::process().mutex);
    for (Uploader * each : Uploader::process().uploaders) {
        if (each->window && bus::free_bytes(each->ordinal) - ROOMY_BYTES < bytes) {
            each->close_window();
        }
    }
} catch (const std::exception & error) {
    warn("%s", error.what());
}

Uploader::Uploader(HostStream & host) : host(host) {
    const std::lock_guard lock(process().mutex);
    process().uploaders.insert(this);
}

Uploader::~Uploader() {
    const std::lock_guard lock(process().mutex);
    quiesce();
    close_window();
    process().uploaders.erase(this);
}

void Uploader::announce(const std::vector<Weights> & graph) noexcept {
    if (graph.empty() && itinerary.all().empty()) {
        return;
    }
    const std::lock_guard lock(process().mutex);
    try {
        const bool do_pieces_hold = itinerary.announce(graph);
        if (itinerary.bytes_worth_fetching() == 0 || (is_tight && !itinerary.is_rehearsed())) {
            close_window();
        } else if (window && !do_pieces_hold) {
            window->clear();
        }
        fetch_early();
    } catch (const std::exception & error) {
        give_up(error);
    }
}

bool Uploader::has_only_files() const {
    return std::all_of(itinerary.all().begin(), itinerary.all().end(), [&](const Weights & weights) {
        const Source * source = process().sources.holding(weights.data, weights.bytes);
        return source && source->file;
    });
}

// The host has yet to allocate the graph and to fill its inputs. A first pass decides how weights are moved, and shows
// what the host needs of the card.
void Uploader::fetch_early() {
    are_constant = has_only_files();
    if (are_constant && stream && !is_left_to_host && !has_given_up && itinerary.is_rehearsed() &&
        itinerary.bytes_worth_fetching() > 0 && options().takes(itinerary.bytes())) {
        fit_window();
        if (window) {
            window->advance(itinerary, are_constant);
            counters::uploads("early_starts", 1);
        }
    }
}

bool Uploader::take(const Request & request) noexcept {
    if (request.bytes == 0) {
        return false;
    }
    const std::lock_guard lock(process().mutex);
    try {
        const int index = request.is_for_graph && !has_given_up
                              ? itinerary.find(request.from - request.offset, request.tensor_bytes)
                              : -1;
        return (index >= 0 && visit(index, request)) || pass_on(request);
    } catch (const std::exception & error) {
        give_up(error);
        return false;
    }
}

bool Uploader::visit(int index, const Request & request) {
    Source * const source = process().sources.holding(request.from, request.bytes);
    if (!source) {
        return false;
    }
    is_busy = true;
    if (!itinerary.is_visiting(index)) {
        if (itinerary.arrive(index)) {
            begin_pass();
        }
        process().sources.check_file(*source);
        host.finish(); // the tensor's memory may have been another's; the scheduler has mostly waited already
    }
    itinerary.ask(request.offset, request.bytes);
    if (is_left_to_host || (!source->is_pinned() && request.tensor_bytes < LEAST_TENSOR_BYTES)) {
        return false;
    }

    source->moved_bytes += source->is_pinned() ? 0 : request.bytes;
    taken.push_back(request.by_host);
    int64_t done = 0;
    for (int64_t delivered = 1; window && delivered > 0; done += delivered) {
        itinerary.move_to(request.offset + done);
        window->advance(itinerary, are_constant);
        delivered =
            done < request.bytes ? window->deliver(itinerary.here(), request.to + done, request.bytes - done) : 0;
    }
    if (done < request.bytes) {
        copy(*source, request.to + done, request.from + done, request.bytes - done);
    }
    return true;
}

// Such copies fill the host's cache of experts. They gain from pinning as they are, but must not outlast it.
bool Uploader::pass_on(const Request & request) {
    Sources & sources = process().sources;
    Source * const source = sources.holding(request.from, request.bytes);
    if (!source) {
        return false;
    }
    if (!request.is_for_graph && !has_given_up) {
        start();
        sources.review(ordinal, source->is_pinned() ? 0 : source->bytes, 0);
        source->moved_bytes += source->is_pinned() ? 0 : request.bytes;
    }
    if (source->pin) {
        sources.check_file(*source);
    }
    counters::uploads(counter_of(source->is_pinned() ? Method::PIN : Method::HOST), request.bytes);
    if (!source->pin) {
        return false;
    }
    request.by_host();
    stream ? host.lead(stream.get()) : host.finish();
    return true;
}

void Uploader::start() {
    if (!stream) {
        ordinal = host.ordinal();
        stream = bus::new_stream(ordinal);
    }
}

void Uploader::begin_pass() {
    counters::uploads("passes", 1);
    Sources & sources = process().sources;
    if (!(is_left_to_host = !options().takes(itinerary.bytes()))) {
        start();
        int64_t allowance = 0;
        for (const Weights & weights : itinerary.all()) {
            allowance += pinning_allowance(weights.bytes, weights.tokens_of_expert);
        }
        sources.review(ordinal, allowance, window ? window->size() : 0);
        is_left_to_host = sources.method() == Method::HOST;
    }
    are_constant = has_only_files();
    is_left_to_host ? close_window() : fit_window();
}

void Uploader::fit_window() {
    const int64_t limit = std::min(options().prefetch_mib * MIB, round_up(2 * itinerary.bytes_worth_fetching(), MIB));
    const int64_t present = window ? window->size() : 0, free = limit > 0 ? bus::free_bytes(ordinal) : 0;
    const int64_t bytes = window_bytes(present, free, limit, itinerary.is_rehearsed());
    if (bytes != present) {
        close_window();
    }
    if (settings().log && bytes != present) {
        warn("uploads have a window of %d MiB on the card", int(bytes / MIB));
    }
    try {
        if (bytes > 0 && !window) {
            window = std::make_unique<Window>(ordinal, bytes, stream.get(), [&](const Mover::Job & job) {
                const Source * source = process().sources.holding(job.from, job.bytes);
                require(source != nullptr, "a graph's weights have been freed");
                return mover_for(*source).start(job, false);
            });
        }
    } catch (const std::exception & error) {
        warn("%s, so weights are not fetched ahead", error.what());
    }
    const bool was_tight = std::exchange(is_tight, window && present + free - bytes < ROOMY_BYTES);
    process().n_tight += is_tight - was_tight;
}

void Uploader::close_window() noexcept {
    window.reset();
    process().n_tight -= std::exchange(is_tight, false);
}

Mover & Uploader::mover_for(const Source & source) {
    std::unique_ptr<Mover> & mover = source.is_pinned() ? feeder : stagers;
    if (!mover) {
        mover = std::make_unique<Mover>(ordinal, source.is_pinned() ? 0 : staging_threads(count_cpus()));
    }
    return *mover;
}

void Uploader::copy(Source & source, char * to, const char * from, int64_t bytes) {
    if (source.is_pinned()) {
        bus::copy(to, from, bytes, stream.get());
        counters::uploads(counter_of(Method::PIN), bytes);
    } else {
        Mover::Ticket & ticket = staged.emplace_back();
        ticket = mover_for(source).start({to, from, bytes, nullptr}, true);
    }
}

// On a tight card, another backend's graph may need the memory of any window.
void Uploader::before_graph() noexcept {
    if (!is_busy && process().n_tight == 0) {
        return;
    }
    const std::lock_guard lock(process().mutex);
    try {
        hand_over();
        for (Uploader * other : process().uploaders) {
            if (other != this && other->is_tight && (has_given_up || other->ordinal == host.ordinal())) {
                other->close_window();
            }
        }
    } catch (const std::exception & error) {
        give_up(error);
    }
}

void Uploader::hand_over() {
    is_busy = false;
    itinerary.leave();
    if (window) {
        window->advance(itinerary, are_constant);
    }
    for (; !staged.empty(); staged.pop_back()) {
        staged.back().finish();
    }
    if (!taken.empty()) {
        host.follow(stream.get());
        taken.clear();
    }
}

// Any thread may call this. A failure is met again by the backend's own.
void Uploader::quiesce() noexcept {
    if (window) {
        window->clear();
    }
    const auto ignoring_failure = [](const auto & wait) {
        try {
            wait();
        } catch (const std::exception &) {
        }
    };
    for (const Mover::Ticket & ticket : staged) {
        ignoring_failure([&] { ticket.finish(); });
    }
    if (stream) {
        ignoring_failure([&] { bus::finish_stream(stream.get()); });
    }
}

void Uploader::give_up(const std::exception & error) noexcept {
    warn("%s, so the host uploads weights itself", error.what());
    has_given_up = true;
    for (; !staged.empty(); staged.pop_back()) {
        staged.back().call_off();
    }
    quiesce();
    close_window();
    for (const auto & by_host : taken) {
        by_host();
    }
    taken.clear();
    host.finish();
}

} // namespace ssd::uploads
