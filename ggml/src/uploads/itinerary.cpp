#include "uploads/itinerary.h"

#include "uploads/policy.h"

#include <algorithm>
#include <utility>

namespace ssd::uploads {

// The host uploads a tensor once, however many nodes read it.
bool Itinerary::announce(const std::vector<Weights> & graph) {
    end_pass();
    const std::vector<Weights> before = std::exchange(list, {});
    indices.clear();
    n_token = 0;
    for (const Weights & weights : graph) {
        if (indices.emplace(weights.data, int(list.size())).second) {
            list.push_back(weights);
        }
        n_token = std::max(n_token, weights.n_token);
    }
    most_announced = std::max(most_announced, n_token);
    return std::equal(list.begin(), list.end(), before.begin(), before.end(), [&](const auto & a, const auto & b) {
        return a.data == b.data && a.bytes == b.bytes && is_wanted(a) == is_wanted(b);
    });
}

int Itinerary::find(const char * data, int64_t bytes) const {
    const auto found = indices.find(data);
    return found != indices.end() && list[found->second].bytes == bytes ? found->second : -1;
}

// The host does not announce a graph that it runs again.
bool Itinerary::arrive(int index) {
    leave();
    if (index < at.index) {
        end_pass();
    }
    for (; at.index < index; ++at.index) {
        note_use(list[at.index], 0);
    }
    asked_bytes = 0;
    is_in_visit = true;
    return !std::exchange(is_in_pass, true);
}

void Itinerary::ask(int64_t offset, int64_t bytes) {
    at.offset = offset;
    asked_bytes += bytes;
}

void Itinerary::leave() {
    if (std::exchange(is_in_visit, false)) {
        note_use(list[at.index], asked_bytes);
        at = {at.pass, at.index + 1, 0};
    }
}

void Itinerary::end_pass() {
    leave();
    if (std::exchange(is_in_pass, false)) {
        most_rehearsed = std::max(most_rehearsed, at.index == int(list.size()) ? n_token : 0);
        at = {at.pass + 1, 0, 0};
    }
}

// What a short batch leaves out says nothing of a long one.
void Itinerary::note_use(const Weights & weights, int64_t bytes) {
    if (weights.tokens_of_expert >= LEAST_TOKENS_OF_EXPERT) {
        unused_shares[weights.data] = 1 - double(bytes) / weights.bytes;
    }
}

bool Itinerary::is_wanted(const Weights & weights) const {
    const auto found = unused_shares.find(weights.data);
    return weights.bytes >= LEAST_TENSOR_BYTES &&
           is_worth_fetching(weights.tokens_of_expert, found == unused_shares.end() ? 0 : found->second);
}

int64_t Itinerary::bytes() const {
    int64_t sum = 0;
    for (const Weights & weights : list) {
        sum += weights.bytes;
    }
    return sum;
}

int64_t Itinerary::bytes_worth_fetching() const {
    int64_t sum = 0;
    for (const Weights & weights : list) {
        sum += is_wanted(weights) ? weights.bytes : 0;
    }
    return sum;
}

std::optional<Piece> Itinerary::next_piece(Place from, int64_t most_bytes, bool are_constant) const {
    const int64_t last_pass = at.pass + (are_constant && n_token == most_announced);
    for (from = std::max(from, at); (is_in_pass || are_constant) && from.pass <= last_pass;
         from = {from.pass + 1, 0, 0}) {
        for (; from.index < int(list.size()); from = {from.pass, from.index + 1, 0}) {
            const Weights & weights = list[from.index];
            if (from.offset < weights.bytes && is_wanted(weights)) {
                return Piece{from, std::min(most_bytes, weights.bytes - from.offset)};
            }
        }
    }
    return std::nullopt;
}

} // namespace ssd::uploads
